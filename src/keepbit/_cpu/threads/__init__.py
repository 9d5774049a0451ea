"""The one runner, and the threads that it hands chunks to."""
