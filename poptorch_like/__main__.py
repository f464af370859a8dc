"""`python -m poptorch_like`."""

import sys

from poptorch_like.cli import main

if __name__ == "__main__":
    sys.exit(main())
