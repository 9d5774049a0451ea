"""The NumPy front end, which `keepbit` re-exports."""
