"""BatchNorms for the stage's tests, and its oracle."""

import copy

import torch
from torch import nn

KINDS = ("batch", "frozen", "clamped", "layer", "rms", "bias")
CLAMP = 1.5


def build_batch_norm(channels, **options):
    norm = nn.BatchNorm1d(channels, **options)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


def build_norm(kind, channels):
    """Returns the module, or None for a bias."""
    if kind in ("layer", "rms"):
        return (nn.LayerNorm if kind == "layer" else nn.RMSNorm)(channels, eps=1e-3)
    return None if kind == "bias" else build_batch_norm(channels).train(kind == "batch")


def replace_weights(norm, gamma, beta):
    """Returns a copy of `norm` with these parameters. A norm with one vector takes their sum."""
    if norm is None:
        return gamma + beta
    norm = copy.deepcopy(norm).to(gamma)
    is_rms = isinstance(norm, nn.RMSNorm)
    norm._parameters.update({"weight": gamma + beta} if is_rms else {"weight": gamma, "bias": beta})
    return norm


def run_baseline(parts, weight, norm, add=0, mask=None, clamp=None):
    z = torch.cat(parts, 1) @ weight.T + add
    mask = torch.ones(len(z), dtype=torch.bool) if mask is None else mask
    z = z * mask[:, None]
    if isinstance(norm, torch.Tensor):
        return (z + norm).relu()
    if not isinstance(norm, nn.BatchNorm1d):
        return norm(z).relu()
    mean, variance = norm.running_mean, norm.running_var
    if norm.training and mask.sum() > 1:
        variance, mean = torch.var_mean(z[mask], 0, correction=0)
    normalized = (z - mean) / (variance + norm.eps).sqrt()
    if clamp is not None:
        normalized = normalized.clamp(-clamp, clamp)
    return (normalized * norm.weight + norm.bias).relu()
