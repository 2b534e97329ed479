"""What the ONNX checks share: running dryfit, and comparing its tensors with real ones."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

Json = dict[str, Any]


def inspect(binary: Path, model: Path, shapes: Mapping[str, Sequence[int]]) -> Json:
    """The report of `dryfit inspect --tensors` at these input shapes, or else its message under `error`."""
    sizes = [f"--shape={name}={'x'.join(map(str, shape))}" for name, shape in shapes.items() if len(shape) > 0]
    command = [str(binary), "inspect", str(model), "--tensors", "--json", *sizes]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    if result.returncode not in (0, 2):
        raise ChildProcessError(f"{model} ends dryfit with status {result.returncode}: {result.stderr}")
    return json.loads(result.stdout) if result.returncode == 0 else {"error": result.stderr.strip()}


def type_name(numpy_name: str) -> str:
    """dryfit's name for a NumPy or ml_dtypes type."""
    if numpy_name == "object" or numpy_name.startswith(("str", "bytes")):
        return "string"
    return numpy_name.split("_")[0].replace("bfloat", "bf").replace("float", "fp")


def agrees(tensor: Json, real: Any) -> bool:
    """Whether a reported tensor has the type of a real array, and its shape or a bound that is marked as one."""
    shape = list(real.shape)
    is_bound = len(tensor["shape"]) == len(shape) and all(a >= b for a, b in zip(tensor["shape"], shape, strict=True))
    fits: bool = is_bound if tensor["dynamic"] else tensor["shape"] == shape
    return fits and tensor["dtype"] == type_name(real.dtype.name)


def forget_shapes(graph: onnx.GraphProto) -> None:
    """Removes every declared shape but those of the inputs."""
    del graph.value_info[:]
    for output in graph.output:
        output.ClearField("type")
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        forget_shapes(attribute.g)


def faults(binary: Path, model: onnx.ModelProto, feeds: Mapping[str, Any], path: Path) -> tuple[list[str], Json]:
    """Where dryfit, without the declared shapes, differs from a run in onnxruntime on any tensor; and its report."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    forget_shapes(bare.graph)
    onnx.save(bare, path)
    report = inspect(binary, path, {name: array.shape for name, array in feeds.items()})
    if "error" in report:
        return [report["error"]], report

    returned = {output.name for output in bare.graph.output}
    produced = (name for node in bare.graph.node for name in node.output if name and name not in returned)
    bare.graph.output.extend(onnx.ValueInfoProto(name=name) for name in produced)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(bare.SerializeToString(), options)
    found = [f"{guess['subject']}: {guess['message']}" for guess in report["guesses"] if is_opaque(guess)]
    for output, real in zip(session.get_outputs(), session.run(None, dict(feeds)), strict=True):
        tensor = report["tensors"].get(output.name)
        if hasattr(real, "shape") and not (tensor and agrees(tensor, real)):
            found.append(f"{output.name} is {real.dtype} {list(real.shape)}, not {tensor}")
    return found, report


def is_opaque(guess: Json) -> bool:
    return "priced by bytes alone" in guess["message"]
