"""Every use of PyTorch's private names, by topic. A test fails when one moves."""
