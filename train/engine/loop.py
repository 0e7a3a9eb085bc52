"""The training loop: one run, from a data set to its result."""

import gc
import time

import nvtx
import torch

from schur_kernels.spans import listening
from train.artifacts.run_directory import RunDirectory
from train.artifacts.task_file import build_task
from train.config.settings import Settings
from train.data import Dataset
from train.engine.prepare import prepare
from train.engine.result import Result, report_result
from train.engine.run_state import RunState
from train.engine.trainer import Trainer
from train.engine.untrained_weights import UnseenCategories
from train.engine.warm_start import read_inherited_rows
from train.engine.warm_up import warm_up_kernels
from train.inference.predictor import ShardedPredictor
from train.progress import log_message
from train.runtime.environment import RuntimeEnvironment


@listening(nvtx.annotate)
def train(
    dataset: Dataset, settings: Settings, runtime: RuntimeEnvironment, directory: RunDirectory
) -> Result:
    """Trains one model, selects its best epoch by validation, and evaluates it on the test split.

    Args:
        dataset: The graphs, their splits and the metric.
        settings: The resolved settings. `seeds` and `folds` are for `train.experiment.run`.
        runtime: The device, backend, precision and rank.
        directory: Where the run is saved. Training resumes from its checkpoint, if it has one.

    Returns:
        The content of result.json.

    Raises:
        UserError: If the settings do not suit the data, or a loss or prediction is not finite.
        Stopped: On SIGINT or SIGTERM, after saving a checkpoint.
    """
    if runtime.device.type == "cuda" and torch.cuda.memory_allocated(runtime.device):
        gc.collect()  # An earlier run's CUDA graphs are in reference cycles.
    model, splits = prepare(dataset, settings, runtime, directory)
    trainer = Trainer(model, splits["train"], dataset, settings, runtime)
    state = RunState(trainer, dataset, settings, directory)
    predict_val = ShardedPredictor(model, splits["val"], runtime)
    predict_test = ShardedPredictor(state.best_model, splits["test"], runtime)
    if runtime.backend == "triton" and runtime.device.type == "cuda":
        warm_up_kernels(trainer, [*predict_val.local_predictors, *predict_test.local_predictors])
    task = build_task(dataset, model.config, settings, splits["train"])
    inherited_rows = read_inherited_rows(settings, directory, model.config, task.features)
    unseen = UnseenCategories(model, splits["train"], inherited_rows)

    with directory.acquire_lock(dataset.name, settings, runtime.distributed):
        state.restore()
        state.write_task(task, unseen.trained_rows)
        size = f"{len(splits['train']):,} graphs, {trainer.optimizer.weights.numel():,} parameters"
        log_message(f"{dataset.name}: {size}, {runtime}")

        with state.track_progress() as after_step:
            for epoch in range(len(state.epochs) + 1, settings.epochs + 1):
                if settings.patience and epoch - state.best_epoch > settings.patience:
                    log_message(f"Stopped early: no improvement since epoch {state.best_epoch}")
                    break
                lr, start_time = trainer.lr_at_start, time.perf_counter()
                batches = trainer.draw_batches()
                loss = trainer.run_epoch(batches, after_step).cpu()
                state.check_finite(loss, f"The loss of epoch {epoch}")
                seconds = time.perf_counter() - start_time

                trainer.refresh_statistics(batches)
                if settings.data_version > 1:
                    unseen.fill_rows()  # Before `record_epoch` copies the best model.
                prediction = predict_val()
                state.check_finite(prediction, "A prediction on the val split")
                val = dataset.score(prediction, splits["val"].graphs.y)
                trainer.end_epoch(val)
                state.record_epoch(train_loss=loss.item(), val=val, train_seconds=seconds, lr=lr)

        prediction = predict_test()
        state.check_finite(prediction, "A prediction on the test split")
        return report_result(state, splits, prediction)
