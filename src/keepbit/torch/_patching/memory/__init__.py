"""What backward keeps under `patch`, and later writes to it."""
