"""Ops for subgraph GNNs on plain tensors, with a Triton backend and a torch backend."""

from schur_kernels.backend import BACKENDS, Backend, resolve_backend
from schur_kernels.buckets import Buckets
from schur_kernels.indexing.overlap import Domains, overlap_map
from schur_kernels.indexing.patterns import linmap_names, transfer_names
from schur_kernels.indexing.row_map import RowMap
from schur_kernels.indexing.transfer_plan import TransferPlan
from schur_kernels.maps import Factors, InstanceMaps
from schur_kernels.ops.gather import gather, readout
from schur_kernels.ops.linmaps import linmaps
from schur_kernels.ops.schur import schur
from schur_kernels.ops.stage import Gathered, Rows, stage
from schur_kernels.ops.transfer import transfer
from schur_kernels.ops.weight_group import group_weights
from schur_kernels.spectra import Spectra, Spectrum

__all__ = [
    "BACKENDS",
    "Backend",
    "Buckets",
    "Domains",
    "Factors",
    "Gathered",
    "InstanceMaps",
    "RowMap",
    "Rows",
    "Spectra",
    "Spectrum",
    "TransferPlan",
    "gather",
    "group_weights",
    "linmap_names",
    "linmaps",
    "overlap_map",
    "readout",
    "resolve_backend",
    "schur",
    "stage",
    "transfer",
    "transfer_names",
]
