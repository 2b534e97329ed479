"""Feed what `dryfit --launch` writes to the real tools' own parsers, and check what they make of it.

Nothing is started, and no GPU is needed. A tool that cannot be imported, or is not on the PATH, is skipped; those that
are named with --tool must be there. torchtitan has to be 0.3.

    python python/tools/check_launch.py --bin target/release/dryfit --tool vllm --tool deepspeed
"""

import argparse
import contextlib
import functools
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

Parsed = Callable[[str], Any]
LOAD = "--concurrency 2 --prompt 64 --output 4"
TRAINING = "--train --seq 2048 --capacity 10TiB"


def attributes(root: Any) -> Parsed:
    """Looks up a dotted path of attributes or keys."""

    def step(level: Any, name: str) -> Any:
        return level[name] if isinstance(level, dict) else getattr(level, name)

    return lambda path: functools.reduce(step, path.split("."), root)


def after(command: list[str], word: str) -> list[str]:
    return command[command.index(word) + 1 :]


def read_yaml(name: str) -> dict[str, Any]:
    return dict(importlib.import_module("yaml").safe_load(Path(name).read_text(encoding="utf-8")))


@functools.cache
def vllm_parser() -> Any:
    # Its defaults ask for the kind of device.
    platforms = importlib.import_module("vllm.platforms")
    vars(platforms)["_current_platform"] = importlib.import_module("vllm.platforms.cpu").CpuPlatform()
    parser = importlib.import_module("vllm.utils.argparse_utils").FlexibleArgumentParser()
    return importlib.import_module("vllm.entrypoints.common.cli_args").make_arg_parser(parser)


def vllm(command: list[str]) -> Parsed:
    return attributes(vllm_parser().parse_args(after(command, "serve")))


def sglang(command: list[str]) -> Parsed:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    importlib.import_module("sglang.srt.server_args").ServerArgs.add_cli_args(parser)
    return attributes(parser.parse_args(after(command, "sglang.launch_server")))


def llama_cpp(command: list[str]) -> Parsed:
    """It checks each option in turn, and stops at --version."""
    if not shutil.which(command[0]):
        raise ModuleNotFoundError(f"{command[0]} is not on the PATH")
    subprocess.run([*command, "--version"], check=True, capture_output=True)
    return attributes({})


def deepspeed(command: list[str]) -> Parsed:
    config = json.loads(Path("deepspeed.json").read_text(encoding="utf-8"))
    # The Trainer fills in each `auto` with a number.
    filled = {key: 1 if value == "auto" else value for key, value in config.items()}
    return attributes(importlib.import_module("deepspeed.runtime.config").DeepSpeedConfig(filled))


def axolotl(command: list[str]) -> Parsed:
    recipe = read_yaml(command[-1])
    recipe.update(datasets=[{"path": "data", "type": "alpaca"}], learning_rate=1e-5)
    schemas: list[Any] = [importlib.import_module("axolotl.utils.schemas.config").AxolotlInputConfig]
    for plugin in recipe.get("plugins", []):
        package, _, name = plugin.rpartition(".")
        arguments = name.removesuffix("Plugin") + "Args"
        schemas.append(getattr(importlib.import_module(f"{package}.args"), arguments))
    schema: Any = type("Recipe", tuple(schemas), {"__module__": __name__})
    if unknown := recipe.keys() - schema.model_fields.keys():
        raise ValueError(f"axolotl has no keys {sorted(unknown)}")
    return attributes(schema(**recipe))


def llama_factory(command: list[str]) -> Parsed:
    """Its classes of arguments, without the Trainer's set-up of devices."""
    os.environ["DISABLE_VERSION_CHECK"] = "1"
    kinds = importlib.import_module("llamafactory.hparams")
    recipe = read_yaml(command[-1])
    parsed: dict[str, Any] = {}
    for kind in (kinds.ModelArguments, kinds.DataArguments, kinds.FinetuningArguments):
        parsed |= vars(kind(**{key: recipe.pop(key) for key in recipe.keys() & kind.__dataclass_fields__.keys()}))
    if unknown := recipe.keys() - kinds.TrainingArguments.__dataclass_fields__.keys():
        raise ValueError(f"LLaMA-Factory has no keys {sorted(unknown)}")
    return attributes(parsed | recipe)


def accelerate(command: list[str]) -> Parsed:
    module = importlib.import_module("accelerate.commands.config.config_args")
    return attributes(module.load_config_from_file(after(command, "--config_file")[0]))


