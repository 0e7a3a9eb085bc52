"""Schur Nets (Zhang, Xu and Kondor, NeurIPS 2024) on fused Triton kernels."""

from schur_triton.data.capacity import Capacity
from schur_triton.data.graphs import Graphs
from schur_triton.data.matched import MatchedGraphs
from schur_triton.data.padding import PackedGraphs, pad
from schur_triton.matching.search import TooManyInstances, find_instances
from schur_triton.models.config import ModelConfig
from schur_triton.models.schur_net import SchurNet
from schur_triton.models.serialization import load_model, save_model
from schur_triton.nn.map_convs import CompleteConv, EigenvalueConv, TensorConv, live_rows
from schur_triton.nn.schur_conv import SchurConv
from schur_triton.nn.transfer_conv import TransferConv, domains
from schur_triton.templates.template import Template, paper_templates
from schur_triton.testing import assert_equivariant
from schur_triton.transforms.match import match
from schur_triton.transforms.pyg import AddInstances

__all__ = [
    "AddInstances",
    "Capacity",
    "CompleteConv",
    "EigenvalueConv",
    "Graphs",
    "MatchedGraphs",
    "ModelConfig",
    "PackedGraphs",
    "SchurConv",
    "SchurNet",
    "Template",
    "TensorConv",
    "TooManyInstances",
    "TransferConv",
    "assert_equivariant",
    "domains",
    "find_instances",
    "live_rows",
    "load_model",
    "match",
    "pad",
    "paper_templates",
    "save_model",
]
