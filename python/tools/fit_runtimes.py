"""Refits the built-in runtime profiles to published runs, and prints the error of each source.

FOLDER holds the tables that docs/accuracy.md credits (llm_inference.csv and so on) and their configs/. For each fit,
at most half of each source's rows become a RUNS.csv for `dryfit calibrate`; the others are held out. The constants that
moved are written into datasets/runtimes/. Flagged rows, and those of devices that the catalogue lacks, are left out.

    python python/tools/fit_runtimes.py target/release/dryfit FOLDER [FIT...] [--score] [--rows]

To add a source, write a reader that yields its `Run`s, and name it in `FITS`.
"""

import argparse
import csv
import json
import re
import statistics
import subprocess
import tempfile
import tomllib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROFILES = Path(__file__).resolve().parents[2] / "datasets/runtimes"
# So that a large source does not outvote a small one.
MOST_FITTED_PER_SOURCE = 60


@dataclass
class Run:
    id: str
    source: str
    runtime: str
    model: Path
    flags: dict[str, str]
    """A switch has the value "true"; an empty value is left out."""
    times: dict[str, str]
    """By the name of the column in RUNS.csv."""
    is_fitted: bool = False


@dataclass(frozen=True)
class Fit:
    runtime: str
    readers: tuple[Callable[[Path], Iterator[Run]], ...]
    keys: str
        """Those that may move. `spread` is written only if it is among them."""
    until: str = ""
    """The month of the table that they are written to, where the runs are of older software."""


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return [row for row in csv.DictReader(file) if not row["flag"]]


def generation_flags(row: dict[str, str]) -> dict[str, str]:
    """Integer types in the tables are weight-only."""
    is_compute = row["precision"] in ("fp16", "bf16", "fp8")
    return {
        "cluster": f"{row['gpus']}x{row['device']}",
        "tp": row["tp"],
        "precision": row["precision"] if is_compute else "fp16",
        "weight-precision": "" if is_compute else row["precision"],
        "kv-precision": row["kv_precision"],
        "prompt": str(max(1, int(row["prompt_len"]))),
        "output": row["output_len"],
    }


def inference_runs(folder: Path) -> Iterator[Run]:
    runtimes = {"gpt-fast": "compiled", "llama.cpp": "llama-cpp"}
    for row in read_rows(folder / "llm_inference.csv"):
        if seconds := row["total_seconds"] or row["first_token_seconds"]:
            source = row["source"] + (" prompts" if row["first_token_seconds"] else "")
            runtime, model = runtimes.get(row["engine"], row["engine"]), folder / "configs" / row["model"]
            flags = generation_flags(row) | {"batch": row["batch"]}
            yield Run(row["id"], source, runtime, model, flags, {"step_seconds": seconds})


def serving_runs(folder: Path) -> Iterator[Run]:
    for row in read_rows(folder / "llm_serving.csv"):
        model = folder / "configs" / row["model"]
        source = row["source"] + (" experts" if "num_experts_per_tok" in model.read_text() else "")
        flags = generation_flags(row) | {"ep": row["ep"], "concurrency": row["concurrency"]}
        times = {column: row[column] for column in ("first_token_seconds", "per_token_seconds")}
        yield Run(row["id"], source, row["engine"], model, flags, times)


DEPLOYMENT_FLAGS = {"speculate": "speculative_tokens", "accepted": "tokens_per_step"} | {
    column.replace("_", "-"): column
    for column in """tp attention_dp ep prefill_replicas prefill_tp prefill_attention_dp prefill_ep kv_precision
    step_tokens step_sequences memory_fraction length_spread concurrency""".split()
}


def deployment_runs(folder: Path) -> Iterator[Run]:
    """The closed loops; the other loads are left out of every fit."""
    for row in read_rows(folder / "deployments.csv"):
        if row["concurrency"]:
            in_config = row["precision"] == "int4" or row["model"].startswith("gpt-oss")
            flags = {flag: row[column] for flag, column in DEPLOYMENT_FLAGS.items()} | {
                "cluster": f"{row['gpus']}x{row['device']}",
                "precision": "" if in_config else row["precision"],
                "prompt": row["prompt_len"],
                "output": row["output_len"],
            }
            times = {column: row[column] for column in ("first_token_seconds", "per_token_seconds")}
            yield Run(row["id"], row["group"], row["engine"], folder / "configs" / row["model"], flags, times)


