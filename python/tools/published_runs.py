"""Reads the tables of published runs that docs/accuracy.md credits, as rows for `dryfit refit`.

To add a table, write a reader that yields its rows, and name it in `READERS`.
"""

import csv
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

Row = dict[str, str]

# The weight of a reading that its own table calls erratic: it is scored, and next to ignored.
ERRATIC = "0.01"
RUNTIMES = {
    "atom": "vllm",
    "composer-fsdp": "eager",
    "gpt-fast": "compiled",
    "llama.cpp": "llama-cpp",
    "megatron-deepspeed": "deepspeed",
    "megatron-lm": "megatron",
    "nemo": "megatron-core",
}
TRAINING_STACKS = {"hf-trainer", "hf-deepspeed", "unsloth", "torchtitan", "maxtext", "megatron-core", "nanotron"}
MODULES = {"core_attn": "attention", "mla_up_proj": "projection", "ffn": "mlp", "mlp": "mlp", "moe": "experts"}
MODULES |= {"moe_act": "activation", "swiglu": "activation", "norm": "norm", "layernorm": "norm", "op": "ops"}
RENAMED = {
    "seq": "seq_len",
    "per_node": "gpus_per_node",
    "gradient_precision": "grad_precision",
    "lora": "lora_rank",
    "prompt": "prompt_len",
    "output": "output_len",
    "speculate": "speculative_tokens",
    "accepted": "tokens_per_step",
}


def release(text: str) -> str:
    found = re.search(r"\bv?(0\.\d+\.\d+|\d+\.\d+)", text)
    return found[1] if found else ""


def copied(row: Row, flags: str) -> Row:
    return {flag: row.get(RENAMED.get(flag, flag), "") for flag in flags.split()}


class Tables:
    """A folder with months.csv and models/."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve() / "models"
        self.months = {row["source"]: row["month"] for row in self.rows("../months")}

    def rows(self, table: str) -> list[Row]:
        with (self.folder / f"{table}.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    def start(self, row: Row, stack: str, version: str = "") -> Row:
        version = version or self.months.get(row["source"], "")
        return {
            "id": row["id"],
            "source": row["source"],
            "model": str(self.folder / (row.get("graph") or f"configs/{row['model']}")),
            "cluster": f"{row.get('gpus', 1)}x{row['device']}",
            "runtime": RUNTIMES.get(stack, stack) + (f"@{version}" if version else ""),
        }


def recomputation(row: Row) -> Row:
    words = row.get("recompute_detail", "").split()
    if row["recompute"] != "selective":
        return {"recompute": row["recompute"]}
    if words and words[0].isdigit():
        return {"recompute": "full", "recompute_layers": words[0]}
    return {"recompute": ",".join(MODULES[word] for word in words if word in MODULES) or "selective"}


def training_run(tables: Tables, row: Row, stack: str) -> Row:
    flags = """seq global_batch per_node tp pp cp ep virtual_stages zero shard_group schedule attention precision
    gradient_precision optimizer master_weights fused_kernels lora sequence_parallel fits"""
    run = tables.start(row, stack) | copied(row, flags) | recomputation(row)
    run |= {"train": "true", "batch": row["micro_batch"], "step_seconds": "" if row["flag"] else row["step_seconds"]}
    run["network"] = row["inter_node_gbit_per_gpu"] and f"{row['inter_node_gbit_per_gpu']}Gbit/s"
    if row["peak_memory_bytes"]:
        kind = row["peak_memory_kind"]
        run["memory_bytes"] = row["peak_memory_bytes"]
        run["memory_counter"] = kind if kind in ("allocated", "reserved") else "required"
        run["memory_stage"] = {"rank0": "first", "last": "last"}.get(row["peak_memory_scope"], "fullest")
    return run


def older_training(tables: Tables) -> Iterator[Row]:
    """Two sources are left out: their rows are on a card that is not sold, or lack their recomputation."""
    for row in tables.rows("llm_training"):
        if row["source"] not in ("torchtitan", "nemo-25.11") and row["flag"] != "settings_missing":
            run = training_run(tables, row, row["framework"])
            run |= {"fused_kernels": "false"} if row["note"] == "kernel=flash2" else {}
            yield run | ({"memory_counter": "reserved"} if row["peak_memory_bytes"] else {})


def recent_training(tables: Tables) -> Iterator[Row]:
    for row in tables.rows("finetuning") + tables.rows("pretraining"):
        stack = RUNTIMES.get(row["framework"], row["framework"])
        if "DeepSpeed" in row["stack"]:
            stack = "hf-deepspeed"
        elif stack not in TRAINING_STACKS | {"megatron"}:
            stack = "compiled" if row["compiled"] == "true" else "eager"
        yield training_run(tables, row, stack) | {
            "loss": row["loss"].replace("_", "-"),
            "offload": ",".join(row["offload"].split()),
            "overlap": ",".join(row["overlap"].replace("_in_backward", "").split()),
            "lora_targets": ",".join(row["lora_targets"].replace("+", "").split()),
            "weight_precision": row["lora_rank"] and row["weight_precision"],
            "routing": row["routing"] if row["routing"] in ("even", "learned") else "",
            "weight": ERRATIC if row["flag"] in ("variable_length", "extrapolated") else "",
        }


def vision(tables: Tables) -> Iterator[Row]:
    for row in tables.rows("vision"):
        if not row["flag"]:
            is_compiled, trains = row["compiled"] == "true", row["mode"] == "training"
            run = tables.start(row, "compiled" if is_compiled else "eager", release(row["torch_version"]))
            run |= copied(row, "batch step_seconds") | {"precision": row["precision"].removeprefix("amp_")}
            run |= {"channels_last": "true"} if row["layout"] == "nhwc" else {}
            yield run | ({"train": "true", "optimizer": "sgd"} if trains else {})


def types(row: Row) -> Row:
    """Integer types and llama.cpp's recipes are of the weights alone."""
    weights = row["precision"]
    if weights in ("fp16", "bf16", "fp8"):
        return {"precision": weights, "kv_precision": row["kv_precision"]}
    return {"precision": "" if weights == "mxfp4" else "fp16", "weight_precision": weights}


