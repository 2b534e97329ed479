"""The functions give what the commands give."""

import gc
import multiprocessing
import os
import pickle
import runpy
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import pandas
import pytest

import dryfit
from conftest import FIXTURES, LOAD, ROOT, SEARCH, command, command_json

RESNET = FIXTURES / "resnet50.onnx"


def test_a_run_is_the_commands_json_and_text() -> None:
    report = dryfit.run(RESNET, cluster="l4", batch=8, precision="fp16", channels_last=True, in_place=False, seq=None)
    args = ("run", RESNET, "--cluster=l4", "--batch=8", "--precision=fp16", "--channels-last", "--in-place=false")
    assert report.to_dict() == command_json(*args)
    assert f"{report}\n" == command(*args).stdout
    assert isinstance(report.devices[0].memory, dryfit.results.MemorySplit)
    assert report.devices[0].memory.weights_bytes == report.to_dict()["devices"][0]["memory"]["weights_bytes"]
    assert report.raise_for_verdict() is report


def test_a_sweep_varies_lists_and_ranges() -> None:
    swept = dryfit.sweep(RESNET, vary={"cluster": ["t4", "l4"], "batch": range(1, 3)})
    assert swept.to_dict() == command_json("sweep", RESNET, "--vary=cluster=t4,l4", "--vary=batch=1,2")
    table = pandas.DataFrame(swept.to_records())
    assert list(table["scenario.batch"]) == [1, 2, 1, 2]
    assert list(table["step_seconds"]) == [result.report and result.report.step_seconds for result in swept.results]
    with pytest.raises(dryfit.UsageError, match="vary"):
        dryfit.sweep(RESNET)


def test_a_plans_arguments_give_its_report_and_interrupts_stay_pythons() -> None:
    found = dryfit.plan("llama-3-8b", cluster="4xh100-sxm", top=2, **SEARCH)
    assert [row["step_seconds"] for row in found.to_records()] == [plan.report.step_seconds for plan in found.plans]
    assert found.plans[0].report.step_seconds == command_json("run", *found.plans[0].args)["step_seconds"]
    # The command's own handler would end the process at the second.
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_serving_gives_a_report_or_plans() -> None:
    plans = dryfit.serving("llama-3-8b", cheapest=True, cluster=["l4", "l40s"], **LOAD).plans
    assert plans[0].report.to_dict() == command_json("serving", *plans[0].args)
    missed = dryfit.serving("llama-3-8b", cluster="l4", per_token_limit="1ms", **LOAD)
    assert missed.per_token and missed.per_token.p90_seconds > 1e-3
    with pytest.raises(dryfit.VerdictError, match="Misses the limits"):
        missed.raise_for_verdict()


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_an_interrupt_raises_and_ends_the_work() -> None:
    threads = set(os.listdir("/proc/self/task"))
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        dryfit.sweep(FIXTURES / "resnet50.pb", cluster="t4", vary={"price": range(1, 20_000)})
    # The whole sweep takes minutes.
    deadline = time.monotonic() + 30
    while set(os.listdir("/proc/self/task")) - threads:
        assert time.monotonic() < deadline, "the work goes on"
        time.sleep(0.05)


def test_lists_and_dicts_repeat_a_flag() -> None:
    name = dryfit.inspect(RESNET).inputs[0].name
    assert dryfit.inspect(RESNET, shape={name: (5, 3, 224, 224)}).outputs[0].shape == [5, 1000]
    report = dryfit.run(FIXTURES / "diamond.pbtxt", cluster="t4", fetch=["left", "right"], nodes=True)
    assert {node.name for node in report.nodes or []} == {"x", "w", "left", "right"}


def test_a_plan_that_does_not_fit_is_a_result_until_asked() -> None:
    report = dryfit.run("llama-3-8b", cluster="t4", output=2)
    assert not report.fits and report.step_seconds > 0
    with pytest.raises(dryfit.VerdictError, match="Does not fit") as caught:
        report.raise_for_verdict()
    assert caught.value.result is report
    with pytest.raises(dryfit.VerdictError):
        pickle.loads(pickle.dumps(report)).raise_for_verdict()


def test_a_part_of_a_result_has_no_verdict_of_its_own() -> None:
    part = dryfit.sweep(FIXTURES / "mlp.pb", vary={"cluster": ["t4"]}).raise_for_verdict().results[0].report
    assert part and part.fits
    with pytest.raises(dryfit.Error, match="read `fits`"):
        part.raise_for_verdict()


