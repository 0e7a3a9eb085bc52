import pytest
import torch
from torch_geometric.data import Data

from schur_triton import Graphs, load_model, match
from train.data.sampling import Sampler
from train.pyg import fit


def test_epoch_includes_all_positives_and_resamples_negatives():
    y = (torch.arange(110) % 11 == 0).float()[:, None]
    sampler, generator = Sampler(y, 0.2), torch.Generator().manual_seed(0)
    first, second = sampler.draw_indices(generator), sampler.draw_indices(generator)
    assert len(first.unique()) == len(first) == len(sampler) == 30
    assert y[first].sum() == 10 > y[first[:10]].sum()
    assert set(first.tolist()) != set(second.tolist())


def test_negative_fraction_of_one_equals_randperm():
    sampler = Sampler(torch.ones(50, 1), 1.0)
    expected = torch.randperm(50, generator=torch.Generator().manual_seed(3))
    assert sampler.draw_indices(torch.Generator().manual_seed(3)).equal(expected)
    assert sampler.logit_shift == 0


def test_undersampling_preserves_calibration(tmp_path):
    """A tenth of the graphs are positive, whatever their features. In an epoch, half are."""
    bond, features = torch.tensor([[0], [1]]), torch.randint(2, (2000, 2, 1))
    graphs = [Data(x, bond, y=float(n % 10 == 0)) for n, x in enumerate(features)]
    options = {"width": 4, "depth": 1, "epochs": 1, "batch_size": 8, "lr": 0.1, "plots": False}
    fit(graphs, graphs[:20], graphs[:20], negative_share=1 / 9, out=tmp_path, **options)
    model = load_model(tmp_path / "model.safetensors")
    logit = model(match(Graphs.from_data(graphs[:100]), model.config.templates))
    assert logit.sigmoid().mean().item() == pytest.approx(0.1, abs=0.05)
