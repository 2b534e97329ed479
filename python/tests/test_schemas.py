"""A validator accepts what dryfit writes and reads, and refuses what it refuses."""

import json
from typing import Any

import jsonschema
import pytest

import dryfit
from conftest import FIXTURES, LOAD, PARALLEL, SEARCH, command


def is_valid(name: str, document: Any) -> bool:
    schema = json.loads(command("schema", name).stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    return bool(jsonschema.Draft202012Validator(schema).is_valid(document))


def test_results_follow_their_schemas() -> None:
    rejected = dryfit.run(FIXTURES / "resnet50.onnx", cluster="t4", capacity="500MiB", batch=8, nodes=True).to_dict()
    assert is_valid("report", rejected) and is_valid("report", dryfit.run("llama-3-8b", **PARALLEL).to_dict())
    assert not is_valid("report", rejected | {"step_seconds": None})
    assert is_valid("inspect", dryfit.inspect(FIXTURES / "mlp.pb", tensors=True).to_dict())
    assert is_valid("sweep", dryfit.sweep(FIXTURES / "mlp.pb", cluster="t4", vary={"pp": [1, 2]}).to_dict())
    assert is_valid("plan", dryfit.plan("llama-3-8b", cluster="4xh100-sxm", **SEARCH).to_dict())
    plans = dryfit.serving("llama-3-8b", cheapest=True, cluster="l4", **LOAD)
    assert is_valid("serving-plans", plans.to_dict()) and is_valid("serving", plans.plans[0].report.to_dict())


@pytest.mark.parametrize(
    ("name", "document", "valid"),
    [
        ("cluster", {"device": [{"base": "t4", "memory": "8 GiB", "peak": {"fp16": "60 TFLOP/s"}}]}, True),
        ("cluster", {"device": [{"base": "t4", "memroy": "8 GiB"}]}, False),
        ("scenario", {"model": "m.onnx", "train": True, "global_batch": 8, "dim": {"n": 2}, "recompute": "full"}, True),
        ("scenario", {"model": "m.onnx", "recompute": "most"}, False),
        ("scenario", {"model": "m.onnx", "bacth": 8}, False),
        ("scenario", {"model": "m.onnx", "check": {"max_step": "5ms", "tolerance": "2%"}}, True),
        ("scenario", {"model": "m.onnx", "check": {"max_stop": "5ms"}}, False),
        ("scenario", {"batch": 8}, False),
    ],
)
def test_input_files(name: str, document: Any, valid: bool) -> None:
    assert is_valid(name, document) == valid
