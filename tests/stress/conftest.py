import sys

# These read /proc, and lean on glibc's checks.
collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]
