"""The entry point of `python -m train.describe`."""

from train.cli.describe import main

if __name__ == "__main__":
    raise SystemExit(main())
