"""Keeps the random initial values of weights that get no gradient out of every prediction."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from schur_kernels.indexing.ragged import get_segment_ids
from schur_triton import MatchedGraphs, SchurNet
from schur_triton.nn.map_convs import EigenvalueConv, TensorConv
from schur_triton.nn.schur_conv import SchurConv
from train.featurizers.molecules import STEREO_COLUMN, has_ogb_types

# The modules whose every weight depends on instances for its gradient.
_INSTANCE_MODULES = {"instance_embedding", "instance_update", "pair_embedding", "pair_update"}
# A category is rare in up to this many training graphs, or a tenth of them if that is fewer.
_MAX_RARE_GRAPHS = 10


@torch.no_grad()
def zero_unused_templates(model: SchurNet, train_graphs: MatchedGraphs) -> None:
    """Zeroes the weights of each template that has no instance. Training leaves them at zero.

    If no template has any, instances send nothing at all, as in the training data.
    """
    is_unused = ~train_graphs.instance_counts.any(1)
    if is_unused.all():
        for name, parameter in model.named_parameters():
            if _INSTANCE_MODULES & set(name.split(".")):
                parameter.zero_()
        return
    for module in model.modules():
        if isinstance(module, SchurConv) and (counts := _count_template_weights(module)):
            module.weight[is_unused.repeat_interleave(torch.tensor(counts))] = 0


def _count_template_weights(conv: SchurConv) -> Sequence[int]:
    """Returns each template's number of weights, or nothing if the templates share them."""
    if isinstance(conv, TensorConv):
        return () if conv.maps.shared else conv.maps.map_counts
    if isinstance(conv, EigenvalueConv):
        return ()
    return [template.num_eigenspaces for template in conv.templates]


@torch.no_grad()
def initialize_rare_categories(model: SchurNet, train_graphs: MatchedGraphs) -> None:
    """Starts each rare category of OGB's features from the row that an unseen one would get.

    Its few gradients, or none under `--negative-share`, would leave most of a random row in place.
    """
    config, graphs = model.config, train_graphs.graphs
    if not has_ogb_types(config.vertex_types, config.edge_types):
        return
    max_graph_count = min(_MAX_RARE_GRAPHS, len(graphs) // 10)
    for name, ptr in (("x", graphs.vertex_ptr), ("edge_attr", graphs.edge_ptr)):
        embedding, types = _get_embedding(model, name)
        features = getattr(graphs, name)
        graph_indices = get_segment_ids(ptr, len(features))
        counts = _count_categories(features, types)
        for column, values in enumerate(features.T):
            is_present = torch.zeros(len(graphs), types[column], dtype=torch.bool)
            is_present[graph_indices, values.long()] = True
            counts[column] *= is_present.count_nonzero(0) > max_graph_count
        _RowMixture(embedding, counts, torch.cat(counts) == 0, has_stereo=True).fill_rows()


class UnseenCategories:
    """The embedding rows of the categories that no training graph has, and that are not inherited.

    They get no gradient and affect no training step, so they can be rewritten at any time.

    Attributes:
        trained_rows: the other rows, of the embeddings of "x" and "edge_attr".
    """

    def __init__(
        self, model: SchurNet, train_graphs: MatchedGraphs, inherited_rows: Mapping[str, list[int]]
    ) -> None:
        """`inherited_rows` are the `trained_rows` of the model that this one started from."""
        has_stereo = has_ogb_types(model.config.vertex_types, model.config.edge_types)
        self.trained_rows: dict[str, list[int]] = {}
        self._mixtures = []
        for name in ("x", "edge_attr"):
            embedding, types = _get_embedding(model, name)
            if not types:
                continue
            counts = _count_categories(getattr(train_graphs.graphs, name), types)
            is_trained = torch.cat(counts) > 0
            is_trained[inherited_rows.get(name, [])] = True
            self.trained_rows[name] = is_trained.nonzero()[:, 0].tolist()
            self._mixtures.append(_RowMixture(embedding, counts, ~is_trained, has_stereo))

    def fill_rows(self) -> None:
        for mixture in self._mixtures:
            mixture.fill_rows()


class _RowMixture:
    """Gives the `is_filled` rows their column's mean by `counts`, or for stereo, "unspecified"."""

    def __init__(
        self, embedding: nn.Module, counts: list[Tensor], is_filled: Tensor, has_stereo: bool
    ) -> None:
        frequencies = [column / column.sum().clamp(min=1) for column in counts]
        if has_stereo and counts[STEREO_COLUMN][0]:
            frequencies[STEREO_COLUMN] = torch.eye(len(counts[STEREO_COLUMN]))[0]
        rows = is_filled.nonzero()[:, 0]
        columns = torch.repeat_interleave(torch.tensor([*map(len, counts)]))[rows]
        device = embedding.get_parameter("weight").device
        self._embedding, self._frequencies = embedding, torch.block_diag(*frequencies).to(device)
        self._rows, self._columns = rows.to(device), columns.to(device)

    @torch.no_grad()
    def fill_rows(self) -> None:
        weight = self._embedding.get_parameter("weight")
        means = (self._frequencies[:, :, None] * weight).sum(1)
        weight.index_copy_(0, self._rows, means[self._columns])


def _get_embedding(model: SchurNet, name: str) -> tuple[nn.Module, tuple[int, ...]]:
    """Returns the embedding of "x" or "edge_attr", and each column's number of categories."""
    if name == "x":
        return model.vertex_embedding, model.config.vertex_types
    return model.edge_embedding, model.config.edge_types


def _count_categories(features: Tensor, types: Sequence[int]) -> list[Tensor]:
    return [features[:, column].bincount(minlength=size) for column, size in enumerate(types)]