def megatron(command: list[str]) -> Parsed:
    """With its checks of how the options go together, as on an H100."""
    module = importlib.import_module("megatron.training.arguments")
    devices = int(after(command, "--nnodes")[0]) * int(after(command, "--nproc_per_node")[0])
    variables = dict(word.split("=") for word in command[: command.index("torchrun")] if "=" in word)
    data = "--tokenizer-type NullTokenizer --mock-data --lr 1e-4 --train-iters 1".split()
    with (
        mock.patch.dict(os.environ, variables, WORLD_SIZE=str(devices)),
        mock.patch("sys.argv", ["pretrain_gpt.py", *after(command, "pretrain_gpt.py"), *data]),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.object(module, "get_device_arch_version", return_value=9),
        contextlib.redirect_stdout(None),
    ):
        return attributes(module.validate_args(module.parse_args()))


def torchtitan(command: list[str]) -> Parsed:
    manager = importlib.import_module("torchtitan.config.manager").ConfigManager()
    return attributes(manager.parse_args(after(command, "torchtitan.train")))


@dataclass
class Case:
    parse: Callable[[list[str]], Parsed]
    arguments: str
    # By the tool's own names.
    expected: dict[str, Any]


def serving(runtime: str, model: str, flags: str) -> str:
    return f"serving {model} --runtime {runtime} --cluster 8xh200-sxm {LOAD} {flags}"


def training(runtime: str, model: str, flags: str) -> str:
    return f"run {model} --runtime {runtime} --cluster 16xh100-sxm {TRAINING} {flags}"


LIMITS = "--kv-precision fp8 --max-model-len 8192 --step-sequences 16 --step-tokens 2048 --memory-fraction 0.8"
GROUPS = "--tp 2 --attention-dp 4 --ep 8"
DRAFTS = "--speculate 3 --draft qwen3-0.6b --prefill-replicas 2 --weight-precision int4"
QLORA = "--lora 16 --lora-dropout 0.1 --weight-precision nf4 --lora-targets q,v --optimizer adam8bit"
CASES = [
    Case(
        vllm,
        serving("vllm", "qwen3-8b", f"--tp 4 --pp 2 --precision fp8 --prefix-caching false {LIMITS}"),
        {"tensor_parallel_size": 4, "gpu_memory_utilization": 0.8, "max_num_seqs": 16, "enable_prefix_caching": False},
    ),
    Case(vllm, serving("vllm", "qwen3-30b-a3b", GROUPS), {"data_parallel_size": 4, "enable_expert_parallel": True}),
    Case(vllm, serving("vllm", "qwen3-8b", DRAFTS), {"speculative_config.num_speculative_tokens": 3}),
    Case(vllm, serving("vllm", "qwen3-8b", "--precision fp16 --kv-precision int8"), {"dtype": "float16"}),
    Case(vllm, "run llama-3.1-8b --cluster rtx-4090", {"max_model_len": -1}),
    Case(
        sglang,
        serving("sglang", "qwen3-8b", f"--tp 4 --pp 2 --precision fp8 --prefix-caching false {LIMITS}"),
        {"tp_size": 4, "mem_fraction_static": 0.8, "context_length": 8192, "disable_radix_cache": True},
    ),
    Case(sglang, serving("sglang", "qwen3-30b-a3b", GROUPS), {"tp_size": 8, "attn_dp_size": 4, "ep_size": 8}),
    Case(sglang, serving("sglang", "qwen3-8b", DRAFTS), {"speculative_num_steps": 3, "disaggregation_mode": "decode"}),
    Case(
        llama_cpp,
        "run qwen3-30b-a3b --runtime llama-cpp --cluster rtx-4090 --weight-precision q4_k_m --kv-precision q8_0 "
        "--cpu-experts 8 --batch 2 --step-tokens 4096",
        {},
    ),
    Case(llama_cpp, "run qwen3-32b --runtime llama-cpp --cluster rtx-4090 --gpu-layers max --attention unfused", {}),
    Case(llama_cpp, serving("llama-cpp", "qwen3-8b", "--tp 8 --prefix-caching false --step-sequences 8"), {}),
    Case(
        deepspeed,
        training("hf-deepspeed", "qwen3-8b", "--zero 3 --offload weights,gradients,optimizer"),
        {"zero_config.stage": 3, "zero_config.offload_param.device": "cpu", "bfloat16_config.enabled": True},
    ),
    Case(
        deepspeed,
        training("hf-deepspeed", "qwen3-8b", "--zero 2 --precision fp16 --overlap none --gradient-precision fp32"),
        {"zero_config.overlap_comm": False, "float16_config.enabled": True, "grad_accum_dtype": "fp32"},
    ),
    Case(
        axolotl,
        training("hf-trainer", "qwen3-8b", f"{QLORA} --loss fused-linear --global-batch 64"),
        {"adapter": "qlora", "lora_r": 16, "gradient_accumulation_steps": 4, "cut_cross_entropy": True},
    ),
    Case(
        axolotl,
        training("hf-trainer", "qwen3-8b", "--zero 3 --shard-group 4 --master-weights none --fused-kernels true"),
        {"fsdp_config.reshard_after_forward": True, "dp_shard_size": 4, "dp_replicate_size": 4, "liger_rope": True},
    ),
    Case(
        llama_factory,
        training("unsloth", "qwen3-8b", QLORA),
        {"use_unsloth": True, "quantization_bit": 4, "lora_target": ["q_proj", "v_proj"], "cutoff_len": 2048},
    ),
    Case(llama_factory, training("hf-trainer", "qwen3-8b", "--zero 3 --method dpo"), {"stage": "dpo"}),
    Case(
        accelerate,
        training("hf-trainer", "qwen3-8b", "--zero 3 --shard-group 8"),
        {"num_processes": 16, "fsdp_config.fsdp_sharding_strategy": "HYBRID_SHARD"},
    ),
    Case(
        megatron,
        training("megatron-core", "llama-3.1-70b", "--tp 4 --pp 4 --virtual-stages 5 --sequence-parallel --zero 1")
        + " --global-batch 8 --precision fp8 --overlap tp,dp --recompute full --recompute-layers 20",
        {"num_layers": 80, "num_query_groups": 8, "num_layers_per_virtual_pipeline_stage": 4, "fp8": "hybrid"},
    ),
    Case(
        megatron,
        training("megatron-core", "deepseek-v3", "--pp 2 --ep 8 --precision bf16 --recompute projection,mlp"),
        {"num_experts": 256, "kv_lora_rank": 512, "moe_layer_freq": [0] * 3 + [1] * 58, "mtp_num_layers": 1},
    ),
    Case(
        megatron,
        training("megatron-core", "gpt2", "--zero 3 --offload optimizer --attention unfused --recompute selective"),
        {"use_megatron_fsdp": True, "optimizer_cpu_offload": True, "recompute_granularity": "selective"},
    ),
    Case(
        torchtitan,
        training("torchtitan", "llama-3.1-8b", "--tp 2 --zero 3 --shard-group 4 --recompute full --global-batch 16"),
        {"parallelism.data_parallel_replicate_degree": 2, "parallelism.enable_sequence_parallel": False},
    ),
    Case(
        torchtitan,
        training("torchtitan", "llama-3.1-70b", "--pp 4 --virtual-stages 2 --zero 2 --global-batch 32"),
        {"training.local_batch_size": 8, "parallelism.pipeline_parallel_schedule": "Interleaved1F1B"},
    ),
]


