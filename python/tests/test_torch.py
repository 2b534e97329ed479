"""Modules go through torch.export. The expected figures are worked by hand."""

import gc
from pathlib import Path
from typing import Any

import pytest

import dryfit

torch = pytest.importorskip("torch")

PARAMETERS = 256 * 1024 + 1024 + 1024 * 10 + 10
FLOPS_PER_SAMPLE = 2 * (256 * 1024 + 1024 * 10)


def network(device: str = "cpu") -> Any:
    with torch.device(device):
        return torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 10))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_module_runs_at_its_examples_size(device: str) -> None:
    report = dryfit.run(network(device), example_inputs=torch.zeros(3, 256), cluster="t4")
    assert (report.parameters, report.matmul_flops) == (PARAMETERS, 3 * FLOPS_PER_SAMPLE)


def test_batch_and_seq_open_their_axes_even_from_one() -> None:
    report = dryfit.run(network("meta"), example_inputs=(torch.zeros(1, 1, 256),), cluster="t4", batch=64, seq=5)
    assert report.matmul_flops == 64 * 5 * FLOPS_PER_SAMPLE


def test_keyword_inputs_training_and_a_torch_type() -> None:
    inputs = {"input": torch.zeros(2, 256)}
    report = dryfit.run(network(), example_inputs=inputs, cluster="l4", train=True, precision=torch.bfloat16)
    # The first layer's input needs no gradient.
    assert report.matmul_flops == 2 * (3 * FLOPS_PER_SAMPLE - 2 * 256 * 1024)
    assert report.scenario["precision"] == "bf16"


def test_weights_stay_with_the_module_and_the_archive_goes_with_the_result() -> None:
    module = network()
    report = dryfit.run(module, example_inputs=torch.zeros(2, 256), cluster="t4")
    archive = Path(report.scenario["model"])
    assert archive.stat().st_size < PARAMETERS
    assert not any(tensor.is_meta for tensor in module.state_dict().values())
    del report
    gc.collect()
    assert not archive.parent.exists()


def test_tied_weights_count_once() -> None:
    module = torch.nn.Sequential(torch.nn.Embedding(100, 32), torch.nn.Linear(32, 100, bias=False))
    module[1].weight = module[0].weight
    assert dryfit.inspect(module, example_inputs=torch.zeros(2, 7, dtype=torch.long)).parameters == 3200


def test_an_exported_program_is_taken_as_it_is() -> None:
    program = torch.export.export(network("meta"), (torch.zeros(4, 256, device="meta"),))
    assert dryfit.inspect(program).matmul_flops == 4 * FLOPS_PER_SAMPLE


def test_what_cannot_be_exported_is_an_input_error() -> None:
    with pytest.raises(dryfit.UsageError, match="example_inputs"):
        dryfit.run(network())
    with pytest.raises(dryfit.InputError, match="torch.export failed") as caught:
        dryfit.run(network(), example_inputs=torch.zeros(2, 255), cluster="t4")
    assert caught.value.__cause__ is not None
