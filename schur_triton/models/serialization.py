"""A model and its configuration as one safetensors file."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from schur_kernels import Backend
from schur_triton.io import tensor_file
from schur_triton.models.config import ModelConfig
from schur_triton.models.schur_net import SchurNet
from schur_triton.templates.template import Template

FORMAT_VERSION = 3
METADATA_KEY = "schur_triton"


def save_model(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a model atomically. The file does not depend on the device or the eigenvectors.

    Args:
        model: A `SchurNet`, or a wrapper of one such as `torch.compile` or
            `DistributedDataParallel`.
        path: The file to write, in an existing directory.

    Raises:
        TypeError: If `model` does not contain exactly one `SchurNet`.
        OSError: If the file cannot be written. An existing file is then unchanged.
    """
    # torch.compile and DistributedDataParallel wrap a model, and add to its weights' names.
    nets = [module for module in model.modules() if isinstance(module, SchurNet)]
    if len(nets) != 1:
        raise TypeError(f"model must be or wrap one SchurNet, but it holds {len(nets)}")
    model = nets[0]
    config = vars(model.config) | {"templates": list(map(_encode_template, model.config.templates))}
    header = {"format_version": FORMAT_VERSION, "config": config}
    tensors = {name.replace("_orig_mod.", ""): t for name, t in model.state_dict().items()}
    tensor_file.write_tensor_file(Path(path), METADATA_KEY, tensors, header)


def load_model(path: str | os.PathLike[str], backend: Backend = "auto") -> SchurNet:
    """Loads a model that `save_model` wrote.

    Args:
        path: The model file.
        backend: "auto", "triton" or "torch".

    Returns:
        The model on the CPU, in evaluation mode and in its saved dtype.

    Raises:
        OSError: If the file cannot be read.
        ValueError: If the file is corrupt, is not a model file, or has a newer format.
    """
    try:
        header = tensor_file.read_header(path, METADATA_KEY)
        if header["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format {header['format_version']}, but this release reads up to "
                f"{FORMAT_VERSION}; upgrade schur-triton"
            )
        tensors, header = tensor_file.read_tensor_file(path, METADATA_KEY)
    except (tensor_file.CorruptFileError, KeyError) as error:
        raise ValueError(f"{path} is not a valid schur-triton model file: {error}") from error
    templates = [_decode_template(**fields) for fields in header["config"]["templates"]]
    model = SchurNet(ModelConfig(**header["config"] | {"templates": templates}), backend)
    model.to(tensors["output.weight"].dtype).load_state_dict(tensors)
    return model.eval()


def _encode_template(template: Template) -> dict[str, Any]:
    shape = {"num_vertices": template.num_vertices, "edges": template.edges}
    return shape | template.get_constraint_arguments()


def _decode_template(num_vertices: int, edges: list[list[int]], **constraints: Any) -> Template:
    return Template.from_edges(edges).where(**constraints)
