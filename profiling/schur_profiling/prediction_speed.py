"""Runs `schur-profile prediction`."""

import sys

from schur_profiling.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["prediction", *sys.argv[1:]]))
