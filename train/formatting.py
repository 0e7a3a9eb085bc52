"""Metric values as the commands print them."""


def format_metric(value: float | None) -> str:
    """Four decimals, or four significant digits where decimals would show too few or too many."""
    return "not defined" if value is None else format(value, _choose_format(value))


def format_spread(mean: float, std: float) -> str:
    return f"{mean:{_choose_format(mean)}} +/- {std:{_choose_format(mean)}}"


def _choose_format(value: float) -> str:
    return ".4f" if value == 0 or 0.01 <= abs(value) < 1e6 else "#.4g"
