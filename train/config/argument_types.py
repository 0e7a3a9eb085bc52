"""Types for argparse: each parses a string, and checks the value's range."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any


def path(text: str) -> Path:
    return Path(text).expanduser()


def restrict_type(kind: type, expected: str, is_valid: Callable[[Any], bool]) -> Callable:
    """Returns a parser of `kind`. Its error message describes the valid values as `expected`."""

    def parse_number(text: str) -> Any:
        with suppress(ValueError):
            if is_valid(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"must be {expected}, not {text!r}")

    return parse_number


count = restrict_type(int, "a whole number of at least 1", lambda value: value >= 1)
positive = restrict_type(float, "above 0", lambda value: 0 < value < math.inf)
non_negative = restrict_type(float, "0 or more", lambda value: 0 <= value < math.inf)
fraction = restrict_type(float, "from 0.1 to 1", lambda value: 0.1 <= value <= 1)
below_one = restrict_type(float, "from 0 to below 1", lambda value: 0 <= value < 1)
uint32 = restrict_type(int, "a whole number below 2^32", lambda value: 0 <= value < 2**32)
seed_type = restrict_type(int, "a whole number from 0 to 2^63", lambda value: 0 <= value <= 2**63)
