"""`python -m jaxlogreg`, the same as the `jaxlogreg` command."""

import sys

from jaxlogreg.cli import main

if __name__ == "__main__":
    sys.exit(main())
