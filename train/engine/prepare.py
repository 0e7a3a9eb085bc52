"""From a data set and settings to the model and the matched splits."""

from functools import partial

import torch

from schur_triton import MatchedGraphs, ModelConfig, SchurNet, Template, TooManyInstances, match
from schur_triton.matching.search import DEFAULT_MAX_INSTANCES
from train.artifacts.run_directory import RunDirectory
from train.config.options import check_model_options
from train.config.settings import Settings
from train.config.templates import parse_templates
from train.data import Dataset
from train.data.elements import get_element_categories
from train.data.sampling import check_negative_fraction
from train.engine.untrained_weights import initialize_rare_categories, zero_unused_templates
from train.engine.warm_start import MODEL_SETTINGS, copy_weights
from train.errors import UserError, raise_user_error
from train.progress import create_progress_bar
from train.runtime.environment import RuntimeEnvironment
from train.tasks.targets import get_output_scaling


def prepare(
    dataset: Dataset, settings: Settings, runtime: RuntimeEnvironment, directory: RunDirectory
) -> tuple[SchurNet, dict[str, MatchedGraphs]]:
    """Returns the initial model, on its device, and the matched splits.

    The main process runs first: it fills the cache, and it alone reports an error.
    """

    def build_model_and_splits() -> tuple[SchurNet, dict[str, MatchedGraphs]]:
        check_negative_fraction(settings.negative_share, dataset)
        config = build_model_config(dataset, settings)
        splits = prepare_splits(dataset, settings, config.templates)
        torch.manual_seed(settings.seed)
        with raise_user_error("The model cannot be built: "):  # A template too large for its maps.
            model = SchurNet(config, runtime.backend)
        model.standardise(splits["train"].graphs)
        if settings.data_version > 1:
            zero_unused_templates(model, splits["train"])
            initialize_rare_categories(model, splits["train"])
        if settings.init_from and not directory.checkpoint_directory:
            copy_weights(settings.init_from, model)
        return model.to(runtime.device), splits

    return runtime.distributed.run_main_process_first(build_model_and_splits)


def build_model_config(dataset: Dataset, settings: Settings) -> ModelConfig:
    """Fills `ModelConfig` from the data set, and from the settings of the same names."""
    check_model_options(vars(settings))  # A preset may conflict with an option.
    tokens = [*(f"ring:{size}" for size in settings.rings), *settings.templates]
    return ModelConfig(
        vertex_types=dataset.vertex_types,
        edge_types=dataset.edge_types,
        outputs=dataset.outputs,
        templates=parse_templates(
            tokens, get_element_categories(dataset) if settings.templates else None
        ),
        vertex_floats=0 if dataset.vertex_types else dataset.graphs.x.shape[1],
        edge_floats=0 if dataset.edge_types else dataset.graphs.edge_attr.shape[1],
        norm_clamp=settings.norm_clamp or None,
        **{name: getattr(settings, name) for name in MODEL_SETTINGS - {"norm_clamp"}},
        **get_output_scaling(dataset.targets),
    )


def prepare_splits(
    dataset: Dataset, settings: Settings, templates: tuple[Template, ...]
) -> dict[str, MatchedGraphs]:
    indices = {name: split[: settings.limit] for name, split in dataset.splits.items()}
    for name in ("val", "test"):
        y = dataset.graphs.y[indices[name]]
        try:
            dataset.compute_baseline_score(y, y)
        except UserError as error:
            advice = " Raise --limit." if settings.limit else ""
            raise UserError(f"The {name} split cannot be scored. {error}{advice}") from error
    limit = settings.max_instances or DEFAULT_MAX_INSTANCES
    try:
        bar = partial(create_progress_bar, label="matching", unit="chunk")
        matched = match(dataset.graphs, templates, max_instances=limit, cache=True, progress=bar)
    except TooManyInstances as error:
        source = dataset.source
        location = f"{source.path}, line {source.lines[error.graph]}: " if source else ""
        raise UserError(f"{location}{error}. The option is --max-instances.") from error
    return {name: matched.select(split) for name, split in indices.items()}
