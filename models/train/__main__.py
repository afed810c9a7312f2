"""`python -m handgrad.models.train MODEL` is `handgrad train MODEL`."""

import sys

from .cli import main

if __name__ == "__main__":
    if sys.argv[1:2] != ["train"]:
        sys.argv.insert(1, "train")
    sys.exit(main())
