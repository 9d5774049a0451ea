"""`python -m keepbit`."""

import sys

from keepbit._cli import main

if __name__ == "__main__":
    sys.exit(main())
