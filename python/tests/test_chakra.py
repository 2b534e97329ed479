"""MLCommons' decoder reads the Chakra traces, and they can be played to the end across ranks."""

import collections
import json
from pathlib import Path
from typing import Any

import pytest
from chakra.schema.protobuf import et_def_pb2 as schema
from chakra.src.third_party.utils.protolib import decodeMessage

import dryfit
from conftest import CPU_AND_GPU, FIXTURES, PARALLEL

DUAL = {"schedule": "dualpipe"}


def read(path: Path) -> list[Any]:
    nodes = []
    with path.open("rb") as file:
        assert decodeMessage(file, metadata := schema.GlobalMetadata()) and metadata.version == "1.0.0"
        while decodeMessage(file, node := schema.Node()):
            nodes.append(node)
        assert not file.read()
    return nodes


def attributes(node: Any) -> dict[str, Any]:
    return {attribute.name: getattr(attribute, attribute.WhichOneof("value")) for attribute in node.attr}


def meeting(node: Any, rank: int, groups: dict[str, list[int]]) -> tuple[Any, list[int]]:
    """What a node must agree on with its peers, and the ranks that must all have reached it."""
    values = attributes(node)
    if node.type == schema.COMM_COLL_NODE:
        return (values["pg_name"], values["comm_type"], values["comm_size"]), groups[values["pg_name"]]
    ends = [values["comm_src"], values["comm_dst"]]
    assert rank == ends[node.type == schema.COMM_RECV_NODE]
    return (*ends, values["comm_tag"], values["comm_size"]), ends


@pytest.mark.parametrize(
    ("model", "flags", "ranks"),
    [
        ("llama-3-8b", {**PARALLEL, "zero": 1, "virtual_stages": 2}, 8),
        ("llama-3-8b", {"train": True, "cluster": "4xh100-sxm", "seq": 512, "zero": 3, "cp": 2}, 4),
        ("llama-3-8b", {"train": True, "cluster": "8xh100-sxm", "seq": 512, "zero": 3, "shard_group": 4}, 8),
        ("gpt2", {"train": True, "cluster": "4xh100-sxm", "seq": 64, "pp": 4, "global_batch": 8, **DUAL}, 4),
        ("mixtral-8x7b", {"cluster": "4xh100-sxm", "tp": 2, "ep": 2, "pp": 2, "prompt": 64, "output": 2}, 4),
        (FIXTURES / "two_devices.pb", {"cluster": CPU_AND_GPU}, 2),
    ],
)
def test_every_rank_meets_its_peers(tmp_path: Path, model: str | Path, flags: dict[str, Any], ranks: int) -> None:
    dryfit.run(model, chakra=tmp_path / "run", **flags)
    assert len(list(tmp_path.glob("run.*.et"))) == ranks
    groups = json.loads((tmp_path / "run.groups.json").read_text())
    traces = [read(tmp_path / f"run.{rank}.et") for rank in range(ranks)]
    for nodes in traces:
        seen: set[int] = set()
        for node in nodes:
            assert node.id not in seen and seen.issuperset(node.data_deps) and attributes(node)["is_cpu_op"] is False
            seen.add(node.id)

    # Each rank goes through its nodes in order. A send is posted; a receive or a collective waits for the others.
    queues = [collections.deque(node for node in nodes if node.type != schema.COMP_NODE) for nodes in traces]
    assert all(queues)
    posted = collections.Counter[Any]()
    while any(queues):
        before = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            if not queue:
                continue
            key, members = meeting(queue[0], rank, groups)
            if queue[0].type == schema.COMM_COLL_NODE:
                assert rank in members
                if all(queues[other] and meeting(queues[other][0], other, groups)[0] == key for other in members):
                    for other in members:
                        queues[other].popleft()
            elif queue[0].type == schema.COMM_SEND_NODE or posted[key]:
                posted[key] += 1 if queue.popleft().type == schema.COMM_SEND_NODE else -1
        assert sum(map(len, queues)) < before, "deadlock"
    assert not any(posted.values())


def test_lengths_add_up_and_sizes_are_each_ranks_input(tmp_path: Path) -> None:
    report = dryfit.run(FIXTURES / "resnet50.onnx", cluster="t4", chakra=tmp_path / "one")
    micros = sum(node.duration_micros for node in read(tmp_path / "one.0.et"))
    assert micros == pytest.approx(report.time.compute_seconds * 1e6, abs=1)

    flags: dict[str, Any] = {"train": True, "cluster": "4xt4", "zero": 1, "precision": "fp32", "runtime": "megatron"}
    report = dryfit.run(FIXTURES / "resnet50.onnx", chakra=tmp_path / "four", **flags)
    sizes = collections.Counter[int]()
    for values in (attributes(node) for node in read(tmp_path / "four.3.et") if node.type == schema.COMM_COLL_NODE):
        sizes[values["comm_type"]] += values["comm_size"]
    whole = 4 * report.parameters
    assert sizes == pytest.approx({schema.REDUCE_SCATTER: whole, schema.ALL_GATHER: whole / 4}, rel=1e-3)
