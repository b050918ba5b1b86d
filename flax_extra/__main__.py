"""`python -m flax_extra`, the same as the `flax-extra` command."""

import sys

from flax_extra.cli import main

if __name__ == "__main__":
    sys.exit(main())
