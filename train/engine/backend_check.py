"""Compares the Triton backend with the torch backend on the device that is about to train."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from schur_triton import MatchedGraphs, SchurNet
from train.errors import UserError
from train.optim.muon import Muon
from train.runtime.environment import RuntimeEnvironment

# Triton's error against float64 may be this multiple of torch's, plus a fraction of its norm.
_ERROR_FACTOR = 4.0
_RELATIVE_TOLERANCE = {"fp32": 0.05, "tf32": 0.15, "bf16": 0.25}
# For gradients that are zero or nearly cancel, a norm is at least this fraction of the median.
_NORM_FLOOR = 0.25
# The distance of a norm's output from the ReLU's kink, in standard deviations.
_KINK_DISTANCE = 4.0
_MUON_TOLERANCE = 0.05


@torch.no_grad()
def condition_parameters(model: SchurNet) -> None:
    """Overwrites biases and scales, so that each channel's ReLU is nearly always on or off.

    Otherwise rounding flips so many ReLUs that two correct TF32 gradients of a new model differ by
    10% to 50%, which would hide a wrong one.
    """
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.LayerNorm):
            weight = torch.linspace(0.5, 1.5, len(norm.weight))
            norm.weight.copy_(weight)
            norm.bias.copy_(_get_offsets(len(weight)) * weight)
    for linear in model.head.modules():
        if isinstance(linear, nn.Linear) and linear.bias is not None:  # No norm follows it.
            linear.weight.div_(_KINK_DISTANCE)
            linear.bias.copy_(_get_offsets(linear.out_features))


def _get_offsets(channel_count: int) -> Tensor:
    return _KINK_DISTANCE * (1 - 2 * (torch.arange(channel_count) % 2))


@torch.no_grad()
def condition_statistics(model: SchurNet) -> None:
    """Replaces measured statistics with ones that only scale a frozen norm's input to below 1.

    Subtracting a large mean and dividing by a small deviation would amplify the input's rounding.
    """
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d):
            mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
            mean_square = (mean.square() + variance).mean()
            ramp = torch.linspace(-1, 1, len(mean), device=mean.device)
            mean.copy_(0.5 * ramp * mean_square.sqrt())
            variance.copy_((3 + ramp) * mean_square)


class BackendCheck:
    """It updates the model's running statistics and draws random numbers: the caller restores both.

    It compares the prediction, and the gradient of a fixed random linear loss. The real loss has
    further kinks, and is the same torch code on both backends.
    """

    def __init__(self, model: SchurNet, runtime: RuntimeEnvironment) -> None:
        self._model, self._runtime = model, runtime
        self._torch_model = SchurNet(replace(model.config, dropout=0.0), "torch")
        self._reference = copy.deepcopy(self._torch_model).to(runtime.device, torch.float64)
        self._torch_model.to(runtime.device, model.output.weight.dtype)

    def assert_agreement(self, batches: Iterable[MatchedGraphs]) -> None:
        """Passes at the first batch that agrees: rounding spoils a rare batch, a bug all."""
        for batch in batches:
            ratios = self.measure_errors(batch)
            failures = [name for name, ratio in ratios.items() if ratio > 1]
            if not failures:
                return
        worst = max(failures, key=ratios.__getitem__)
        raise UserError(
            f"The Triton kernels disagree with the torch backend on {self._runtime.device} in "
            f"{self._runtime.precision}: {len(failures)} of {len(ratios)} tensors differ, most of "
            f"all {worst}, by {ratios[worst]:.3g} times the tolerance. Use --backend torch."
        )

    def measure_errors(self, batch: MatchedGraphs) -> dict[str, float]:
        """Returns each tensor's error over its tolerance, in the model's current mode."""
        model, state = self._model, self._model.state_dict()
        for replica in (self._torch_model, self._reference):
            replica.load_state_dict(state)
            for module, original in zip(replica.modules(), model.modules(), strict=True):
                module.training = original.training
        expected = _backpropagate(self._reference, self._reference(batch), batch)
        config, model.config = model.config, self._torch_model.config  # Without dropout.
        try:
            errors = self._get_errors(model, batch, expected)
        finally:
            model.config = config
        torch_errors = self._get_errors(self._torch_model, batch, expected)
        tolerances = self._get_tolerances(torch_errors, expected)
        ratios = (errors / tolerances).nan_to_num(torch.inf, torch.inf)
        # Where torch's result is not finite either, the kernels are not the cause.
        ratios = ratios.where(tolerances.isfinite() & (errors != 0), 0)
        names = [f"the gradient of {name}" for name, _ in model.named_parameters()]
        return dict(zip(["the prediction", *names], ratios.tolist(), strict=True))

    def _get_errors(self, model: SchurNet, batch: MatchedGraphs, expected: list[Tensor]) -> Tensor:
        with self._runtime.use_training_precision():
            with self._runtime.autocast():
                prediction = model(batch)
            actual = _backpropagate(model, prediction, batch)
        return _get_norms(map(torch.sub, actual, expected))

    def _get_tolerances(self, torch_errors: Tensor, expected: list[Tensor]) -> Tensor:
        norms = _get_norms(expected)
        root_sizes = torch.tensor([tensor.numel() for tensor in expected]).sqrt()
        is_nonzero = norms > 0
        typical_rms = (norms / root_sizes)[is_nonzero].median()
        scales = norms.maximum(_NORM_FLOOR * typical_rms * root_sizes)
        # A scalar's gradient, such as that of GIN's eps, is an inner product that may cancel.
        scales = scales.where(root_sizes > 1, norms.max())
        # One small tensor's error is a poor sample of the noise, so the median counts too.
        noise = torch_errors.maximum((torch_errors / scales)[is_nonzero].median() * scales)
        return _ERROR_FACTOR * noise + _RELATIVE_TOLERANCE[self._runtime.precision] * scales


def check_auxiliary_kernels(device: torch.device, muon_shape: Sequence[int] | None) -> None:
    """Checks the kernels that only a capture or an update launches.

    `muon_shape` is that of a matrix which selects the run's Muon binary, if it has one.
    """
    from schur_kernels.triton_backend.runtime.tables import write_table

    values = [0, 1, -1, 2**40]
    results = {"table": write_table(values, device).tolist() == values}
    if muon_shape is not None:
        grad = torch.randn(2, *muon_shape, generator=torch.Generator().manual_seed(0)).to(device)
        expected, actual = torch.zeros_like(grad), torch.zeros_like(grad)
        for stack, fused in ((expected, False), (actual, True)):
            stack.grad = grad
            Muon([stack], grad.new_ones(()), 0.0, fused).step()
        results["Muon"] = bool((actual - expected).norm() < _MUON_TOLERANCE * expected.norm())
    for name, is_correct in results.items():
        if not is_correct:
            raise UserError(
                f"The Triton {name} kernel gives a wrong result on {device}. Use --backend torch."
            )


def _backpropagate(model: SchurNet, prediction: Tensor, batch: MatchedGraphs) -> list[Tensor]:
    """Returns the real graphs' prediction, then each parameter's gradient."""
    if batch.live.graph is not None:
        prediction = prediction[: int(batch.live.graph.sum())]
    noise = torch.randn(prediction.shape, generator=torch.Generator().manual_seed(0))
    # The graphs' gradients are alike, so they would cancel if the noise summed to nearly zero.
    output_grad = (noise - noise.mean(0) + 2 / len(noise) ** 0.5).to(prediction)
    parameters = list(model.parameters())
    grads = torch.autograd.grad(prediction, parameters, output_grad, materialize_grads=True)
    return [prediction.detach(), *grads]


def _get_norms(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(tensor) for tensor in tensors]).cpu()
