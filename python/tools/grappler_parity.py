"""Hold `--runtime grappler` against TensorFlow's VirtualCluster, and the default runtime's FLOPs against the shapes.

    python python/tools/grappler_parity.py --bin target/release/dryfit [--cache FOLDER] [NAME...]

Needs tensorflow-cpu, except for graphs whose answers are in the cache.
"""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]

CPU: Json = {"type": "CPU", "num_cores": 3, "frequency": 1000, "bandwidth": 700_000}
GPU: Json = {**CPU, "type": "GPU", "num_cores": 1, "bandwidth": 5_000_000, "environment": {"architecture": "7"}}
PREFIX = "/job:localhost/replica:0/task:0/device:"
ONE_DEVICE = {"cpu": {f"{PREFIX}CPU:0": CPU}, "gpu": {f"{PREFIX}GPU:0": GPU}}
SEVERAL_DEVICES = {"mixed": {f"{PREFIX}CPU:0": CPU, f"{PREFIX}GPU:0": GPU, f"{PREFIX}GPU:1": GPU}}
NANOSECONDS = 2.01
# For the step and the peaks; the second applies where Grappler lacks a shape or runs a node twice.
TOLERANCE, LOOSE_TOLERANCE = 0.001, 0.02


def virtual_cluster(devices: Json) -> Any:
    from tensorflow.core.protobuf.device_properties_pb2 import NamedDevice
    from tensorflow.python.grappler.cluster import Cluster

    named = [NamedDevice(name=name, properties=properties) for name, properties in devices.items()]
    return Cluster(devices=named, disable_timeline=False)


def grappler_peak(item: Any, devices: Json, name: str) -> int:
    """Only the refusal of a device that is too small tells the scheduler's peak."""
    import tensorflow as tf

    try:
        virtual_cluster({**devices, name: {**devices[name], "memory_size": 1}}).DeterminePeakMemoryUsage(item)
    except tf.errors.ResourceExhaustedError as error:
        return int(re.findall(r"requires (\d+) bytes", error.message)[0])
    return 0