def faults(binary: str, case: Case) -> list[str]:
    """What the tool refuses, or takes otherwise than it was meant."""
    ran = subprocess.run([binary, *case.arguments.split(), "--launch", "--json"], capture_output=True, text=True)
    if not ran.stdout:
        return [ran.stderr]
    launch, found = json.loads(ran.stdout)["launch"], []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, text in launch["files"].items():
            Path(name).write_text(text, encoding="utf-8")
        try:
            if launch["prefill_command"]:
                case.parse(launch["prefill_command"])
            value = case.parse(launch["command"])
            found = [f"{key} is {value(key)!r}" for key, wanted in case.expected.items() if value(key) != wanted]
        except ImportError:
            raise
        except (Exception, SystemExit) as error:
            found = [f"{' '.join(launch['command'])}: {error!r}"]
    return found


def main() -> int:
    tools = list(dict.fromkeys(case.parse.__name__ for case in CASES))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", default="dryfit")
    parser.add_argument("--tool", action="append", choices=tools, help="check only these, and fail without them")
    options = parser.parse_args()
    binary = os.path.abspath(shutil.which(options.bin) or options.bin)
    os.environ["HF_HUB_OFFLINE"] = "1"
    outcomes = []
    for tool in options.tool or tools:
        cases = [case for case in CASES if case.parse.__name__ == tool]
        try:
            found = [f"{case.arguments}\n    {fault}" for case in cases for fault in faults(binary, case)]
        except ImportError as error:
            print(f"{tool}: skipped, {error}")
            outcomes += [False] * bool(options.tool)
            continue
        print(f"{tool}: {'refuses or misreads' if found else f'accepts all {len(cases)}'}", *found, sep="\n  ")
        outcomes.append(not found)
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
