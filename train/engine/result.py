"""The result of one run, and the files that report it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from schur_triton import MatchedGraphs
from train.artifacts.plots import draw_test
from train.artifacts.run_directory import RESULT, TEST_PLOT
from train.artifacts.table_report import score_targets, score_without_overlap, write_predictions
from train.config.settings import Settings
from train.engine.run_state import RunState


@dataclass(frozen=True)
class Result:
    """The outcome of one run, as saved in result.json.

    Attributes:
        data: The data set's name.
        metric: The metric's key, such as "mae" or "rocauc".
        val: The best validation score.
        test: The test score of the weights of `best_epoch`.
        test_of_mean: The test score of predicting the training labels' mean.
        test_overlap: If test molecules are also in training, their count as "rows" and the other
            molecules' score as "test_without". Otherwise None.
        targets: The "metric" and the "test" score of each named target.
        best_epoch: The epoch of `val`, counted from 1.
        parameters: The model's parameter count.
        backend: "triton" or "torch".
        precision: The resolved training precision.
        device: The resolved device.
        processes: The number of ranks.
        settings: The resolved settings.
        val_by_epoch: The validation score of every epoch.
        folder: The run directory.
    """

    data: str
    metric: str
    val: float
    test: float
    test_of_mean: float
    test_overlap: dict[str, Any] | None
    targets: dict[str, dict[str, Any]]
    best_epoch: int
    parameters: int
    backend: str
    precision: str
    device: str
    processes: int
    settings: Settings
    val_by_epoch: list[float]
    folder: Path


def report_result(state: RunState, splits: dict[str, MatchedGraphs], prediction: Tensor) -> Result:
    """Scores the test split's `prediction`, `[graphs, outputs]`, and writes the final files."""
    dataset, runtime, directory = state.dataset, state.trainer.runtime, state.directory
    y = splits["test"].graphs.y
    result = Result(
        data=dataset.name,
        metric=dataset.metric,
        val=state.best_val,
        test=dataset.score(prediction, y),
        test_of_mean=dataset.compute_baseline_score(splits["train"].graphs.y, y),
        test_overlap=score_without_overlap(dataset, prediction, y),
        targets=score_targets(dataset, prediction, y),
        best_epoch=state.best_epoch,
        parameters=state.trainer.optimizer.weights.numel(),
        backend=runtime.backend,
        precision=runtime.precision,
        device=str(runtime.device),
        processes=runtime.distributed.world_size,
        settings=state.settings,
        val_by_epoch=[epoch["val"] for epoch in state.epochs],
        folder=directory.path,
    )
    if runtime.distributed.is_main_process:
        write_predictions(directory.path, dataset, prediction)
        directory.write_json(RESULT, asdict(result))
        if state.settings.plots:
            draw_test(directory.path / TEST_PLOT, prediction, y, dataset)
    return result
