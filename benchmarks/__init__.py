"""keepbit's benchmarks. Each module here is a suite with a `run(report)`; see `python -m benchmarks -h`."""