def ask_grappler(item: Any, devices: Json) -> Json:
    _, _, stats = virtual_cluster(devices).MeasureCosts(item)
    # The two parts of a time come in whole microseconds, which are nanoseconds on devices 1,000 times as slow.
    slow = {
        name: {**device, "frequency": device["frequency"] // 1000, "bandwidth": device["bandwidth"] // 1000}
        for name, device in devices.items()
    }
    parts = {cost.node: cost for cost in virtual_cluster(slow).MeasureCosts(item)[0]}
    runs = [(device.device, run) for device in stats.dev_stats for run in device.node_stats]
    counts = Counter(run.node_name for _, run in runs)
    nodes = {}
    for device, run in runs:
        if run.node_name in parts and run.timeline_label not in ("_Send", "_Recv"):
            cost, outputs = parts[run.node_name], [output.tensor_description for output in run.output]
            nodes[run.node_name] = {
                "op": cost.op.op,
                "device": device,
                "runs": counts[run.node_name],
                "nanoseconds": [run.all_end_rel_nanos, cost.compute_time / 1000, cost.memory_time / 1000],
                "input_shapes": [dims(tensor.shape) for tensor in cost.op.inputs],
                "shapes": [dims(output.shape) for output in outputs],
                "bytes": [output.allocation_description.requested_bytes for output in outputs],
            }
    return {
        "devices": devices,
        "nodes": nodes,
        "step_nanoseconds": max(run.all_start_nanos + run.all_end_rel_nanos for _, run in runs),
        "peaks": {name: grappler_peak(item, devices, name) for name in devices},
    }


def dims(shape: Any) -> list[int] | None:
    return None if shape.unknown_rank else [max(dim.size, -1) for dim in shape.dim]


def product_flops(graph: Any, fetches: list[str]) -> int:
    """From the shapes that TensorFlow gave the graph as it was built."""
    import tensorflow as tf
    from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

    functions = {function.signature.name: function for function in graph.library.function}
    nodes = {node.name: node for node in tf.compat.v1.graph_util.extract_sub_graph(graph, fetches).node}

    def shape(edge: str) -> list[int]:
        name, _, port = edge.partition(":")
        return [dim.size for dim in nodes[name].attr["_output_shapes"].list.shape[int(port or 0)].dim]

    def called(node: Any) -> int:
        shapes = [tf.TensorShape(shape(edge)) for edge in node.input if not edge.startswith("^")]
        body = function_def_to_graph(functions[node.attr["f"].func.name], input_shapes=shapes)
        return product_flops(body.as_graph_def(add_shapes=True), [output.op.name for output in body.outputs])

    return sum(called(node) if node.op.endswith("Call") else node_flops(node, shape) for node in nodes.values())


def node_flops(node: Any, shape: Callable[[str], list[int]]) -> int:
    if "MatMul" in node.op:
        is_swapped = node.attr["transpose_a"].b or node.attr["adj_x"].b
        return 2 * math.prod(shape(node.name)) * shape(node.input[0])[-2 if is_swapped else -1]
    if node.op == "Einsum":
        terms = node.attr["equation"].s.decode().split("->")[0].split(",")
        sizes = (zip(term, shape(edge), strict=True) for term, edge in zip(terms, node.input, strict=False))
        return 2 * math.prod({letter: size for term in sizes for letter, size in term}.values())
    if "Conv2D" in node.op or "Conv2d" in node.op:
        kernel = shape(node.name if node.op.endswith("Filter") else node.input[1])
        result = shape(node.input[2] if "Backprop" in node.op else node.name)
        return 2 * math.prod(result) * math.prod(kernel[: 2 if "Depthwise" in node.op else 3])
    return 0


def record(name: str, folder: Path) -> None:
    """Writes the graph, without its shapes, and Grappler's answers."""
    from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
    from tensorflow.python.grappler.item import Item

    from grappler_graphs import GRAPHS

    built = GRAPHS[name]()
    meta = MetaGraphDef(graph_def=built.graph)
    meta.collection_def["train_op"].node_list.value.extend(built.fetches)
    for node in meta.graph_def.node:
        node.attr.pop("_output_shapes", None)
    item = Item(meta)
    clusters = SEVERAL_DEVICES if any("GPU" in node.device for node in built.graph.node) else ONE_DEVICE
    answers = {cluster: ask_grappler(item, devices) for cluster, devices in clusters.items()}
    shaped = built.twin or built
    flops = built.flops or product_flops(shaped.graph, shaped.fetches)
    (folder / f"{name}.pb").write_bytes(meta.graph_def.SerializeToString())
    (folder / f"{name}.json").write_text(json.dumps({"fetches": built.fetches, "flops": flops, "answers": answers}))


def dryfit(*words: object) -> Any:
    ran = subprocess.run([*map(str, words), "--json"], capture_output=True, text=True, check=False)
    if ran.returncode > 1:
        raise RuntimeError(ran.stderr.strip())
    return json.loads(ran.stdout)


def is_known(shapes: list[list[int] | None]) -> bool:
    return all(shape is not None and -1 not in shape for shape in shapes)


def difference(got: Json | None, want: Json) -> str | None:
    if got is None or got["device"] != want["device"]:
        return f"it does not run on {want['device']}"
    for ours, theirs in (("shape", "shapes"), ("bytes", "bytes")):
        if (found := [output[ours] for output in got["outputs"]]) != want[theirs]:
            return f"{theirs} {found}, not {want[theirs]}"
    times = [round(got[key] * 1e9) for key in ("seconds", "compute_seconds", "memory_seconds")]
    if any(abs(ours - theirs) > NANOSECONDS for ours, theirs in zip(times, want["nanoseconds"], strict=True)):
        return f"{times} ns, not {want['nanoseconds']}"
    return None


def is_lost(got: Json | None, want: Json) -> bool:
    """Whether Grappler counts as 1 a size that dryfit knows to be another."""
    return got is not None and not is_known(want["shapes"]) and [o["bytes"] for o in got["outputs"]] != want["bytes"]


def parity_faults(label: str, report: Json, answer: Json) -> Iterator[str]:
    """A node is held to Grappler's figures if it ran once, and Grappler knew the shapes of its results.

    Where Grappler lost a size, the totals and the nodes that read an unknown shape are shown, but are no faults.
    """
    got, want = {node["name"]: node for node in report["nodes"]}, answer["nodes"]
    held = {name: node for name, node in want.items() if node["runs"] == 1 and is_known(node["shapes"])}
    wrong = {name: found for name, node in held.items() if (found := difference(got.get(name), node))}
    lost = sum(is_lost(got.get(name), node) for name, node in want.items())
    step = report["step_seconds"] * 1e9 / answer["step_nanoseconds"] - 1
    peaks = {device["name"]: device["peak_bytes"] for device in report["devices"]}
    peak = max(((peaks[name] - size) / max(size, 1) for name, size in answer["peaks"].items()), key=abs)
    print(f"{label:34}{len(want):7}{len(held):7}{len(wrong):7}{lost:7}{step:+10.3%}{peak:+10.3%}")
    unexplained = [name for name in wrong if not lost or is_known(want[name]["input_shapes"])]
    for op, name in {want[name]["op"]: name for name in reversed(unexplained)}.items():
        yield f"{name} ({op} of {want[name]['input_shapes']}): {wrong[name]}"
    tolerance = TOLERANCE if len(held) == len(want) else LOOSE_TOLERANCE
    if abs(step) > tolerance and not lost:
        yield "the step differs"
    if abs(peak) > tolerance and not lost and all(node["runs"] == 1 for node in want.values()):
        yield "a peak differs"


def faults(binary: str, name: str, folder: Path) -> Iterator[str]:
    case = json.loads((folder / f"{name}.json").read_text())
    run = [binary, "run", folder / f"{name}.pb", *(f"--fetch={fetch}" for fetch in case["fetches"])]
    cluster = folder / "cluster.json"
    for kind, answer in case["answers"].items():
        devices = [{"name": device, "tensorflow": properties} for device, properties in answer["devices"].items()]
        cluster.write_text(json.dumps({"device": devices}))
        report = dryfit(*run, "--cluster", cluster, "--runtime", "grappler", "--nodes")
        yield from parity_faults(f"{name} on {kind}", report, answer)
    report = dryfit(*run, "--cluster", cluster)
    yield from (guess["message"] for guess in report["guesses"] if re.search("unknown op|worked out", guess["message"]))
    if report["matmul_flops"] != case["flops"]:
        yield f"the default runtime counts {report['matmul_flops']} FLOP, not {case['flops']}"


def check(binary: str, name: str, folder: Path) -> bool:
    if not (folder / f"{name}.json").exists():
        record(name, folder)
    try:
        found = list(dict.fromkeys(faults(binary, name, folder)))
    except RuntimeError as refusal:
        found = [f"{name} is refused: {refusal}"]
    print("".join(f"    {fault}\n" for fault in found), end="", flush=True)
    return not found


def every_name() -> list[str]:
    from grappler_graphs import GRAPHS

    return list(GRAPHS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", required=True)
    parser.add_argument("--cache", type=Path, help="keeps the graphs and Grappler's answers between runs")
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    names = args.names or every_name()
    print(f"{'':34}{'nodes':>7}{'held':>7}{'differ':>7}{'lost':>7}{'step':>10}{'peak':>10}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.cache or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        passed = [check(args.bin, name, folder) for name in names]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
