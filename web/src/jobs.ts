// The jobs that people come with: where each starts, which settings matter for it, and what it can search.

import type { Question, Setting } from "./protocol.ts";
import { has, isGguf, isGraph, settingOf, withFlag, without } from "./question.ts";

export interface Field {
  flag: string;
  label: string;
  hint?: string;
  /** Values with their names, in a list since numbers would reorder an object. An empty value leaves the flag out. */
  choices?: [value: string, name: string][];
  isWide?: boolean;
}

export interface Search {
  title: string;
  about: string;
  question: Question;
}

export interface Job {
  key: string;
  title: string;
  about: string;
  command: string;
  cluster: string;
  /** For a language model, and for a graph. */
  flags: Setting[];
  graphFlags: Setting[];
  fields: Field[];
  graphFields: Field[];
  search(question: Question): Search;
}

const TRAIN: Setting = ["train", null];
const settings = (values: Record<string, string>): Setting[] => Object.entries(values);
const options = (names: Record<string, string>) => Object.entries(names);
const software = (names: Record<string, string>): Field => ({
  flag: "runtime",
  label: "Software",
  choices: options(names),
  isWide: true,
});

const seq: Field = { flag: "seq", label: "Sequence length", hint: "tokens, or max" };
const batch: Field = { flag: "batch", label: "Batch per device", hint: "samples, or max" };
const prompt: Field = { flag: "prompt", label: "Prompt tokens" };
const output: Field = { flag: "output", label: "Reply tokens" };
const tp: Field = { flag: "tp", label: "Tensor parallel", hint: "devices that share a layer" };
const recompute: Field = {
  flag: "recompute",
  label: "Gradient checkpoints",
  choices: options({ none: "Off", ops: "Selective", full: "Every layer" }),
};
const zero: Field = {
  flag: "zero",
  label: "Sharding",
  choices: options({ 0: "DDP", 1: "ZeRO 1", 2: "ZeRO 2", 3: "FSDP, ZeRO 3" }),
};
const precision = (...types: string[]): Field => ({
  flag: "precision",
  label: "Precision",
  choices: types.map((type) => [type, type]),
});
const graphPrecision = precision("fp32", "tf32", "fp16", "bf16", "int8");
const graphSoftware = software({ graph: "The graph as written", eager: "PyTorch", compiled: "torch.compile" });
const rate: Field = { flag: "rate", label: "Requests a second", hint: "or max" };
const firstToken: Field = { flag: "first-token-limit", label: "First token within", hint: "TTFT, as in 1s" };
const GGUF_TYPES = ["q8_0", "q6_k", "q5_k_m", "q4_k_m", "iq4_xs", "q3_k_m", "q2_k"];

const PLAN_FLAGS = ["tp", "pp", "cp", "ep", "expert-tp", "zero", "shard-group", "schedule", "virtual-stages"];

const planSearch = (question: Question): Search => ({
  title: "Best plan",
  about: "The fastest ways to run this training on this hardware: batch, checkpointing, sharding and parallelism.",
  question: {
    ...without(question, ...PLAN_FLAGS, "sequence-parallel", "batch", "recompute", "recompute-layers"),
    command: "plan",
  },
});

const cheapestSearch = (question: Question): Search => ({
  title: "Cheapest",
  about: "The cheapest devices, count and layout that serve this load within its limits.",
  question: withFlag(
    without(question, "cluster", "tp", "pp", "ep", "attention-dp", "capacity", "price"),
    "cheapest",
    null,
  ),
});

function localSearch(question: Question): Search {
  const sweep = (title: string, about: string, flag: string, values: string) => ({
    title,
    about,
    question: { ...withFlag(without(question, flag), "vary", `${flag}=${values}`), command: "sweep" },
  });
  if (isGraph(question.model)) return sweep("Batch sizes", "Speed and cost at each batch size.", "batch", "1..256x2");
  if (isGguf(question.model))
    return sweep("Lengths", "Memory and speed as the prompt grows.", "prompt", "1024..131072x2");
  const types = settingOf(question, "runtime").startsWith("llama-cpp") ? GGUF_TYPES : ["bf16", "fp8", "int4"];
  const about = "Memory and speed at each quantization. dryfit does not judge the quality that is lost.";
  return sweep("Quantizations", about, "weight-precision", types.join(","));
}

