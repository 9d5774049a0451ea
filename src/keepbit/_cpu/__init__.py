"""The CPU back end. Each operator has `launch` (plain Python) and `kernel` (imported only to compile)."""