@pytest.mark.parametrize(
    ("flags", "kind", "naming"),
    [
        ({"cluster": "h100-smx"}, dryfit.InputError, "h100-sxm"),
        ({"clutser": "t4"}, dryfit.UsageError, "did you mean `cluster`"),
        ({"json": True}, dryfit.UsageError, "json"),
        ({"batch": [1, 2]}, dryfit.InputError, "one value"),
        ({"batch": -1}, dryfit.InputError, "--batch"),
        ({"batch": float("nan")}, dryfit.InputError, "batch"),
        ({"batch": object()}, dryfit.InputError, "object"),
        ({"train": "no"}, dryfit.InputError, "True or False"),
        ({"example_inputs": 1}, dryfit.UsageError, "Module"),
        ({"html": ROOT / "missing" / "page.html"}, dryfit.InputError, "cannot write"),
    ],
)
def test_bad_input_raises(flags: dict[str, Any], kind: type[dryfit.InputError], naming: str) -> None:
    with pytest.raises(kind, match=naming) as caught:
        dryfit.run(RESNET, **flags)
    assert pickle.loads(pickle.dumps(caught.value)).cause == caught.value.cause


def test_a_model_is_never_read_as_a_flag() -> None:
    with pytest.raises(dryfit.InputError, match="--help"):
        dryfit.run("--help", cluster="t4")


def test_warnings_are_pythons() -> None:
    with pytest.warns(UserWarning) as caught:
        report = dryfit.run("llama-3-8b", cluster="h100-sxm", prompt=9000, output=2)
    assert [str(warning.message) for warning in caught] == report.warnings
    assert caught[0].filename == __file__


def test_records_make_data_frames() -> None:
    report = dryfit.run(RESNET, cluster="t4", batch=4, nodes=True)
    [row] = report.to_records()
    assert (row["scenario.batch"], row["devices.0.peak_bytes"]) == (4, report.devices[0].peak_bytes)
    assert pandas.DataFrame(report.to_records("nodes"))["seconds"].sum() == pytest.approx(report.time.compute_seconds)
    with pytest.raises(KeyError, match="ops"):
        report.to_records("opps")


def test_a_result_is_read_only_and_names_its_attributes() -> None:
    report = dryfit.run(RESNET, cluster="t4")
    assert "step_seconds" in dir(report) and not hasattr(report, "step_second")
    with pytest.raises(AttributeError):
        report.fits = False


def test_the_page_is_the_one_that_the_flag_writes(tmp_path: Path) -> None:
    report = dryfit.run(RESNET, cluster="t4", html=tmp_path / "page.html")
    assert report.to_html() == (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_results_come_back_from_forked_workers() -> None:
    own = dryfit.run("llama-3-8b", cluster="t4", output=2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        theirs = pool.apply_async(dryfit.run, ["llama-3-8b"], {"cluster": "t4", "output": 2}).get(120)
    assert theirs == own and str(theirs) == str(own)
    assert theirs._repr_html_().startswith("<pre>")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a named pipe")
def test_the_gil_is_released(tmp_path: Path) -> None:
    # The run can only end once another Python thread has written the model to the pipe that it waits on.
    pipe = tmp_path / "model.pbtxt"
    subprocess.run(["mkfifo", pipe], check=True)
    threading.Timer(0.2, pipe.write_bytes, [(FIXTURES / "diamond.pbtxt").read_bytes()]).start()
    assert dryfit.run(pipe, cluster="t4").fits


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_dropped_results_free_their_memory() -> None:
    def resident_pages_after(runs: int) -> int:
        for _ in range(runs):
            dryfit.run(FIXTURES / "resnet50.pb", cluster="t4")
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1])

    # Each run holds over 1 MiB, so a leak would be over 10,000 pages.
    settled = resident_pages_after(20)
    assert resident_pages_after(40) - settled < 5000


def test_the_command_keeps_its_exit_codes() -> None:
    codes = [command("run", RESNET, "--cluster=t4", flag).returncode for flag in ("--batch=1", "--capacity=1MB", "-x")]
    assert codes == [0, 1, 2]
    assert command("--version").stdout.split() == ["dryfit", dryfit.__version__]


def test_torch_is_not_imported() -> None:
    subprocess.run([sys.executable, "-c", "import dryfit, sys; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize(("writer", "file"), [("results", "results.py"), ("flags", "_flags.pyi")])
def test_the_types_are_current(writer: str, file: str) -> None:
    wanted = runpy.run_path(str(ROOT / "python/tools/write_types.py"))[writer]()
    assert (ROOT / "python/dryfit" / file).read_text("utf-8") == wanted, "run python python/tools/write_types.py"
