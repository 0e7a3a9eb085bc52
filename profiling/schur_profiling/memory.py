"""Runs `schur-profile memory`."""

import sys

from schur_profiling.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["memory", *sys.argv[1:]]))
