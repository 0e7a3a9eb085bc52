"""Epochs of training steps."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from schur_kernels.spans import span
from schur_triton import MatchedGraphs, SchurNet
from train.artifacts.checkpoint import Checkpoint, copy_tensors_, prefix_keys
from train.config.settings import Settings
from train.data import Dataset
from train.data.sampling import Sampler
from train.engine.backend_check import BackendCheck, condition_parameters, condition_statistics
from train.optim.optimizer import Optimizer
from train.runtime.batch_runner import create_batch_runner
from train.runtime.cuda_graph import CudaGraphRunner, use_capture_stream
from train.runtime.device_table import DeviceTable
from train.runtime.environment import RuntimeEnvironment
from train.tasks.losses import build_loss

_STATISTICS_BATCHES = 12
# The capacity covers the run's actual batches, up to these limits. Fewer than the minimum would
# be too small a sample for a caller that runs more epochs than the settings have.
_MIN_PLANNED_STEPS = 2048
_MAX_PLANNED_STEPS = 20_000
_MAX_PLANNED_EPOCHS = 512
_BACKEND_CHECK_ATTEMPTS = 3


class Trainer:
    """Trains `model`, which is on the runtime's device, on `graphs`.

    With several ranks, each takes a shard of every batch.
    """

    def __init__(
        self,
        model: SchurNet,
        graphs: MatchedGraphs,
        dataset: Dataset,
        settings: Settings,
        runtime: RuntimeEnvironment,
    ) -> None:
        self.model, self.runtime = model, runtime
        self._loss_function = build_loss(dataset.metric, dataset.targets, runtime.device)
        self._sampler = sampler = Sampler(graphs.graphs.y, settings.negative_share)
        self.steps = math.ceil(len(sampler) / settings.batch_size)
        total_steps = self.steps * settings.epochs
        fused = runtime.backend == "triton" and runtime.precision != "fp32"
        self.optimizer = Optimizer(model, settings, total_steps, dataset.higher_is_better, fused)
        self._shuffle_generator = torch.Generator().manual_seed(settings.seed)
        self._loss = torch.zeros((), device=runtime.device)
        # Each step's learning rate, and its weight in the epoch's mean loss.
        self._step_inputs = DeviceTable(2, self.optimizer.weights.dtype, runtime.device)
        self._seed, self._steps_to_skip = settings.seed, 0
        self._start_epoch()
        self._norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d)]
        self._batch_counters = [norm.get_buffer("num_batches_tracked") for norm in self._norms]
        frozen_epochs = math.floor(settings.freeze_norms * settings.epochs) if self._norms else 0
        self._frozen_from = total_steps - frozen_epochs * self.steps if frozen_epochs else math.inf

        self._context = context = runtime.distributed
        planned_steps = min(max(total_steps, _MIN_PLANNED_STEPS), _MAX_PLANNED_STEPS)
        planned_epochs = min(math.ceil(planned_steps / self.steps), _MAX_PLANNED_EPOCHS)
        self._may_overflow = runtime.uses_cuda_graphs and planned_epochs < settings.epochs
        self.batch_runner = create_batch_runner(graphs, self._plan_epochs(planned_epochs), runtime)
        self._run_statistics = self.batch_runner.bind(self._update_statistics)
        # A replay keeps the norms' mode, so each mode has a separate graph.
        step_function = self._run_step if context.world_size == 1 else self._compute_gradient
        self._runners_by_mode = {
            frozen: self.batch_runner.bind(partial(self._run_in_mode, frozen, step_function))
            for frozen in ((False, True) if frozen_epochs else (False,))
        }
        if context.world_size > 1:
            context.broadcast_(self.optimizer.weights)
            runtime.generator.manual_seed(settings.seed + context.rank)
            self._label_counts = graphs.graphs.y.isnan().logical_not().sum(1)
            # Two graphs to replay, so that the all-reduce between them is never captured.
            self._update_runner = CudaGraphRunner(self._apply_gradient)

    @property
    def _is_frozen(self) -> bool:
        """Whether this epoch's norms use the statistics that were measured last."""
        return self._steps_at_start >= self._frozen_from

    def draw_batches(self, generator: torch.Generator | None = None) -> Sequence[Tensor]:
        """Draws an epoch's batches of graph indices, by default from the run's generator.

        They have nearly equal sizes: a small last batch would distort the BatchNorm statistics.
        """
        return self._sampler.draw_indices(generator or self._shuffle_generator).tensor_split(
            self.steps
        )

    def launch_kernels(self) -> None:
        """Launches each kernel that the run will, and leaves its state unchanged."""
        indices = self._get_example_indices(1)[0]
        with self._preserve_state(), self.runtime.use_training_precision():
            for oversized in (False, True) if self._may_overflow else (False,):
                batch = self.batch_runner.build_batch(indices, oversized)
                for frozen in self._runners_by_mode:
                    self._run_in_mode(frozen, self._compute_gradient, batch)
                if self._norms:
                    self._update_statistics(batch)
            self.optimizer.update(self.optimizer.get_rates(1)[0])

    def check_backend(self) -> None:
        """Raises `UserError` unless the torch backend agrees, and leaves the state unchanged."""
        examples = self._get_example_indices(_BACKEND_CHECK_ATTEMPTS)
        with self._preserve_state():
            check = BackendCheck(self.model, self.runtime)
            condition_parameters(self.model)
            for frozen in self._runners_by_mode:
                if frozen:
                    torch._foreach_zero_(self._batch_counters)
                    with self.runtime.use_training_precision():
                        self._update_statistics(self.batch_runner.build_batch(examples[0]))
                    condition_statistics(self.model)
                self._set_mode(frozen)
                check.assert_agreement(map(self.batch_runner.build_batch, examples))

    def run_epoch(
        self, batches: Sequence[Tensor], after_step: Callable[[], object] = lambda: None
    ) -> Tensor:
        """Returns the mean loss, on the device: this method does not synchronize."""
        skipped, self._steps_to_skip = self._steps_to_skip, 0
        if not skipped:
            self._loss.zero_()
        sizes = torch.tensor([indices.shape[0] for indices in batches], dtype=torch.float64)
        remaining = batches[skipped:]
        inputs = self.optimizer.get_rates(len(remaining)), sizes[skipped:] / sizes.sum()
        run_steps = self._runners_by_mode[self._is_frozen]
        if self._context.world_size > 1:
            run_steps = self._run_distributed_steps
        steps = run_steps(remaining)
        with span("epoch"), self.runtime.use_training_precision():
            for _ in self._step_inputs.upload_rows(torch.stack(inputs, 1)):
                with span("step"):
                    next(steps)
                    self.optimizer.steps_done += 1
                after_step()
        return self.reduce_loss()

    def reduce_loss(self) -> Tensor:
        """Returns the completed steps' contribution to the epoch's mean loss, over all ranks."""
        return self._context.all_reduce_(self._loss.clone())

    def end_epoch(self, validation: float) -> None:
        self.optimizer.end_epoch(validation)
        self._start_epoch()

    def get_checkpoint(self) -> Checkpoint:
        """Call it after a step or after `end_epoch`. Its tensors are references, not copies."""
        random = torch.stack(self._context.all_gather(self.runtime.generator.get_state()))
        tensors = {"loss": self.reduce_loss(), "shuffling": self._shuffle_state, "random": random}
        at_start = self._steps_at_start, self.lr_at_start
        values = {"counters": self.optimizer.counters, "at_start": at_start}
        return Checkpoint(self._get_state_tensors() | tensors, values)

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """`draw_batches` then repeats that epoch's batches; `run_epoch` skips completed ones."""
        tensors, values = checkpoint
        copy_tensors_(self._get_state_tensors(), tensors)
        self.optimizer.restore_counters(values["counters"])
        self._steps_at_start, self.lr_at_start = values["at_start"]
        self._steps_to_skip = self.optimizer.steps_done - self._steps_at_start
        self._loss.copy_(tensors["loss"] * self._context.is_main_process)
        self._shuffle_state = tensors["shuffling"]
        self._shuffle_generator.set_state(self._shuffle_state)
        generator, saved = self.runtime.generator, tensors["random"]
        # A run may resume with more ranks, or on another kind of device.
        if self._context.rank < len(saved) and saved.shape[1:] == generator.get_state().shape:
            generator.set_state(saved[self._context.rank].clone())

    @torch.no_grad()
    def refresh_statistics(self, batches: Sequence[Tensor]) -> None:
        """Recomputes the BatchNorm statistics on the first `_STATISTICS_BATCHES` of `batches`.

        Running averages lag the weights by about ten steps, which degrades predictions while the
        weights change quickly. Unlike `swa_utils.update_bn`, this keeps the statistics of a norm
        with no rows.
        """
        if self._is_frozen or not self._norms:
            return
        torch._foreach_zero_(self._batch_counters)
        with span("statistics"), self.runtime.use_training_precision():
            for _ in self._run_statistics(self._get_shards(batches[:_STATISTICS_BATCHES])):
                pass
        if self._context.world_size > 1:
            self._reduce_statistics()

    @torch.no_grad()
    def _update_statistics(self, batch: MatchedGraphs) -> Tensor:
        self._set_mode(frozen=False)
        momenta = [norm.momentum for norm in self._norms]
        for norm in self._norms:
            norm.momentum = None  # A cumulative mean over the batches counted.
        try:
            with self.runtime.autocast():
                return self.model(batch)
        finally:
            for norm, momentum in zip(self._norms, momenta, strict=True):
                norm.momentum = momentum

    def _reduce_statistics(self) -> None:
        """Weights each rank by the batches in which it had rows; equally, if none had any."""
        names = "running_mean", "running_var"
        buffers = [norm.get_buffer(name) for norm in self._norms for name in names]
        counts = torch.stack(self._batch_counters)
        totals = self._context.all_reduce_(counts.clone())
        weights = torch.where(totals > 0, counts / totals, 1 / self._context.world_size)
        pooled = torch.cat([*map(torch.mul, buffers, weights.repeat_interleave(2))])
        torch._foreach_copy_(buffers, self._context.all_reduce_(pooled).split([*map(len, buffers)]))

    def _get_shards(self, batches: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns this rank's shard of each batch, without the empty shards."""
        if self._context.world_size == 1:
            return batches
        return [shard for shard in map(self._context.shard_indices, batches) if len(shard)]

    def _plan_epochs(self, epoch_count: int) -> Iterator[Sequence[Tensor]]:
        """Yields the batches that `draw_batches` will return, as every rank's shards."""
        generator, rank_count = torch.Generator().manual_seed(self._seed), self._context.world_size
        for _ in range(epoch_count):
            batches = self.draw_batches(generator)
            if rank_count > 1:
                batches = [shard for batch in batches for shard in batch.tensor_split(rank_count)]
            yield batches

    def _get_example_indices(self, batch_count: int) -> Sequence[Tensor]:
        return [batch for batch in next(self._plan_epochs(1)) if len(batch)][:batch_count]

    @contextmanager
    def _preserve_state(self) -> Iterator[None]:
        tensors = [self.optimizer.weights, *self.model.buffers()]
        tensors += self.optimizer.get_state_tensors().values()
        with ExitStack() as stack:
            stack.callback(torch._foreach_copy_, tensors, [tensor.clone() for tensor in tensors])
            for generator in (torch.default_generator, self.runtime.generator):
                stack.callback(generator.set_state, generator.get_state())
            with use_capture_stream(self.runtime.device):
                yield

    def _set_mode(self, frozen: bool) -> None:
        if not self.model.training:
            self.model.train()
        for norm in self._norms:
            if norm.training == frozen:
                norm.train(not frozen)

    def _run_in_mode(
        self, frozen: bool, function: Callable[[MatchedGraphs], Tensor], batch: MatchedGraphs
    ) -> Tensor:
        """The mode is set inside the captured function, so a replay has no overhead for it."""
        self._set_mode(frozen)
        return function(batch)

    def _start_epoch(self) -> None:
        self._shuffle_state = self._shuffle_generator.get_state()  # Before this epoch's draw.
        self._steps_at_start, self.lr_at_start = self.optimizer.steps_done, self.optimizer.lr

    def _get_state_tensors(self) -> dict[str, Tensor]:
        optimizer_tensors = prefix_keys("optimizer", self.optimizer.get_state_tensors())
        return prefix_keys("model", self.model.state_dict()) | optimizer_tensors

    def _run_step(self, batch: MatchedGraphs) -> Tensor:
        return self._apply_gradient(self._compute_gradient(batch))

    def _run_distributed_steps(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        """The loss is a mean over non-missing labels, so a shard is weighted by its fraction."""
        losses = self._runners_by_mode[self._is_frozen](self._get_shards(batches))
        grad = self.optimizer.grad
        for indices in batches:
            shard = self._context.shard_indices(indices)
            label_count = max(int(self._label_counts[indices].sum()), 1)
            weight = int(self._label_counts[shard].sum()) / label_count
            if len(shard):
                loss = next(losses) * weight
                grad.mul_(weight)
            else:
                loss = torch.zeros_like(self._loss)
                grad.zero_()
            self._context.all_reduce_(grad)
            yield self._update_runner(loss)

    def _apply_gradient(self, loss: Tensor) -> Tensor:
        with span("optimizer"):
            rate, weight = self._step_inputs.read_row()
            self.optimizer.update(rate)
            self._loss.addcmul_(loss, weight)
        return loss

    def _compute_gradient(self, batch: MatchedGraphs) -> Tensor:
        with span("forward"):
            with self.runtime.autocast():
                prediction = self.model(batch)
            if shift := self._sampler.logit_shift:
                prediction = prediction.float() + shift
            loss = self._loss_function(prediction, batch.graphs.y)
        with span("backward"):
            grads = torch.autograd.grad(loss, self.optimizer.parameters, materialize_grads=True)
            self.optimizer.flatten_gradients(grads)
        return loss.detach()