TRAINING_FLAGS = {"seq": "seq_len", "batch": "micro_batch", "per-node": "gpus_per_node"} | {
    column.replace("_", "-"): column
    for column in "global_batch tp pp cp virtual_stages zero recompute attention precision sequence_parallel".split()
}


def training_runs(folder: Path) -> Iterator[Run]:
    runtimes = {
        "composer-fsdp": "eager",
        "megatron-lm": "megatron",
        "megatron-deepspeed": "deepspeed",
        "nanotron": "nanotron",
    }
    for row in read_rows(folder / "llm_training.csv"):
        if runtime := runtimes.get(row["framework"]):
            flags = {flag: row[column] for flag, column in TRAINING_FLAGS.items()}
            network = row["inter_node_gbit_per_gpu"] and f"{row['inter_node_gbit_per_gpu']}Gbit/s"
            flags |= {"train": "true", "cluster": f"{row['gpus']}x{row['device']}", "network": network}
            model = folder / "configs" / row["model"]
            yield Run(row["id"], row["source"], runtime, model, flags, {"step_seconds": row["step_seconds"]})


RECENT_FLAGS = {"gradient-precision": "grad_precision", "lora": "lora_rank"} | {
    column.replace("_", "-"): column for column in "ep shard_group schedule optimizer master_weights".split()
}
MODULES = {"core_attn": "attention", "mla_up_proj": "projection", "ffn": "mlp", "mlp": "mlp", "moe": "experts"}
MODULES |= {"moe_act": "activation", "swiglu": "activation", "norm": "norm", "layernorm": "norm", "op": "ops"}


def recent_training_runs(folder: Path) -> Iterator[Run]:
    runtimes = {"nemo": "megatron-core"}
    for row in (row for table in ("finetuning", "pretraining") for row in read_rows(folder / f"{table}.csv")):
        if not row["step_seconds"] or "DeepSpeed" in row["stack"]:
            continue
        flags = {flag: row[column] for flag, column in (TRAINING_FLAGS | RECENT_FLAGS).items()}
        modules = [MODULES[word] for word in row["recompute_detail"].split() if word in MODULES]
        flags |= {
            "train": "true",
            "cluster": f"{row['gpus']}x{row['device']}",
            "network": row["inter_node_gbit_per_gpu"] and f"{row['inter_node_gbit_per_gpu']}Gbit/s",
            "recompute": ",".join(modules) if row["recompute"] == "selective" and modules else row["recompute"],
            "loss": row["loss"].replace("_", "-"),
            "fused-kernels": {"true": "yes", "false": "no"}.get(row["fused_kernels"], ""),
            "offload": ",".join(row["offload"].split()),
            "overlap": ",".join(row["overlap"].replace("_in_backward", "").split()),
            "lora-targets": ",".join(row["lora_targets"].replace("+", "").split()),
            "weight-precision": row["lora_rank"] and row["weight_precision"],
            "routing": row["routing"] if row["routing"] in ("even", "learned") else "",
        }
        runtime, model = runtimes.get(row["framework"], row["framework"]), folder / "configs" / row["model"]
        yield Run(row["id"], row["source"], runtime, model, flags, {"step_seconds": row["step_seconds"]})