const fineTune: Job = {
  key: "fine-tune",
  title: "Fine-tune",
  about: "Adapt it to your data",
  command: "run",
  cluster: "rtx-4090",
  flags: [
    TRAIN,
    ...settings({ runtime: "hf-trainer", lora: "16", "weight-precision": "nf4" }),
    ...settings({ seq: "2048", batch: "1", recompute: "full", samples: "50000" }),
  ],
  graphFlags: [TRAIN],
  fields: [
    {
      flag: "lora",
      label: "What is trained",
      choices: [
        ["", "All weights"],
        ...["8", "16", "32", "64", "128"].map((rank): [string, string] => [rank, `LoRA, rank ${rank}`]),
      ],
    },
    {
      flag: "weight-precision",
      label: "Base weights",
      choices: options({ "": "As published", int8: "8-bit", nf4: "4-bit (QLoRA)" }),
    },
    seq,
    batch,
    recompute,
    zero,
    { flag: "samples", label: "Examples in your data" },
    { flag: "epochs", label: "Epochs" },
    software({
      "hf-trainer": "Hugging Face Trainer and PEFT",
      "hf-deepspeed": "Trainer with DeepSpeed",
      unsloth: "Unsloth",
    }),
  ],
  graphFields: [batch, graphPrecision, graphSoftware],
  search: planSearch,
};

const pretrain: Job = {
  key: "pretrain",
  title: "Pretrain",
  about: "Train one on a cluster",
  command: "run",
  cluster: "64xh100-sxm",
  flags: [
    TRAIN,
    ...settings({ runtime: "megatron-core", tokens: "1T", seq: "8192", "global-batch": "512", tp: "2", zero: "1" }),
  ],
  graphFlags: [TRAIN],
  fields: [
    { flag: "tokens", label: "Tokens to train on", hint: "as in 300B or 15T" },
    seq,
    { flag: "global-batch", label: "Global batch", hint: "samples in a step" },
    precision("bf16", "fp8"),
    tp,
    { flag: "pp", label: "Pipeline stages" },
    recompute,
    zero,
    software({
      "megatron-core": "Megatron-Core, NeMo",
      torchtitan: "torchtitan",
      maxtext: "MaxText",
      nanotron: "nanotron",
    }),
  ],
  graphFields: [batch, graphPrecision, zero, recompute, graphSoftware],
  search: planSearch,
};

const serve: Job = {
  key: "serve",
  title: "Serve",
  about: "Answer many users",
  command: "serving",
  cluster: "h100-sxm",
  flags: settings({ runtime: "vllm", rate: "10", prompt: "1024", output: "256" }),
  graphFlags: settings({ rate: "10" }),
  fields: [
    rate,
    tp,
    prompt,
    output,
    firstToken,
    { flag: "per-token-limit", label: "Each token within", hint: "TPOT, as in 50ms" },
    {
      flag: "weight-precision",
      label: "Weights",
      choices: options({ "": "As published", fp8: "8-bit (fp8)", int4: "4-bit (int4)", nvfp4: "4-bit (nvfp4)" }),
    },
    { flag: "kv-precision", label: "KV cache", choices: options({ bf16: "16-bit", fp8: "8-bit (fp8)" }) },
    software({ vllm: "vLLM", sglang: "SGLang", "tensorrt-llm": "TensorRT-LLM" }),
  ],
  graphFields: [rate, { ...firstToken, label: "Answer within", hint: "as in 50ms" }, graphPrecision, graphSoftware],
  search: cheapestSearch,
};

const local: Job = {
  key: "local",
  title: "Run locally",
  about: "On your own machine",
  command: "run",
  cluster: "rtx-4090",
  flags: settings({ runtime: "llama-cpp", "weight-precision": "q4_k_m", prompt: "4096", output: "256" }),
  graphFlags: [],
  fields: [
    {
      flag: "weight-precision",
      label: "Quantization",
      choices: [["", "As published"], ...GGUF_TYPES.map((type): [string, string] => [type, type.toUpperCase()])],
    },
    { flag: "kv-precision", label: "KV cache", choices: options({ bf16: "16-bit", q8_0: "Q8_0", q4_0: "Q4_0" }) },
    prompt,
    output,
    { flag: "gpu-layers", label: "Layers on the GPU", hint: "-ngl, or max" },
    { flag: "host-memory", label: "System memory", hint: "as in 64GiB" },
    software({ "llama-cpp": "llama.cpp, Ollama, LM Studio", vllm: "vLLM", eager: "Transformers" }),
  ],
  graphFields: [batch, graphPrecision, graphSoftware],
  search: localSearch,
};

export const JOBS = [fineTune, pretrain, serve, local];

/** The job that a command is most like. */
export function jobOf(question: Question): Job {
  if (question.command === "serving" || has(question, "rate") || has(question, "concurrency")) return serve;
  if (
    has(question, "from") ||
    /\.ya?ml$/i.test(question.model ?? "") ||
    has(question, "lora") ||
    /^(hf-|unsloth)/.test(settingOf(question, "runtime"))
  )
    return fineTune;
  return has(question, "train") ? pretrain : local;
}

/** Where a job starts, for a model. */
export function startOf(job: Job, model: string | null = null, cluster = job.cluster): Question {
  const flags = isGraph(model) ? job.graphFlags : job.flags;
  const question: Question = {
    command: job.command,
    model: model ?? "llama-3.1-8b",
    flags: [["cluster", cluster], ...flags],
  };
  return isGguf(model) ? without(question, "weight-precision") : question;
}
