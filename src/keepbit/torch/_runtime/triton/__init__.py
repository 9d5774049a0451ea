"""What joins PyTorch to the Triton back end. Only `availability` can be imported without Triton."""
