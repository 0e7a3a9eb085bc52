"""The metric registry, scores and losses."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import huber_loss

from train.data import Dataset
from train.featurizers.ogb_import import import_ogb
from train.tasks.losses import build_loss
from train.tasks.metrics import METRIC_REGISTRY, Metric, get_metric_label
from train.tasks.scoring import Scorer
from train.tasks.targets import Target

NAN = math.nan


def test_mixed_target_loss_is_masked_and_scaled():
    targets = [
        Target("a", "regression", scale=10),
        Target("b", "multiclass", ("x", "y", "z")),
        Target("c", "multiclass", ("x", "y")),
        Target("d", "binary"),
    ]
    prediction = torch.tensor([[30.0, 0, 0, 0, 0, math.log(3), 0], [0] * 7], requires_grad=True)
    loss = build_loss("loss", targets)
    y = torch.tensor([[10, 2, 1, NAN], [NAN, NAN, NAN, 1]])
    assert loss(prediction, y).item() == pytest.approx((4 + math.log(3 * 4 / 3 * 2)) / 4)
    loss(prediction, y * NAN).backward()
    assert not prediction.grad.any()


@pytest.mark.parametrize("name", ["ogbg-moltox21", "ogbg-molpcba", "ogbg-molesol"])
def test_metrics_match_ogb_evaluator(name):
    evaluator = import_ogb("ogb.graphproppred").Evaluator(name)
    metric, task_count = evaluator.eval_metric, evaluator.num_tasks
    prediction, y = torch.randn(60, task_count), torch.randint(2, (60, task_count)).float()
    y[torch.rand(y.shape) < 0.3], y[:, 3:4] = NAN, 0
    expected = pytest.approx(evaluator.eval({"y_pred": prediction, "y_true": y})[metric])
    assert Scorer(metric)(prediction, y) == expected
    if metric == "rocauc":
        targets = [Target(str(n), "binary") for n in range(task_count)]
        assert Scorer(metric, targets)(prediction, y) == expected


@pytest.mark.parametrize("targets", [(), (Target("y", "regression"),)])
def test_one_registry_entry_defines_label_direction_score_and_loss(monkeypatch, targets):
    def compute_dot(outputs, labels):
        return float(outputs @ labels.double())

    metric = Metric("Dot", "regression", True, compute_dot, huber_loss)
    monkeypatch.setitem(METRIC_REGISTRY, "dot", metric)
    dataset = Dataset("test", None, {}, (), (), "dot", targets=targets)
    prediction, y = torch.tensor([[5.0], [1.0]]), torch.tensor([[2.0], [NAN]])
    assert (get_metric_label("dot"), dataset.higher_is_better) == ("Dot", True)
    assert dataset.score(prediction, y) == 10
    assert build_loss("dot", targets)(prediction, y) == 2.5


def test_default_score_follows_replaced_metric_and_custom_score_is_kept():
    dataset = Dataset("test", None, {}, (), (), "rocauc")
    logits, y = torch.tensor([[1.0], [2.0]]), torch.tensor([[0.0], [1.0]])
    assert dataset.score(logits, y) == 1
    assert replace(dataset, metric="binary_accuracy").score(logits, y) == 0.5
    assert replace(replace(dataset, score=lambda *_: 7), metric="ap").score(logits, y) == 7


def test_mae_is_averaged_over_labels_and_rmse_over_targets():
    y = torch.tensor([[1.0, 4.0], [1.0, NAN]])
    assert Scorer("mae")(torch.zeros(2, 2), y) == 2
    assert Scorer("rmse")(torch.zeros(2, 2), y) == 2.5
