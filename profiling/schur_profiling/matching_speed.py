"""Runs `schur-profile matching`."""

import sys

from schur_profiling.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["matching", *sys.argv[1:]]))
