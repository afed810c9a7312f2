"""`python -m handgrad.models.train MODEL` is `handgrad train MODEL`."""

import sys

from .cli import main

if __name__ == "__main__":
    arguments = sys.argv[1:]
    sys.exit(main(arguments if arguments[:1] == ["train"] else ["train", *arguments]))