TRAINING = "product_speed memory_speed collective_speed spread"
KERNELS = "product_speed decode_product_speed decode_attention_speed memory_speed kernel_overhead"
ENGINE = f"{KERNELS} collective_speed direct_reduce_time schedule_time sequence_time spread"
HOST_TIMES = "launch_time schedule_time sequence_time admit_time draft_time handover_time"
FITS = {
    "vllm-2025": Fit("vllm", (inference_runs, serving_runs), f"{ENGINE} expert_speed launch_time admit_time", "2026-01"),
    "tensorrt-llm-2025": Fit(
        "tensorrt-llm", (inference_runs, serving_runs), f"{ENGINE} expert_speed launch_time admit_time", "2025-12"
    ),
    "sglang-2025": Fit("sglang", (serving_runs,), ENGINE, "2026-01"),
    "vllm": Fit("vllm", (deployment_runs,), HOST_TIMES),
    "tensorrt-llm": Fit("tensorrt-llm", (deployment_runs,), HOST_TIMES),
    "sglang": Fit("sglang", (deployment_runs,), HOST_TIMES),
    "llama-cpp": Fit(
        "llama-cpp", (inference_runs,), "product_speed decode_product_speed schedule_time dequantize_flops spread"
    ),
    "megatron": Fit("megatron", (training_runs,), TRAINING),
    "deepspeed": Fit("deepspeed", (training_runs,), f"{TRAINING} launch_time"),
    "nanotron": Fit("nanotron", (training_runs,), f"{TRAINING} launch_time"),
    "eager-training": Fit("eager", (training_runs,), "attention_speed", until="2024-01"),
    "hf-trainer": Fit("hf-trainer", (recent_training_runs,), f"{TRAINING} launch_time"),
    "megatron-core": Fit("megatron-core", (recent_training_runs,), f"{TRAINING} attention_speed expert_speed"),
    "torchtitan": Fit("torchtitan", (recent_training_runs,), "product_speed attention_speed"),
    "maxtext": Fit("maxtext", (recent_training_runs,), f"{TRAINING} attention_speed"),
    "compiled-decode": Fit(
        "compiled", (inference_runs,), "decode_product_speed schedule_time dequantize_flops collective_latency"
    ),
}


