"""Progress bars, which are displayed only on a terminal."""

import logging
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

logger = logging.getLogger(__name__)


def create_progress_bar(items: Iterable[Any] | None, label: str, unit: str, **options: Any) -> tqdm:
    """A stage that is over within a second shows no bar, nor does a process that logs nothing."""
    disable = None if logger.isEnabledFor(logging.INFO) else True
    return tqdm(items, label, unit=unit, disable=disable, leave=False, delay=1, **options)


def log_message(message: str) -> None:
    """Logs a line above the bars."""
    with tqdm.external_write_mode():
        logger.info(message)
