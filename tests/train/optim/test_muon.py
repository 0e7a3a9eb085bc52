import torch

from tests.modes import DEVICE, needs_triton
from train.optim.muon import Muon


def test_updates_match_torch_muon():
    start = [torch.randn(shape) for shape in [(2, 8, 24), (1, 24, 8), (3, 6, 12)]]
    stacks = [stack.clone() for stack in start]
    matrices = [matrix.clone().requires_grad_() for stack in start for matrix in stack]
    optimizers = Muon(stacks, torch.tensor(0.1), 0.2), torch.optim.Muon(matrices, 0.1, 0.2)
    for _ in range(4):
        for stack in stacks:
            stack.grad = torch.randn_like(stack) * 10 ** torch.arange(len(stack)).view(-1, 1, 1)
        for matrix, grad in zip(matrices, (g for s in stacks for g in s.grad), strict=True):
            matrix.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    before, actual_matrices = (
        [matrix for stack in group for matrix in stack] for group in (start, stacks)
    )
    for initial, actual, expected in zip(before, actual_matrices, matrices, strict=True):
        # torch's Muon computes in bfloat16.
        assert (actual - expected).norm() < 0.03 * (expected - initial).norm()


@needs_triton
def test_fused_kernel_matches_unfused_updates():
    # Wide, tall and transposed stacks, one with no gradient, and one that is too large to fuse.
    start = [torch.randn(2, 8, 72), torch.randn(1, 24, 8), torch.randn(2, 20, 6).mT]
    start += [torch.randn(1, 4, 4), torch.randn(1, 130, 129)]
    grads = [[torch.randn_like(stack) * (stack.shape[1] != 4) for stack in start] for _ in range(2)]
    results = []
    for fused in (False, True):
        stacks = [stack.to(DEVICE, copy=True) for stack in start]
        for stack in stacks:
            stack.grad = torch.empty_like(stack)
        muon = Muon(stacks, torch.tensor(0.1, device=DEVICE), 0.2, fused)
        for step_grads in grads:
            for stack, grad in zip(stacks, step_grads, strict=True):
                stack.grad.copy_(grad)
            muon.step()
        results.append([*stacks, *muon.momenta.values()])
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)
    assert not torch.equal(results[0][0], results[1][0])