def runs_of(fit: Fit, folder: Path, devices: set[str]) -> list[Run]:
    """Which rows are fitted follows from their ids alone."""
    sources = defaultdict(list)
    for run in (run for read in fit.readers for run in read(folder) if run.runtime == fit.runtime):
        if run.flags["cluster"].split("x", 1)[1] in devices:
            sources[run.source].append(run)
    for runs in sources.values():
        shuffled = sorted(runs, key=lambda run: zlib.crc32(run.id.encode()))
        for run in shuffled[: min(MOST_FITTED_PER_SOURCE, (len(runs) + 1) // 2)]:
            run.is_fitted = True
    return [run for runs in sources.values() for run in runs]


def whole_profile(runtime: str, until: str) -> dict[str, Any]:
    """Today's, or as it was just before a month. From the files, since the binary's own copy may be older."""
    keys = tomllib.loads((PROFILES / f"{runtime}.toml").read_text())
    keys.pop("releases", None)
    for month, earlier in sorted(keys.pop("until", {}).items(), reverse=True):
        keys |= earlier if until and until <= month else {}
    return (whole_profile(keys.pop("base"), until) if "base" in keys else {}) | keys


def write_profile(fit: Fit, scratch: Path) -> Path:
    path = scratch / f"{fit.runtime}.json"
    path.write_text(json.dumps(whole_profile(fit.runtime, fit.until)))
    return path


def write_runs(runs: list[Run], path: Path) -> None:
    rows = [{"id": run.id, "source": run.source, "model": str(run.model)} | run.flags | run.times for run in runs]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({column: None for row in rows for column in row}))
        writer.writeheader()
        writer.writerows(rows)


def refit(dryfit: str, fit: Fit, runs: list[Run], scratch: Path) -> None:
    table, fitted, keys = scratch / "runs.csv", scratch / "fitted.toml", fit.keys.split()
    write_runs([run for run in runs if run.is_fitted], table)
    only = ",".join(key for key in keys if key != "spread")
    base = write_profile(fit, scratch)
    subprocess.run([dryfit, "calibrate", table, "--runtime", base, "--fit", only, "-o", fitted, "--force"], check=True)
    path, values = PROFILES / f"{fit.runtime}.toml", tomllib.loads(fitted.read_text())
        whole = path.read_text()
    start = whole.index(f'[until."{fit.until}"]') + 1 if fit.until else 0
    next_table = re.compile(r"\n(#.*\n)*\[").search(whole, start)
    end = next_table.start() if next_table else len(whole)
    text = whole[start:end]
    for key in (key for key in keys if key in values):
        line = f"{key} = {json.dumps(values[key])}"
        text, replaced = re.subn(rf"^{key} = .*$", line, text, flags=re.MULTILINE)
        text += "" if replaced else line + "\n"
        path.write_text(whole[:start] + text + whole[end:])


def predict(dryfit: str, run: Run, profile: Path) -> dict[str, tuple[float, float, float]]:
    """Each time of a run, with the ends of its 90% interval."""
    is_served = "concurrency" in run.flags
    flags = [
        f"--{flag}" if value == "true" else f"--{flag}={value}"
        for flag, value in run.flags.items()
        if value not in ("", "false")
    ]
    command = [dryfit, "serving" if is_served else "run", str(run.model), *flags, "--runtime", str(profile), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode > 1:
        raise SystemExit(f"{run.id}: {done.stderr}")
    report = json.loads(done.stdout)
    if is_served:
        low, high = report["step_low_ratio"], report["step_high_ratio"]
        seconds = {column: report[column.removesuffix("_seconds")]["mean_seconds"] for column in run.times}
    else:
        low, high = (report[f"step_{end}_seconds"] / report["step_seconds"] for end in ("low", "high"))
        seconds = {column: report[column] for column in run.times}
    return {column: (value * low, value, value * high) for column, value in seconds.items()}


def score(dryfit: str, fit: Fit, runs: list[Run], scratch: Path, lists_rows: bool) -> None:
    profile = write_profile(fit, scratch)
    with ThreadPoolExecutor(2) as pool:
        predictions = list(pool.map(lambda run: predict(dryfit, run, profile), runs))
    groups = defaultdict(list)
    for run, prediction in zip(runs, predictions, strict=True):
        for column, (low, seconds, high) in prediction.items():
            measured, time = float(run.times[column]), column.removesuffix("_seconds").replace("_", " ")
            error = 100 * (seconds / measured - 1)
            groups[run.source, time, not run.is_fitted].append((error, low <= measured <= high))
            if lists_rows:
                print(f"{error:+7.1f}% {time:11} {run.id} {run.model.stem}", *filter(None, run.flags.values()))
    print("| Runtime | Source | Time | Rows | Median | Mean | p90 | Bias | In the interval |\n" + "|---" * 9 + "|")
    for (source, time, is_held_out), rows in sorted(groups.items()):
        signed = [error for error, _ in rows]
        sizes = sorted(map(abs, signed))
        figures = [statistics.median(sizes), statistics.mean(sizes), sizes[len(sizes) * 9 // 10]]
        cells = [fit.runtime, source, time, f"{len(rows)} {'held out' if is_held_out else 'fitted'}"]
        cells += [f"{figure:.1f}%" for figure in figures] + [f"{statistics.median(signed):+.1f}%"]
        print("|", " | ".join([*cells, f"{statistics.mean(inside for _, inside in rows):.0%}"]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dryfit")
    parser.add_argument("folder", type=Path)
    parser.add_argument("fits", nargs="*", metavar="FIT", help=f"of {', '.join(FITS)}; by default all")
    parser.add_argument("--score", action="store_true", help="only print the errors, and change no profile")
    parser.add_argument("--rows", action="store_true", help="also print each row's signed error")
    arguments = parser.parse_args()
    if strays := set(arguments.fits) - set(FITS):
        parser.error(f"there is no fit {min(strays)}; choose from {', '.join(FITS)}")
    catalogue = json.loads(subprocess.check_output([arguments.dryfit, "devices", "--json"]))
    devices = {device["name"] for device in catalogue["devices"]}
    with tempfile.TemporaryDirectory() as scratch:
        for fit in (FITS[name] for name in arguments.fits or FITS):
            runs = runs_of(fit, arguments.folder.resolve(), devices)
            if not arguments.score:
                refit(arguments.dryfit, fit, runs, Path(scratch))
            score(arguments.dryfit, fit, runs, Path(scratch), arguments.rows)


if __name__ == "__main__":
    main()
