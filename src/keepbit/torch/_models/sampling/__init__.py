"""Monte Carlo dropout: what a block asks of each module, and what it sees the module do."""
