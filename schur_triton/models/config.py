"""The model's settings."""

from dataclasses import dataclass, fields
from typing import Literal, get_args, get_origin

from schur_triton.templates.template import Template, as_templates

Layer = Literal["schur", "linmaps", "complete", "eigenvalue"]
SchurAt = Literal["messages", "state", "linmaps", "both", "mlp"]
Update = Literal["concat", "add"]
PairMaps = Literal["none", "linmaps", "schur", "complete"]
Readout = Literal["sum", "mean", "additive"]
Wiring = Literal["parallel", "chain"]
Norm = Literal["batch", "layer", "rms"]

_OVERLAP_CHOICES = {"overlap": (1, 2), "instance_overlap": (0, 1, 2)}


@dataclass(frozen=True)
class ModelConfig:
    """The model's settings. The defaults are those of the model that the paper's authors released.

    Attributes:
        vertex_types: The number of categories in each column of `x`.
        edge_types: The same for `edge_attr`.
        outputs: The number of values predicted for each graph.
        templates: The templates whose instances hold a state. By default, rings of 3 to 8 vertices.
        width: The number of channels in each state.
        depth: The number of message-passing blocks.
        layer: The Schur map: "schur" (`SchurConv`), "complete" (`CompleteConv`) or "eigenvalue"
            (`EigenvalueConv`). "linmaps" is the same model without it.
        schur_channels: The Schur map's output width, in multiples of `width`.
        head_norm: Use norms after the readout.
        readout_scale: Multiplies each graph's sums.
        folded: Train the single Schur map that is equivalent to the Schur map, the linmaps and the
            Linear after them. It spans the same functions, so `schur_channels` has no effect.
        dropout: The dropout probability of the output layer's inputs.
        vertex_floats: The number of columns, if `x` holds floats. `vertex_types` is then `()`.
        edge_floats: The same for `edge_attr`.
        average_instances: An edge or a vertex takes the mean over the instances that contain it,
            not their sum, which in a cage molecule is far outside the range of a small data set.
        output_mean: If set, the model returns `output_mean + output_scale * output`, so that it
            learns targets in their original units. One value for each output.
        output_scale: See `output_mean`.
        schur_at: The Schur map's input: the edges' "messages", the instances' "state" (the paper's
            Simple Schur-Net), the "linmaps" of the messages (Linmap Schur-Net), or "both" state and
            messages (Complete Schur-Net). With "mlp", two maps replace the MLP.
        overlap: The number of vertices that an edge must share with an instance to exchange
            messages: 1 or 2.
        update: How a state is combined with its messages: "concat", or "add", which is GIN's `(1 +
            eps) * state + message`.
        instance_overlap: Instances exchange messages through shared vertices (1), through shared
            edges (2), or not at all (0).
        pair_maps: Unless "none", instances also hold a state of order 2, under these maps.
        readout: The pooling over each graph's vertices: "sum", "mean" or "additive".
            `readout_scale` does not apply to the mean. With "additive", each vertex contributes a
            term to the output, through a sum and through a mean.
        wiring: "parallel", or "chain", in which a block updates instances, edges and vertices in
            sequence, through fewer and narrower stages.
        norm: "batch", "layer" or "rms": BatchNorm, LayerNorm or RMSNorm after each Linear.
        norm_clamp: In evaluation, each BatchNorm clamps its normalised values to this many standard
            deviations.

    Raises:
        TypeError: If `templates` is not a non-empty sequence of `Template`.
        ValueError: If a value is out of range, or two settings conflict.
    """

    vertex_types: tuple[int, ...]
    edge_types: tuple[int, ...]
    outputs: int = 1
    templates: tuple[Template, ...] = tuple(map(Template.cycle, range(3, 9)))
    width: int = 128
    depth: int = 4
    layer: Layer = "schur"
    schur_channels: int = 4
    head_norm: bool = True
    readout_scale: float = 1.0
    folded: bool = False
    dropout: float = 0.0
    vertex_floats: int = 0
    edge_floats: int = 0
    average_instances: bool = False
    output_mean: tuple[float, ...] = ()
    output_scale: tuple[float, ...] = ()
    schur_at: SchurAt = "messages"
    overlap: int = 2
    update: Update = "concat"
    instance_overlap: int = 0
    pair_maps: PairMaps = "none"
    readout: Readout = "sum"
    wiring: Wiring = "parallel"
    norm: Norm = "batch"
    norm_clamp: float | None = None

    def __post_init__(self) -> None:
        literals = {f.name: get_args(f.type) for f in fields(self) if get_origin(f.type) is Literal}
        for name, choices in (literals | _OVERLAP_CHOICES).items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {value!r}")
        if self.schur_at != "messages" and self.layer == "linmaps":
            raise ValueError("schur_at needs a Schur map, and layer 'linmaps' has none")
        if self.folded and self.schur_at == "mlp":
            raise ValueError("folded needs a Linear after the Schur map; schur_at 'mlp' has none")
        if self.norm_clamp is not None and not self.norm_clamp > 0:
            raise ValueError(f"norm_clamp must be positive or None, not {self.norm_clamp}")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be from 0 to below 1, not {self.dropout}")
        if self.folded and self.layer == "linmaps":
            raise ValueError("folded needs a Schur map, and layer 'linmaps' has none")
        for name in ("outputs", "width", "depth", "schur_channels"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")
            object.__setattr__(self, name, int(getattr(self, name)))
        for name in _OVERLAP_CHOICES:
            object.__setattr__(self, name, int(getattr(self, name)))
        for name in ("vertex_types", "edge_types"):
            object.__setattr__(self, name, tuple(map(int, getattr(self, name))))
        for level in ("vertex", "edge"):
            if bool(getattr(self, f"{level}_types")) == bool(getattr(self, f"{level}_floats")):
                raise ValueError(f"set exactly one of {level}_types and {level}_floats")
        for name in ("output_mean", "output_scale"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if {len(self.output_mean), len(self.output_scale)} not in ({0}, {self.outputs}):
            raise ValueError("output_mean and output_scale need a value for each output, or none")
        object.__setattr__(self, "templates", as_templates(self.templates))

    @property
    def hidden(self) -> int:
        """The number of hidden channels in a block's MLPs."""
        return self.width if self.wiring == "chain" else 2 * self.width

    @property
    def instance_inputs(self) -> int:
        """The number of channels in an instance's state and its messages from other instances."""
        return (3 if self.instance_overlap else 1) * self.width
