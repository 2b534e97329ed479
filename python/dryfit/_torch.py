"""Hands a PyTorch module over as a `.pt2` archive. torch is never imported unless the caller already has."""

from __future__ import annotations

import re
import shutil
import sys
import tempfile
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._errors import InputError, UsageError

# Smaller tensors may hold sizes, which the importer reads.
_MOST_SAVED_ELEMENTS = 1024


class Folder:
    """A temporary folder that lasts as long as this object, since a result's `args` name the archive in it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="dryfit-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def save(model: Any, inputs: Any, dynamic_shapes: Any, flags: Mapping[str, Any], folder: Path) -> Path:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        cause = f"a model cannot be of type {type(model).__name__}"
        raise UsageError(cause, help="pass a path, a preset's name, a torch.nn.Module or an ExportedProgram")
    is_module = isinstance(model, torch.nn.Module)
    if is_module and inputs is None:
        raise UsageError("a module needs example_inputs", help="pass a tensor, a tuple of arguments, or a dict of them")
    if not is_module and (inputs is not None or dynamic_shapes is not None):
        raise UsageError("an ExportedProgram already has its inputs", help="drop example_inputs and dynamic_shapes")
    name = type(model).__name__
    path = folder / (re.sub(r"\W", "_", name) + ".pt2")
    try:
        program = _export(torch, model, inputs, dynamic_shapes, _open_axes(flags)) if is_module else model
        with warnings.catch_warnings():
            # It warns of weights that have no data, which is as intended.
            warnings.simplefilter("ignore")
            torch.export.save(program, path)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        advice = "the module must pass torch.export.export with these inputs; PyTorch's own error is above"
        raise InputError(f"torch.export failed: {cause}", name, advice) from error
    return path


def _open_axes(flags: Mapping[str, Any]) -> list[int]:
    """The axes whose size the call sets."""
    vary = flags.get("vary") or ()
    varied = [entry.partition("=")[0] for entry in ([vary] if isinstance(vary, str) else vary)]
    return [axis for axis, flag in enumerate(("batch", "seq")) if flags.get(flag) is not None or flag in varied]


def _export(torch: Any, module: Any, inputs: Any, dynamic_shapes: Any, open_axes: list[int]) -> Any:
    tree = torch.utils._pytree
    if isinstance(inputs, Mapping):
        example: Any = ((), dict(inputs))
    else:
        example = (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})
    if any(parameter.is_meta for parameter in module.parameters()):
        example = tree.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), example)

    tensors = [leaf for leaf in tree.tree_leaves(example) if isinstance(leaf, torch.Tensor) and leaf.dim()]
    if dynamic_shapes is None and open_axes and tensors:
        first, dynamic_shapes = tensors[0].shape, torch.export.ShapesCollection()

        def opened(tensor: Any) -> Any:
            # An input shares an axis with the first one where their sizes agree.
            axes = [
                axis
                for axis in open_axes
                if axis < tensor.dim() and tensor.shape[axis : axis + 1] == first[axis : axis + 1]
            ]
            # torch.export takes a size of 1 to be fixed.
            tensor = tensor.repeat([2 if axis in axes and size == 1 else 1 for axis, size in enumerate(tensor.shape)])
            dynamic_shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
            return tensor

        example = tree.tree_map_only(torch.Tensor, opened, example)

    program = torch.export.export(module, *example, dynamic_shapes=dynamic_shapes)
    # Only shapes matter, so no weight is copied to the disk. This dictionary is the program's own.
    program.example_inputs = None
    for name, tensor in list(program.state_dict.items()):
        if isinstance(tensor, torch.nn.Parameter):
            program.state_dict[name] = torch.nn.Parameter(tensor.to("meta"), tensor.requires_grad)
        elif tensor.numel() > _MOST_SAVED_ELEMENTS:
            program.state_dict[name] = tensor.to("meta")
    return program
