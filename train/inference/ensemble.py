"""The models of one run or several, applied to molecules."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from schur_triton import MatchedGraphs, SchurNet, TooManyInstances, load_model, match
from train.artifacts.prediction_columns import Columns, build_prediction_columns
from train.artifacts.run_directory import MODEL, RESULT, list_subrun_names
from train.artifacts.task_file import RunTask, read_task
from train.config.settings import Settings
from train.config.settings_file import SETTINGS, read_settings
from train.config.table_settings import MAX_INSTANCES
from train.distributed.process_pool import map_in_order
from train.errors import UserError, raise_user_error
from train.featurizers.domain import join_warnings
from train.featurizers.molecules import MoleculeArrays, is_standardized
from train.featurizers.structures import Notation, ParsedChunk, parse_structures, split_into_chunks
from train.inference.predictor import split_by_rows
from train.runtime.environment import initialize_runtime, use_matmul_precision

logger = logging.getLogger(__name__)

Runs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# Atoms and instance rows in one forward pass, which bounds its memory.
_BATCH_ROWS = 20_000


class Ensemble:
    """Each of `runs` is a run directory, or the directory of a `--seeds` or `--folds` run."""

    def __init__(self, runs: Runs, device: str = "auto", embeddings: bool = False) -> None:
        runtime = initialize_runtime(Settings(device=device))
        paths = map(Path, [runs] if isinstance(runs, str | os.PathLike) else runs)
        directories = list(dict.fromkeys(chain.from_iterable(map(_find_model_directories, paths))))
        if not directories:
            raise UserError("Name at least one run.")
        self._device, self._embeddings = runtime.device, embeddings
        with raise_user_error():
            models = [load_model(directory / MODEL, runtime.backend) for directory in directories]
        self._models = [model.to(self._device) for model in models]
        tasks = list(map(read_task, directories, (model.config for model in self._models)))
        for directory, task in zip(directories, tasks, strict=True):
            if _get_task_signature(task) != _get_task_signature(tasks[0]):
                raise UserError(
                    f"{directories[0]} and {directory} cannot form an ensemble: they differ in "
                    "their targets, their classes or their kind of data, or one has data version 1."
                )
            if not (directory / RESULT).exists():
                logger.warning("%s has not finished: using its best weights so far.", directory)
        if tasks[0].features is None:
            reason = "whose graphs cannot be made from molecules"
            raise UserError(f"{directories[0]} was trained on {tasks[0].data}, {reason}.")
        if not is_standardized(tasks[0].features):
            logger.warning(
                "%s has data version 1, so its error can be large on molecules unlike its "
                "training data, without a `warning`. Train it again to fix that.",
                directories[0],
            )
        self._features, self.targets = tasks[0].features, tasks[0].targets
        self._domains = [task.domain for task in tasks]
        self.smiles_column = tasks[0].smiles_column
        self._max_instances = max(task.max_instances or MAX_INSTANCES for task in tasks)

    @property
    def columns(self) -> list[str]:
        return list(self._predict_texts([], "smiles"))

    def predict(
        self, structures: Iterable[str], notation: Notation, workers: int | None = None
    ) -> Iterator[Columns]:
        """Yields the columns of a chunk at a time. A row with an `error` has no other value."""
        chunks = split_into_chunks(structures)
        if self._device.type == "cpu":
            return map_in_order(partial(self._predict_texts, notation=notation), chunks, workers)
        # Workers cannot share a GPU, so they only parse.
        parse_chunk = partial(parse_structures, notation=notation, features=self._features)
        return map(self._predict_parsed, map_in_order(parse_chunk, chunks, workers))

    def _predict_texts(self, texts: Sequence[str], notation: Notation) -> Columns:
        return self._predict_parsed(parse_structures(texts, notation, self._features))

    @torch.no_grad()
    @use_matmul_precision("ieee")
    def _predict_parsed(self, parsed: ParsedChunk) -> Columns:
        errors = np.array(parsed.errors, object)
        matched = self._match_templates(parsed.arrays, errors)
        embeddings = list(map(self._embed_graphs, self._models, matched))
        outputs = torch.stack(list(map(SchurNet.predict_from, self._models, embeddings))).cpu()
        predicted = build_prediction_columns(self.targets, outputs)
        if self._embeddings:
            joined = torch.cat(embeddings, 1).cpu().numpy()
            predicted |= {f"embedding_{index}": column for index, column in enumerate(joined.T)}
        predicted["warning"] = self._list_warnings(matched)
        rows = np.flatnonzero(errors == "")
        finite = outputs.isfinite().all(2).all(0).numpy()
        errors[rows[~finite]] = "the prediction is not finite"
        columns = {}
        for name, values in predicted.items():
            blank = "" if values.dtype == object else np.nan
            columns[name] = np.full(len(errors), blank, values.dtype)
            columns[name][rows[finite]] = values[finite]
        return columns | {"error": errors}

    def _list_warnings(self, matched: Sequence[MatchedGraphs]) -> np.ndarray:
        # The runs of --seeds share their domain.
        distinct = {repr(d): (d, m) for d, m in zip(self._domains, matched, strict=True) if d}
        by_model = [d.list_warnings(m, self._features) for d, m in distinct.values()]
        return np.array(join_warnings(by_model) if by_model else [""] * len(matched[0]), object)

    def _match_templates(self, arrays: MoleculeArrays, errors: np.ndarray) -> list[MatchedGraphs]:
        """Returns a batch for each model. A molecule with too many instances gets an error."""
        templates, limit = [model.config.templates for model in self._models], self._max_instances
        while True:
            graphs = arrays.graphs()
            try:
                matched = {t: match(graphs, t, max_instances=limit) for t in set(templates)}
                return [matched[key] for key in templates]
            except TooManyInstances as error:
                row = np.flatnonzero(errors == "")[error.graph]
                reason = "the molecule has too many copies of a template"
                errors[row] = f"{reason}; the limit is {limit:,}"
                arrays = arrays.select(np.arange(len(graphs)) != error.graph)

    def _embed_graphs(self, model: SchurNet, matched: MatchedGraphs) -> Tensor:
        indices = split_by_rows(matched, matched.graphs.vertex_ptr.diff(), _BATCH_ROWS)
        batches = map(matched.select, indices) if len(indices) > 1 else [matched]
        return torch.cat([model.embed_graphs(batch.to(self._device)) for batch in batches])


def _find_model_directories(run: Path) -> list[Path]:
    run = run.expanduser()
    if not run.is_dir():
        reason = "it is a file" if run.exists() else "it does not exist"
        raise UserError(f"{run} is not a run directory: {reason}.")
    if (run / MODEL).exists():
        return [run]
    models = sorted([*run.glob(f"seed-*/{MODEL}"), *run.glob(f"fold-*/{MODEL}")])
    if not (models := models or sorted(run.glob(f"paper-fold-*/{MODEL}"))):
        raise UserError(f"{run} is not a run directory: it has no {MODEL}.")
    _warn_of_missing_runs(run, [model.parent.name for model in models])
    return [model.parent for model in models]


def _warn_of_missing_runs(run: Path, present: Sequence[str]) -> None:
    if not (run / SETTINGS).exists():
        return
    names = list_subrun_names(Settings(**read_settings(run / SETTINGS)))
    # The paper's folds are not part of the ensemble if the run has the others too.
    expected = [name for name in names if not name.startswith("paper")] or names
    if missing := [name for name in expected if name not in present]:
        logger.warning(
            "%s has no model for %s, so only %s is used. To train the rest: python -m train "
            "--resume %s",
            *(run, ", ".join(missing), ", ".join(present), run),
        )


def _get_task_signature(task: RunTask) -> object:
    return task.features, [(target.name, target.task, target.classes) for target in task.targets]
