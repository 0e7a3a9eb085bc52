"""When a run saves a checkpoint: after an interval, and on Ctrl-C or SIGTERM."""

import signal
import time

from train.distributed.context import DistributedContext

# Synchronizing the ranks is too slow for every step on a GPU.
_STEPS_BETWEEN_SYNCS = 8


class CheckpointTrigger:
    """Decides, identically on all ranks, whether a checkpoint is due.

    Attributes:
        signal: The number of a signal that any rank had received at the last synchronization, or 0.
    """

    def __init__(self, interval_seconds: float, context: DistributedContext) -> None:
        self.signal = self._local_signal = self._step_count = 0
        self._interval_seconds, self._context = interval_seconds, context
        self.reset_timer()

    def reset_timer(self) -> None:
        self._deadline = time.monotonic() + self._interval_seconds

    def is_due(self) -> bool:
        """Call it after each step."""
        self._step_count += 1
        is_sync_step = self._context.world_size == 1 or self._step_count % _STEPS_BETWEEN_SYNCS == 0
        return is_sync_step and self.synchronize_trigger()

    def synchronize_trigger(self) -> bool:
        states = self._context.all_gather((self._local_signal, time.monotonic() >= self._deadline))
        self.signal, is_expired = map(max, zip(*states, strict=True))
        return bool(self.signal or is_expired)

    def record_signal(self, signum: int, _: object) -> None:
        """A signal handler that defers the signal. A second Ctrl-C interrupts immediately."""
        if self._local_signal and signum == signal.SIGINT:
            raise KeyboardInterrupt
        self._local_signal = signum
