"""The CPU back end. Each operator has `launch`, in plain Python, and routines imported only to compile."""
