"""What joins PyTorch to the Triton back end. Only `obstacle` can be imported without Triton."""
