"""What an `mc_dropout` block knows: of each module, of each class, and its seeds."""
