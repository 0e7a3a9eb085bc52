"""Each epoch's metrics for TensorBoard, which is optional."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from train.artifacts.run_directory import EVENTS, Epoch


@contextmanager
def open_tensorboard(path: Path | None, history: list[Epoch]) -> Iterator[Callable[[Epoch], None]]:
    """Yields a function that logs an epoch under the run directory `path`, if there is one."""
    if path is None:
        yield lambda _: None
        return
    from torch.utils.tensorboard import SummaryWriter

    # A killed run may have logged epochs past its checkpoint, or not all before it.
    with SummaryWriter(path / EVENTS, purge_step=1) as writer:

        def log_epoch(epoch: Epoch) -> None:
            for name in epoch.keys() - {"epoch"}:
                writer.add_scalar(name, epoch[name], epoch["epoch"])

        for epoch in history:
            log_epoch(epoch)
        yield log_epoch
