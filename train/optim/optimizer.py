"""The optimiser with its learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from schur_triton.models.dense import MLP
from schur_triton.models.instance_update import InstanceUpdate
from schur_triton.nn.map_convs import EigenvalueConv
from train.config.settings import Settings
from train.optim.muon import Muon

_WARMUP_FRACTION = 0.03
_PLATEAU_EPOCHS = 30
# As in `ReduceLROnPlateau`: the minimum relative improvement, and the minimum change of the rate.
_PLATEAU_THRESHOLD = 1e-4
_PLATEAU_MIN_CHANGE = 1e-8
_STEP_EPOCHS = 50


class Optimizer:
    """Adam; or Muon for the hidden matrices and Adam for the rest.

    The model's parameters become views of one vector, so that clipping and Adam are a few launches
    whatever their number. The rate is a tensor, which a captured step reads at every replay.
    It uses no `torch.optim.Optimizer`, whose constructor takes seconds to import `torch._dynamo`.
    """

    def __init__(
        self, model: nn.Module, settings: Settings, steps: int, maximize: bool, fused: bool = False
    ) -> None:
        """`steps` is the length of the schedule. `fused` selects Muon's Triton kernel."""
        self._settings, self._steps, self.steps_done, self._epochs = settings, steps, 0, 0
        stacks, rest = _partition_parameters(model, settings.optimizer == "muon")
        self.parameters = [*(matrix for stack in stacks for matrix in stack), *rest]
        self.weights = weights = nn.utils.parameters_to_vector(self.parameters).detach()
        nn.utils.vector_to_parameters(weights, self.parameters)
        self.grad, self._rate = torch.zeros_like(weights), weights.new_tensor(settings.lr)

        sizes = [sum(map(Tensor.numel, group)) for group in (*stacks, rest)]
        segments, grads = list(weights.split(sizes)), list(self.grad.split(sizes))
        for index, stack in enumerate(stacks):
            segments[index] = _view_as_stack(segments[index], stack)
            grads[index] = _view_as_stack(grads[index], stack)
        for segment, grad in zip(segments, grads, strict=True):
            segment.grad = grad
        self._adam_weights, self._adam_grad = segments[-1], grads[-1]
        self._adam_state = {
            "step": weights.new_zeros((), dtype=torch.float32),
            "exp_avg": torch.zeros_like(segments[-1]),
            "exp_avg_sq": torch.zeros_like(segments[-1]),
        }
        self.muon = Muon(segments[:-1], self._rate, settings.weight_decay, fused)
        # The rate of the schedules that change it only between epochs.
        self._epoch_rate = settings.lr
        self._sign = 1 if maximize else -1
        self._best, self._bad_epochs = -self._sign * math.inf, 0

    @property
    def lr(self) -> float:
        """The next step's rate, as float32 holds it."""
        return float(f"{float(self.get_rates(1).float()):.7g}")

    def get_rates(self, step_count: int) -> Tensor:
        """Returns the rates of this epoch's next steps, in float64 on the host."""
        schedule, rates = self._settings.schedule, [self._epoch_rate] * step_count
        if schedule in ("linear", "cosine"):
            lr, steps = self._settings.lr, range(self.steps_done, self.steps_done + step_count)
            rates = [lr * _get_lr_factor(schedule, step, self._steps) for step in steps]
        return torch.tensor(rates, dtype=torch.float64)

    @torch.no_grad()
    def flatten_gradients(self, grads: Sequence[Tensor]) -> None:
        """Concatenates the gradients of `parameters` into `grad`."""
        torch.cat([grad.reshape(-1) for grad in grads], out=self.grad)

    @torch.no_grad()
    def update(self, rate: Tensor) -> None:
        """Clips `grad` and takes a step. `rate` is an element of `get_rates`.

        The caller increments `steps_done`, since a replay of this method runs no Python.
        """
        grad, state = self.grad, self._adam_state
        self._rate.copy_(rate)
        # Not Adam's `grad_scale`: Muon reads the clipped gradient too.
        norm = grad.dot(grad).sqrt_()
        if self._settings.max_grad_norm != 1:
            norm.div_(self._settings.max_grad_norm)
        grad.div_(norm.clamp_(min=1))
        adam(
            [self._adam_weights],
            [self._adam_grad],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [],
            [state["step"]],
            fused=True,
            capturable=grad.is_cuda,
            lr=self._rate,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )
        self.muon.step()

    def end_epoch(self, validation: float) -> None:
        self._epochs += 1
        if self._settings.schedule == "plateau":
            self._update_plateau(validation)
        if self._settings.schedule == "step" and self._epochs % _STEP_EPOCHS == 0:
            self._halve_rate()

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Returns references to the state's tensors. `counters` is the remaining state."""
        momenta = {f"momentum{i}": tensor for i, tensor in enumerate(self.muon.momenta.values())}
        return {"rate": self._rate} | self._adam_state | momenta

    @property
    def counters(self) -> tuple[int, int, float, int]:
        return self.steps_done, self._epochs, self._best, self._bad_epochs

    def restore_counters(self, counters: tuple[int, int, float, int]) -> None:
        """Call it after the state's tensors are restored."""
        self.steps_done, self._epochs, self._best, self._bad_epochs = counters
        self._epoch_rate = float(self._rate)

    def _update_plateau(self, validation: float) -> None:
        is_better = self._sign * validation > self._best * (self._sign + _PLATEAU_THRESHOLD)
        self._best = validation if is_better else self._best
        self._bad_epochs = 0 if is_better else self._bad_epochs + 1
        if self._bad_epochs > _PLATEAU_EPOCHS:
            self._bad_epochs = 0
            if self._epoch_rate / 2 > _PLATEAU_MIN_CHANGE:
                self._halve_rate()

    def _halve_rate(self) -> None:
        self._epoch_rate /= 2
        self._rate.fill_(self._epoch_rate)


def _partition_parameters(
    model: nn.Module, use_muon: bool
) -> tuple[list[list[Tensor]], list[Tensor]]:
    """Returns Muon's matrices, grouped by shape, and Adam's parameters, both in model order."""
    matrices: set[Tensor] = set()
    for module in model.modules() if use_muon else ():
        if isinstance(module, MLP):
            matrices.update(linear.get_parameter("weight") for linear in module.linears)
        # Shared Schur weights get a gradient in every step. Those of a rare template do not.
        elif isinstance(module, InstanceUpdate) and isinstance(module.schur, EigenvalueConv):
            matrices.add(module.schur.weight)
    by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
    rest: list[Tensor] = []
    for parameter in model.parameters():
        (by_shape[parameter.shape] if parameter in matrices else rest).append(parameter)
    # Sizes not divisible by 4 go last, so the others have the kernels' 16-byte alignment.
    return list(by_shape.values()), sorted(rest, key=lambda parameter: parameter.numel() % 4 > 0)


def _view_as_stack(flat: Tensor, like: list[Tensor]) -> Tensor:
    """Returns `[matrices, out, in]`. A Schur layer's maps are concatenated along the inputs."""
    stack = flat.view(len(like), -1, like[0].shape[-1])
    return stack.mT if like[0].dim() == 3 else stack


def _get_lr_factor(schedule: str, step: int, steps: int) -> float:
    """Returns the fraction of the peak rate: a warm-up, then a decay to 0 after the last step."""
    warmup = round(_WARMUP_FRACTION * steps)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    progress = min((step - warmup) / (steps - warmup), 1)
    return 1 - progress if schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
