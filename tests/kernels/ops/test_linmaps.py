from functools import partial

import pytest
import torch

from schur_kernels import Buckets, linmaps
from schur_triton.templates.spectra import get_spectra
from schur_triton.templates.template import Template
from tests import oracle
from tests.modes import DEVICE

SIZES = (3, 4, 6, 40)


def check_linmaps(mode, counts, channels):
    buckets = Buckets(get_spectra(tuple(map(Template.cycle, SIZES))), counts, DEVICE)
    sizes = [size for size, count in zip(SIZES, counts, strict=True) for _ in range(count)]
    op = partial(linmaps, buckets=buckets, backend=mode.backend)
    mode.check(op, partial(oracle.linmaps, sizes=sizes), torch.randn(buckets.num_rows, channels))


@pytest.mark.parametrize("count", [0, 1, 15, 16, 17])
def test_instance_counts(mode, count):
    check_linmaps(mode, (0, count, 0, 0), 8)


@pytest.mark.parametrize("channels", [1, 24, 100, 300])
def test_channel_counts_over_several_buckets(mode, channels):
    check_linmaps(mode, (13, 0, 5, 0), channels)


def test_large_template(mode):
    check_linmaps(mode, (1, 0, 0, 2), 8)