def generation(tables: Tables) -> Iterator[Row]:
    for table in ("llm_inference", "local"):
        for row in tables.rows(table):
            times = {"first_token_seconds": row["first_token_seconds"]}
            if row["per_token_seconds"] and RUNTIMES.get(row["engine"]) == "llama-cpp":
                times["per_token_seconds"] = row["per_token_seconds"]
            elif not row["first_token_seconds"]:
                times["step_seconds"] = row["total_seconds"]
            if any(times.values()) and not row["flag"]:
                run = tables.start(row, row["engine"]) | copied(row, "tp pp batch output kv_precision") | types(row)
                yield run | times | {"prompt": str(max(1, int(row["prompt_len"])))}


def closed_loops(tables: Tables) -> Iterator[Row]:
    for row in tables.rows("llm_serving"):
        if not row["flag"]:
            run = tables.start(row, row["engine"], release(row["engine_version"])) | types(row)
            yield run | copied(row, "tp ep concurrency prompt output first_token_seconds per_token_seconds")


def deployments(tables: Tables) -> Iterator[Row]:
    layout = """tp attention_dp ep prefill_replicas prefill_tp prefill_attention_dp prefill_ep kv_precision speculate
    accepted router step_tokens step_sequences memory_fraction per_token_seconds"""
    load = "prompt output length_spread rate shared_prefix prefix_groups distinct_prompts"
    for row in tables.rows("deployments"):
        run = tables.start(row, row["engine"], row["date"][:7] or release(row["engine_version"])) | copied(row, layout)
        run["first_token_seconds"] = "" if row["flag"] else row["first_token_seconds"]
        is_in_config = row["precision"] == "int4" or row["model"].startswith("gpt-oss")
        run["precision"] = "" if is_in_config else row["precision"]
        if row["arrivals"] == "trace":
            run["requests"] = str(tables.folder / "traces" / row["trace"])
        elif row["arrivals"] == "closed":
            run |= copied(row, f"{load} concurrency")
        else:
            count = min(2000, int(row["requests"]) // int(row["replicas"]))
            run |= copied(row, f"{load} arrivals") | {"count": str(count)}
        if run["first_token_seconds"] or run["per_token_seconds"]:
            yield run


READERS: tuple[Callable[[Tables], Iterator[Row]], ...] = (
    older_training,
    recent_training,
    vision,
    generation,
    closed_loops,
    deployments,
)


def sample(folder: Path, most: int) -> list[Row]:
    """At most so many runs of each table, source, stack and device, with a time and without. A hash chooses them."""
    tables, groups = Tables(folder), defaultdict(list)
    for read in READERS:
        for run in read(tables):
            stack, device = run["runtime"].split("@")[0], run["cluster"].split("x", 1)[1]
            groups[read, run["source"], stack, device, bool(run.get("step_seconds"))].append(run)
    chosen = (sorted(runs, key=lambda run: zlib.crc32(run["id"].encode()))[:most] for runs in groups.values())
    return [run for runs in chosen for run in runs]


def write(runs: list[Row], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({column: None for run in runs for column in run}))
        writer.writeheader()
        writer.writerows(runs)
