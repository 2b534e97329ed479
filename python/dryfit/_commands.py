"""The commands, as functions."""

from __future__ import annotations

import atexit
import json
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, overload

from . import _native, _torch, results
from ._errors import InputError, UsageError
from ._record import Result

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

    from . import _flags

    Model: TypeAlias = str | os.PathLike[str] | torch.nn.Module | torch.export.ExportedProgram

Kind = TypeVar("Kind", bound=Result)

atexit.register(_native.abandon_writes)


def _plain(value: Any) -> Any:
    """A value that JSON has no form for, as one that it has."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return list(value)
    if type(value).__module__ == "torch":
        return str(value).removeprefix("torch.")
    raise TypeError(f"a value of type {type(value).__name__} means nothing here")


def _call(command: str, kind: type[Kind], model: Model, keywords: Mapping[str, Any]) -> Kind:
    flags, folder = dict(keywords), None
    inputs, dynamic_shapes = flags.pop("example_inputs", None), flags.pop("dynamic_shapes", None)
    if not isinstance(model, str | os.PathLike):
        folder = _torch.Folder()
        model = _torch.save(model, inputs, dynamic_shapes, flags, folder.path)
    elif inputs is not None or dynamic_shapes is not None:
        raise UsageError("example_inputs and dynamic_shapes are for a torch.nn.Module", help="use shape= for a file")
    for name, value in flags.items():
        try:
            flags[name] = json.loads(json.dumps(value, default=_plain, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InputError(str(error), f"`{name}`") from None
    return kind._of(_native.call(command, os.fsdecode(model), json.dumps(flags)), folder)


def run(model: Model = "", **flags: Unpack[_flags.RunFlags]) -> results.Report:
    """Does the model fit, how long is a step, and what does it cost?

    `model` is a file, a preset such as "llama-3-8b", a scenario file, a recipe, an `ExportedProgram`, or a
    `torch.nn.Module` with `example_inputs`; `from_` or `from_command` may name it instead. A plan that does not fit is
    a result, not an exception.
    """
    return _call("run", results.Report, model, flags)


def inspect(model: Model, **flags: Unpack[_flags.InspectFlags]) -> results.Inspection:
    """What is in a model: inputs, outputs, parameters and work."""
    return _call("inspect", results.Inspection, model, flags)


def sweep(model: Model = "", **flags: Unpack[_flags.SweepFlags]) -> results.SweepReport:
    """Every combination of some flags' values, as in `vary={"cluster": ["t4", "l4"], "batch": range(1, 9)}`."""
    return _call("sweep", results.SweepReport, model, flags)


def plan(model: Model = "", **flags: Unpack[_flags.PlanFlags]) -> results.SearchReport:
    """The best parallel plans on one `cluster`, or on a list of them. Flags that are given stay fixed."""
    return _call("plan", results.SearchReport, model, flags)


@overload
def serving(
    model: Model = "", *, cheapest: Literal[True], **flags: Unpack[_flags.ServingFlags]
) -> results.ServingPlans: ...
@overload
def serving(
    model: Model = "", *, cheapest: Literal[False] = False, **flags: Unpack[_flags.ServingFlags]
) -> results.ServingReport: ...
def serving(model: Model = "", *, cheapest: bool = False, **flags: Unpack[_flags.ServingFlags]) -> Result:
    """Latency, throughput and cost under a load; with `cheapest`, the cheapest ways to meet the limits."""
    kind = results.ServingPlans if cheapest else results.ServingReport
    return _call("serving", kind, model, {**flags, "cheapest": cheapest})
