"""`python -m fxdebug`: the command line."""

import sys

from fxdebug.cli import main

if __name__ == "__main__":
    sys.exit(main())
