"""The wait policy of torch's OpenMP threads. It must not import torch."""

import os
import sys

# libgomp's default is 300,000 iterations, some milliseconds. On a busy machine, a thread then
# spins through its time slice while the thread that it waits for is not scheduled. On two busy
# cores, a step of the default job took 41 ms of CPU time with 0, 53 with 300 and 115 with 2,000.
SPIN_COUNT = 300
WAIT_VARIABLES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")


def limit_spinning() -> None:
    """Sets `GOMP_SPINCOUNT`, unless the user set one of `WAIT_VARIABLES`.

    libgomp reads it once, when torch is imported. After that, the environment is left unchanged.
    """
    if "torch" not in sys.modules and not any(name in os.environ for name in WAIT_VARIABLES):
        os.environ["GOMP_SPINCOUNT"] = str(SPIN_COUNT)
