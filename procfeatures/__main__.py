"""`python -m procfeatures`."""

import sys

from procfeatures.cli import main

if __name__ == "__main__":
    sys.exit(main())
