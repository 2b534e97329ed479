"""The keywords of each command, for editors and type checkers. Written by python/tools/write_types.py; do not edit."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, TypeAlias, TypedDict

One: TypeAlias = str | float | PathLike[str] | None
Many: TypeAlias = One | Iterable[Any] | Mapping[str, Any]

class ModuleFlags(TypedDict, total=False):
    example_inputs: Any
    """For a torch.nn.Module: a tensor, a tuple of arguments, or a dict of keyword arguments"""
    dynamic_shapes: Any
    """For a torch.nn.Module: passed on to torch.export.export"""

class RunFlags(ModuleFlags, total=False):
    download: bool
    """Fetch the config and tensor headers of a Hugging Face id, never its weights"""
    from_: Many
    """An axolotl, LLaMA-Factory, accelerate or DeepSpeed config; flags override it"""
    from_command: One
    """A command line of vLLM, SGLang, TensorRT-LLM, llama.cpp, Megatron or torchtitan; it is never run"""
    launch: bool
    """Add the command and the files that start the plan, for the stack that --runtime names"""
    batch: One
    """Samples for each replica and pass; `max` finds the largest that fits"""
    seq: One
    """Sequence length; `max` finds the longest that fits"""
    dim: Many
    """Bind a named dimension"""
    shape: Many
    """Bind a whole input, as in image=2x3x224x224"""
    trips: Many
    """The trip count of one loop, or of all whose count depends on data"""
    expect: Many
    """The usual size of one result, or of all, whose size depends on data"""
    family: Many
    """More families, in the format of the built-in ones"""
    images: One
    """Images in each request or sample of a multimodal model"""
    image_size: One
    """Their pixels, as in 1024x768"""
    audio: One
    """Audio in each request or sample, as in 30s"""
    fetch: Many
    """Simulate only what this node or tensor needs"""
    feed: Many
    """Start from this tensor, as if it were an input"""
    tap: Many
    """Also return this inner tensor, through a copy"""
    cluster: One
    """A device (h100-sxm), several (64xh100-sxm), cloud instances (4xp5.48xlarge), host, or a cluster file
    [default: host]
    """
    per_node: One
    """Devices in one node: a server, an NVLink rack or a TPU slice"""
    network: One
    """Bandwidth between nodes, for each device and direction, as in 400Gbit/s"""
    capacity: One
    """Override each device's working memory, as in 40GiB"""
    host_memory: One
    """The memory of each host; it sets that of a device which shares it, such as an Apple chip"""
    price: Many
    """The price per hour of each device, or of one kind, as in h100-sxm=2.49"""
    runtime: One
    """The software stack: a name from `dryfit runtimes`, or a file"""
    estimator: One
    """calibrated, roofline or grappler"""
    order: One
    """first-ready, fifo, lifo, composite, priority, program or min-memory"""
    priority: Many
    """A node's rank under `--order priority`; smaller goes first [default: 0]"""
    allocator: One
    """ideal, greedy, best or caching"""
    in_place: One
    """Whether element-wise ops may overwrite an input"""
    streams: One
    """Compute streams for each device (for each worker, with chains)"""
    workers: One
    """Host workers that launch kernels"""
    launch_time: One
    """Host time to launch one kernel, as in 5us"""
    costs: One
    """A table of `name,seconds`: these nodes take exactly this long"""
    precision: One
    """The compute type: fp64, fp32, tf32, fp16, bf16, fp8, mxfp8, nvfp4, mxfp4, fp4, int8 or int4 [default: the
    file's own]
    """
    weight_precision: One
    """The type of the weights alone: fp32, fp16, bf16, fp8, mxfp8, fp6, fp4, nvfp4, mxfp4, int8, uint8, int6,
    int5, int4, int3, int2, nf4, or a recipe of llama.cpp, such as q4_k_m
    """
    kv_precision: One
    """The type of the key/value cache: fp32, fp16, bf16, fp8, fp4, nvfp4, int8, int4, or a type of llama.cpp, such
    as q8_0
    """
    attention: One
    """flash, or unfused to write out the scores"""
    fused_kernels: One
    """Whether norms, rotary embeddings and gates are single kernels [default: the runtime's]"""
    channels_last: bool
    """Run convolutions in the NHWC layout"""
    prompt: One
    """Prompt tokens in each request [default: 1024]"""
    output: One
    """Tokens generated for each request [default: 256]"""
    step_tokens: One
    """The most tokens in one step [default: the runtime's, for the device]"""
    step_sequences: One
    """The most sequences in one step [default: the runtime's, for the device]"""
    memory_fraction: One
    """The engine's own option for its share of the memory, as in 90% [default: the runtime's]"""
    max_model_len: One
    """The longest request that the engine accepts [default: the model's limit when serving]"""
    gpu_layers: One
    """llama.cpp's -ngl: the layers on the GPU, the output among them; `max` finds the most that fit"""
    cpu_experts: One
    """llama.cpp's --n-cpu-moe: the first layers, whose experts stay on the host"""
    train: bool
    """Simulate one optimizer step, with cross-entropy on the first output"""
    optimizer: One
    """adamw, adam, adam8bit, adafactor, muon, sgd or momentum [default: adamw]"""
    lora: One
    """Freeze the weights, and train adapters of this rank"""
    lora_targets: One
    """Of q, k, v, o, mlp, all, experts and head; embeddings trains those in full [default: all]"""
    lora_dropout: One
    """Any share above 0 makes each adapter save a copy of its input [default: the runtime's]"""
    loss: One
    """plain, fused, chunked or fused-linear [default: the runtime's]"""
    multi_token: One
    """Whether a config's multi-token prediction layers are trained [default: the runtime's]"""
    routing: One
    """even, or learned: some ranks get more tokens for their experts [default: even]"""
    master_weights: One
    """fp32 for mixed precision; none keeps weights and moments in the compute type"""
    recompute: One
    """none, selective (the scores of unfused attention), ops, full, or a list of attention, projection, mlp,
    experts, activation and norm
    """
    recompute_layers: One
    """Recompute only this many of the layers, spread evenly"""
    gradient_precision: One
    """The type in which gradients are kept and reduced: fp32, bf16 or fp16"""
    offload: One
    """What the host holds, of weights, gradients, optimizer and activations; or none"""
    method: One
    """sft, dpo (--batch counts pairs) or grpo (it counts prompts) [default: sft]"""
    rollouts: One
    """Completions for each prompt under GRPO [default: 8]"""
    global_batch: One
    """Samples in one step over all replicas, accumulated over passes"""
    accumulate: One
    """The same as passes of each replica"""
    tokens: One
    """A token budget, as in 15e12 or 300B, for days and dollars"""
    samples: One
    """The same as a count of samples"""
    epochs: One
    """Passes over those tokens or samples [default: 1]"""
    mtbf: One
    """One device's mean time between failures, as in 50000h, to count failures and checkpoints"""
    storage: One
    """The rate at which the whole cluster writes checkpoints, as in 100GB/s"""
    tp: One
    """Tensor parallelism. Data parallelism takes the devices that are left"""
    pp: One
    """Pipeline stages"""
    cp: One
    """Context parallelism"""
    ep: One
    """Expert parallelism, over the tensor- and data-parallel ranks"""
    expert_tp: One
    """Ranks that share the width of one expert [default: tp / ep, or 1]"""
    zero: One
    """Shard the optimizer (1), the gradients too (2), and the weights too (3)"""
    shard_group: One
    """Shard over this many devices, and replicate beyond them"""
    overlap: One
    """All that is hidden behind compute, of tp, dp, pp, ep and optimizer; or none"""
    schedule: One
    """1f1b, interleaved, zb-1p, zb-2p or dualpipe"""
    virtual_stages: One
    """Chunks of the model on each stage, for an interleaved schedule"""
    sequence_parallel: bool
    """Split the sequence over the tensor-parallel ranks between blocks"""
    iterations: One
    """Also simulate this many iterations from cold"""
    inputs: One
    """A table whose rows bind each iteration's dimensions"""
    fail_at: One
    """Fail this node: the run drains and stops"""
    fail_iteration: One
    """The iteration in which it fails, from 0"""
    fail_when: One
    """Whether it fails at its `launch` or at its `end`"""
    nodes: bool
    """List every node"""
    html: One
    """Write a page that works offline"""
    trace: One
    """Write a trace for Perfetto; compressed if FILE ends in .gz"""
    chakra: One
    """Write Chakra traces: PREFIX.RANK.et and PREFIX.groups.json"""
    cost_graph: One
    """Write TensorFlow's CostGraphDef; as text if FILE ends in .pbtxt"""
    run_metadata: One
    """Write TensorFlow's RunMetadata, with step stats"""
    offsets: One
    """Write a static allocator's offsets as CSV"""

class InspectFlags(ModuleFlags, total=False):
    download: bool
    """Fetch the config and tensor headers of a Hugging Face id, never its weights"""
    batch: One
    """Samples in one pass"""
    seq: One
    """Sequence length"""
    dim: Many
    """Bind a named dimension"""
    shape: Many
    """Bind a whole input, as in image=2x3x224x224"""
    trips: Many
    """The trip count of one loop, or of all whose count depends on data"""
    expect: Many
    """The usual size of one result, or of all, whose size depends on data"""
    family: Many
    """More families, in the format of the built-in ones"""
    images: One
    """Images in each request or sample of a multimodal model"""
    image_size: One
    """Their pixels, as in 1024x768"""
    audio: One
    """Audio in each request or sample, as in 30s"""
    fetch: Many
    """Simulate only what this node or tensor needs"""
    feed: Many
    """Start from this tensor, as if it were an input"""
    precision: One
    """The compute type: fp64, fp32, tf32, fp16, bf16, fp8, mxfp8, nvfp4, mxfp4, fp4, int8 or int4 [default: the
    file's own]
    """
    weight_precision: One
    """The type of the weights alone: fp32, fp16, bf16, fp8, mxfp8, fp6, fp4, nvfp4, mxfp4, int8, uint8, int6,
    int5, int4, int3, int2, nf4, or a recipe of llama.cpp, such as q4_k_m
    """
    tensors: bool
    """List every tensor"""

class SweepFlags(ModuleFlags, total=False):
    vary: Many
    """Try each value of a flag, `model` or `dim.NAME`; 1..8, 8..64+8 and 1..256x2 are ranges"""
    shard: One
    """Do only the Ith of N parts, counting from 1"""
    download: bool
    """Fetch the config and tensor headers of a Hugging Face id, never its weights"""
    from_: Many
    """An axolotl, LLaMA-Factory, accelerate or DeepSpeed config; flags override it"""
    from_command: One
    """A command line of vLLM, SGLang, TensorRT-LLM, llama.cpp, Megatron or torchtitan; it is never run"""
    launch: bool
    """Add the command and the files that start the plan, for the stack that --runtime names"""
    batch: One
    """Samples for each replica and pass; `max` finds the largest that fits"""
    seq: One
    """Sequence length; `max` finds the longest that fits"""
    dim: Many
    """Bind a named dimension"""
    shape: Many
    """Bind a whole input, as in image=2x3x224x224"""
    trips: Many
    """The trip count of one loop, or of all whose count depends on data"""
    expect: Many
    """The usual size of one result, or of all, whose size depends on data"""
    family: Many
    """More families, in the format of the built-in ones"""
    images: One
    """Images in each request or sample of a multimodal model"""
    image_size: One
    """Their pixels, as in 1024x768"""
    audio: One
    """Audio in each request or sample, as in 30s"""
    fetch: Many
    """Simulate only what this node or tensor needs"""
    feed: Many
    """Start from this tensor, as if it were an input"""
    tap: Many
    """Also return this inner tensor, through a copy"""
    cluster: One
    """A device (h100-sxm), several (64xh100-sxm), cloud instances (4xp5.48xlarge), host, or a cluster file
    [default: host]
    """
    per_node: One
    """Devices in one node: a server, an NVLink rack or a TPU slice"""
    network: One
    """Bandwidth between nodes, for each device and direction, as in 400Gbit/s"""
    capacity: One
    """Override each device's working memory, as in 40GiB"""
    host_memory: One
    """The memory of each host; it sets that of a device which shares it, such as an Apple chip"""
    price: Many
    """The price per hour of each device, or of one kind, as in h100-sxm=2.49"""
    runtime: One
    """The software stack: a name from `dryfit runtimes`, or a file"""
    estimator: One
    """calibrated, roofline or grappler"""
    order: One
    """first-ready, fifo, lifo, composite, priority, program or min-memory"""
    priority: Many
    """A node's rank under `--order priority`; smaller goes first [default: 0]"""
    allocator: One
    """ideal, greedy, best or caching"""
    in_place: One
    """Whether element-wise ops may overwrite an input"""
    streams: One
    """Compute streams for each device (for each worker, with chains)"""
    workers: One
    """Host workers that launch kernels"""
    launch_time: One
    """Host time to launch one kernel, as in 5us"""
    costs: One
    """A table of `name,seconds`: these nodes take exactly this long"""
    precision: One
    """The compute type: fp64, fp32, tf32, fp16, bf16, fp8, mxfp8, nvfp4, mxfp4, fp4, int8 or int4 [default: the
    file's own]
    """
    weight_precision: One
    """The type of the weights alone: fp32, fp16, bf16, fp8, mxfp8, fp6, fp4, nvfp4, mxfp4, int8, uint8, int6,
    int5, int4, int3, int2, nf4, or a recipe of llama.cpp, such as q4_k_m
    """
    kv_precision: One
    """The type of the key/value cache: fp32, fp16, bf16, fp8, fp4, nvfp4, int8, int4, or a type of llama.cpp, such
    as q8_0
    """
    attention: One
    """flash, or unfused to write out the scores"""
    fused_kernels: One
    """Whether norms, rotary embeddings and gates are single kernels [default: the runtime's]"""
    channels_last: bool
    """Run convolutions in the NHWC layout"""
    prompt: One
    """Prompt tokens in each request [default: 1024]"""
    output: One
    """Tokens generated for each request [default: 256]"""
    step_tokens: One
    """The most tokens in one step [default: the runtime's, for the device]"""
    step_sequences: One
    """The most sequences in one step [default: the runtime's, for the device]"""
    memory_fraction: One
    """The engine's own option for its share of the memory, as in 90% [default: the runtime's]"""
    max_model_len: One
    """The longest request that the engine accepts [default: the model's limit when serving]"""
    gpu_layers: One
    """llama.cpp's -ngl: the layers on the GPU, the output among them; `max` finds the most that fit"""
    cpu_experts: One
    """llama.cpp's --n-cpu-moe: the first layers, whose experts stay on the host"""
    train: bool
    """Simulate one optimizer step, with cross-entropy on the first output"""
    optimizer: One
    """adamw, adam, adam8bit, adafactor, muon, sgd or momentum [default: adamw]"""
    lora: One
    """Freeze the weights, and train adapters of this rank"""
    lora_targets: One
    """Of q, k, v, o, mlp, all, experts and head; embeddings trains those in full [default: all]"""
    lora_dropout: One
    """Any share above 0 makes each adapter save a copy of its input [default: the runtime's]"""
    loss: One
    """plain, fused, chunked or fused-linear [default: the runtime's]"""
    multi_token: One
    """Whether a config's multi-token prediction layers are trained [default: the runtime's]"""
    routing: One
    """even, or learned: some ranks get more tokens for their experts [default: even]"""
    master_weights: One
    """fp32 for mixed precision; none keeps weights and moments in the compute type"""
    recompute: One
    """none, selective (the scores of unfused attention), ops, full, or a list of attention, projection, mlp,
    experts, activation and norm
    """
    recompute_layers: One
    """Recompute only this many of the layers, spread evenly"""
    gradient_precision: One
    """The type in which gradients are kept and reduced: fp32, bf16 or fp16"""
    offload: One
    """What the host holds, of weights, gradients, optimizer and activations; or none"""
    method: One
    """sft, dpo (--batch counts pairs) or grpo (it counts prompts) [default: sft]"""
    rollouts: One
    """Completions for each prompt under GRPO [default: 8]"""
    global_batch: One
    """Samples in one step over all replicas, accumulated over passes"""
    accumulate: One
    """The same as passes of each replica"""
    tokens: One
    """A token budget, as in 15e12 or 300B, for days and dollars"""
    samples: One
    """The same as a count of samples"""
    epochs: One
    """Passes over those tokens or samples [default: 1]"""
    mtbf: One
    """One device's mean time between failures, as in 50000h, to count failures and checkpoints"""
    storage: One
    """The rate at which the whole cluster writes checkpoints, as in 100GB/s"""
    tp: One
    """Tensor parallelism. Data parallelism takes the devices that are left"""
    pp: One
    """Pipeline stages"""
    cp: One
    """Context parallelism"""
    ep: One
    """Expert parallelism, over the tensor- and data-parallel ranks"""
    expert_tp: One
    """Ranks that share the width of one expert [default: tp / ep, or 1]"""
    zero: One
    """Shard the optimizer (1), the gradients too (2), and the weights too (3)"""
    shard_group: One
    """Shard over this many devices, and replicate beyond them"""
    overlap: One
    """All that is hidden behind compute, of tp, dp, pp, ep and optimizer; or none"""
    schedule: One
    """1f1b, interleaved, zb-1p, zb-2p or dualpipe"""
    virtual_stages: One
    """Chunks of the model on each stage, for an interleaved schedule"""
    sequence_parallel: bool
    """Split the sequence over the tensor-parallel ranks between blocks"""
    iterations: One
    """Also simulate this many iterations from cold"""
    inputs: One
    """A table whose rows bind each iteration's dimensions"""
    fail_at: One
    """Fail this node: the run drains and stops"""
    fail_iteration: One
    """The iteration in which it fails, from 0"""
    fail_when: One
    """Whether it fails at its `launch` or at its `end`"""
    nodes: bool
    """List every node"""
    concurrency: One
    """Clients that each send a request as soon as their last one ends"""
    rate: One
    """Requests a second; `max` finds the most that meet the limits"""
    arrivals: One
    """poisson, even, or a burst of --count requests at once [default: poisson]"""
    requests: One
    """A table of `arrival_seconds,prompt,output`, or an Azure, BurstGPT or Mooncake trace"""
    length_spread: One
    """Draw each length evenly from this far below to this far above the given one [default: 0%]"""
    count: One
    """Requests to simulate on each replica [default: 10 for each client; 2,000 or more at a rate]"""
    seed: One
    """For the arrivals and the lengths [default: 0]"""
    shared_prefix: One
    """Each prompt starts with this many tokens that others have too"""
    prefix_groups: One
    """How many different prefixes there are [default: 1]"""
    distinct_prompts: One
    """Only this many whole prompts occur, again and again"""
    turns: One
    """Requests in a conversation. Each repeats all that was said, and adds a prompt less its prefix"""
    think_time: One
    """The pause before each further turn, as in 5s [default: 0s]"""
    prefix_caching: One
    """Whether the engine reuses the cache of shared text [default: the runtime's]"""
    first_token_limit: One
    """The longest wait for a first token (TTFT), queueing included, as in 1s"""
    per_token_limit: One
    """The longest mean gap between a request's further tokens (TPOT), as in 50ms"""
    percentile: One
    """The percentage of requests that must meet each limit [default: 90]"""
    router: One
    """round-robin, random, load or prefix [default: round-robin]"""
    attention_dp: One
    """Groups of --tp devices that step together as one replica [default: --ep over --tp, or 1]"""
    prefill_replicas: One
    """Replicas that only read prompts. The other devices decode"""
    prefill_tp: One
    """Their tensor parallelism [default: --tp]"""
    prefill_attention_dp: One
    """Their attention replicas [default: --prefill-ep over --prefill-tp, or 1]"""
    prefill_ep: One
    """Their expert parallelism [default: 1]"""
    prefill_cluster: One
    """Devices for them, besides --cluster"""
    speculate: One
    """Drafts in each step, by the model's prediction layers or by --draft"""
    accepted: One
    """The tokens that a step yields on average, the free one included [default: a guess]"""
    draft: One
    """A small model that drafts"""
    html: One
    """Write a page that works offline"""

class PlanFlags(ModuleFlags, total=False):
    objective: One
    """What to rank plans by [default: time]"""
    top: One
    """How many plans to list [default: 5]"""
    margin: One
    """The part of each device's memory that a plan must leave free [default: 5%]"""
    exhaustive: bool
    """Simulate every plan, with no pruning"""
    download: bool
    """Fetch the config and tensor headers of a Hugging Face id, never its weights"""
    from_: Many
    """An axolotl, LLaMA-Factory, accelerate or DeepSpeed config; flags override it"""
    from_command: One
    """A command line of vLLM, SGLang, TensorRT-LLM, llama.cpp, Megatron or torchtitan; it is never run"""
    launch: bool
    """Add the command and the files that start the plan, for the stack that --runtime names"""
    batch: One
    """Samples for each replica and pass; `max` finds the largest that fits"""
    seq: One
    """Sequence length; `max` finds the longest that fits"""
    dim: Many
    """Bind a named dimension"""
    shape: Many
    """Bind a whole input, as in image=2x3x224x224"""
    trips: Many
    """The trip count of one loop, or of all whose count depends on data"""
    expect: Many
    """The usual size of one result, or of all, whose size depends on data"""
    family: Many
    """More families, in the format of the built-in ones"""
    images: One
    """Images in each request or sample of a multimodal model"""
    image_size: One
    """Their pixels, as in 1024x768"""
    audio: One
    """Audio in each request or sample, as in 30s"""
    fetch: Many
    """Simulate only what this node or tensor needs"""
    feed: Many
    """Start from this tensor, as if it were an input"""
    tap: Many
    """Also return this inner tensor, through a copy"""
    cluster: Many
    """A cluster to choose from, as in 64xh100-sxm; may be repeated"""
    per_node: One
    """Devices in one node: a server, an NVLink rack or a TPU slice"""
    network: One
    """Bandwidth between nodes, for each device and direction, as in 400Gbit/s"""
    capacity: One
    """Override each device's working memory, as in 40GiB"""
    host_memory: One
    """The memory of each host; it sets that of a device which shares it, such as an Apple chip"""
    price: Many
    """The price per hour of each device, or of one kind, as in h100-sxm=2.49"""
    runtime: One
    """The software stack: a name from `dryfit runtimes`, or a file"""
    estimator: One
    """calibrated, roofline or grappler"""
    order: One
    """first-ready, fifo, lifo, composite, priority, program or min-memory"""
    priority: Many
    """A node's rank under `--order priority`; smaller goes first [default: 0]"""
    allocator: One
    """ideal, greedy, best or caching"""
    in_place: One
    """Whether element-wise ops may overwrite an input"""
    streams: One
    """Compute streams for each device (for each worker, with chains)"""
    workers: One
    """Host workers that launch kernels"""
    launch_time: One
    """Host time to launch one kernel, as in 5us"""
    costs: One
    """A table of `name,seconds`: these nodes take exactly this long"""
    precision: One
    """The compute type: fp64, fp32, tf32, fp16, bf16, fp8, mxfp8, nvfp4, mxfp4, fp4, int8 or int4 [default: the
    file's own]
    """
    weight_precision: One
    """The type of the weights alone: fp32, fp16, bf16, fp8, mxfp8, fp6, fp4, nvfp4, mxfp4, int8, uint8, int6,
    int5, int4, int3, int2, nf4, or a recipe of llama.cpp, such as q4_k_m
    """
    kv_precision: One
    """The type of the key/value cache: fp32, fp16, bf16, fp8, fp4, nvfp4, int8, int4, or a type of llama.cpp, such
    as q8_0
    """
    attention: One
    """flash, or unfused to write out the scores"""
    fused_kernels: One
    """Whether norms, rotary embeddings and gates are single kernels [default: the runtime's]"""
    channels_last: bool
    """Run convolutions in the NHWC layout"""
    prompt: One
    """Prompt tokens in each request [default: 1024]"""
    output: One
    """Tokens generated for each request [default: 256]"""
    step_tokens: One
    """The most tokens in one step [default: the runtime's, for the device]"""
    step_sequences: One
    """The most sequences in one step [default: the runtime's, for the device]"""
    memory_fraction: One
    """The engine's own option for its share of the memory, as in 90% [default: the runtime's]"""
    max_model_len: One
    """The longest request that the engine accepts [default: the model's limit when serving]"""
    gpu_layers: One
    """llama.cpp's -ngl: the layers on the GPU, the output among them; `max` finds the most that fit"""
    cpu_experts: One
    """llama.cpp's --n-cpu-moe: the first layers, whose experts stay on the host"""
    train: bool
    """Simulate one optimizer step, with cross-entropy on the first output"""
    optimizer: One
    """adamw, adam, adam8bit, adafactor, muon, sgd or momentum [default: adamw]"""
    lora: One
    """Freeze the weights, and train adapters of this rank"""
    lora_targets: One
    """Of q, k, v, o, mlp, all, experts and head; embeddings trains those in full [default: all]"""
    lora_dropout: One
    """Any share above 0 makes each adapter save a copy of its input [default: the runtime's]"""
    loss: One
    """plain, fused, chunked or fused-linear [default: the runtime's]"""
    multi_token: One
    """Whether a config's multi-token prediction layers are trained [default: the runtime's]"""
    routing: One
    """even, or learned: some ranks get more tokens for their experts [default: even]"""
    master_weights: One
    """fp32 for mixed precision; none keeps weights and moments in the compute type"""
    recompute: One
    """none, selective (the scores of unfused attention), ops, full, or a list of attention, projection, mlp,
    experts, activation and norm
    """
    recompute_layers: One
    """Recompute only this many of the layers, spread evenly"""
    gradient_precision: One
    """The type in which gradients are kept and reduced: fp32, bf16 or fp16"""
    offload: One
    """What the host holds, of weights, gradients, optimizer and activations; or none"""
    method: One
    """sft, dpo (--batch counts pairs) or grpo (it counts prompts) [default: sft]"""
    rollouts: One
    """Completions for each prompt under GRPO [default: 8]"""
    global_batch: One
    """Samples in one step over all replicas, accumulated over passes"""
    accumulate: One
    """The same as passes of each replica"""
    tokens: One
    """A token budget, as in 15e12 or 300B, for days and dollars"""
    samples: One
    """The same as a count of samples"""
    epochs: One
    """Passes over those tokens or samples [default: 1]"""
    mtbf: One
    """One device's mean time between failures, as in 50000h, to count failures and checkpoints"""
    storage: One
    """The rate at which the whole cluster writes checkpoints, as in 100GB/s"""
    tp: One
    """Tensor parallelism. Data parallelism takes the devices that are left"""
    pp: One
    """Pipeline stages"""
    cp: One
    """Context parallelism"""
    ep: One
    """Expert parallelism, over the tensor- and data-parallel ranks"""
    expert_tp: One
    """Ranks that share the width of one expert [default: tp / ep, or 1]"""
    zero: One
    """Shard the optimizer (1), the gradients too (2), and the weights too (3)"""
    shard_group: One
    """Shard over this many devices, and replicate beyond them"""
    overlap: One
    """All that is hidden behind compute, of tp, dp, pp, ep and optimizer; or none"""
    schedule: One
    """1f1b, interleaved, zb-1p, zb-2p or dualpipe"""
    virtual_stages: One
    """Chunks of the model on each stage, for an interleaved schedule"""
    sequence_parallel: bool
    """Split the sequence over the tensor-parallel ranks between blocks"""
    html: One
    """Write a page that works offline"""

class ServingFlags(ModuleFlags, total=False):
    download: bool
    """Fetch the config and tensor headers of a Hugging Face id, never its weights"""
    from_: Many
    """An axolotl, LLaMA-Factory, accelerate or DeepSpeed config; flags override it"""
    from_command: One
    """A command line of vLLM, SGLang, TensorRT-LLM, llama.cpp, Megatron or torchtitan; it is never run"""
    launch: bool
    """Add the command and the files that start the plan, for the stack that --runtime names"""
    seq: One
    """Sequence length; `max` finds the longest that fits"""
    dim: Many
    """Bind a named dimension"""
    family: Many
    """More families, in the format of the built-in ones"""
    images: One
    """Images in each request or sample of a multimodal model"""
    image_size: One
    """Their pixels, as in 1024x768"""
    audio: One
    """Audio in each request or sample, as in 30s"""
    cluster: Many
    """A device (h100-sxm), several (64xh100-sxm), cloud instances (4xp5.48xlarge), host, or a cluster file
    [default: host]
    """
    per_node: One
    """Devices in one node: a server, an NVLink rack or a TPU slice"""
    network: One
    """Bandwidth between nodes, for each device and direction, as in 400Gbit/s"""
    capacity: One
    """Override each device's working memory, as in 40GiB"""
    host_memory: One
    """The memory of each host; it sets that of a device which shares it, such as an Apple chip"""
    price: Many
    """The price per hour of each device, or of one kind, as in h100-sxm=2.49"""
    runtime: One
    """The software stack: a name from `dryfit runtimes`, or a file"""
    estimator: One
    """calibrated, roofline or grappler"""
    allocator: One
    """ideal, greedy, best or caching"""
    launch_time: One
    """Host time to launch one kernel, as in 5us"""
    precision: One
    """The compute type: fp64, fp32, tf32, fp16, bf16, fp8, mxfp8, nvfp4, mxfp4, fp4, int8 or int4 [default: the
    file's own]
    """
    weight_precision: One
    """The type of the weights alone: fp32, fp16, bf16, fp8, mxfp8, fp6, fp4, nvfp4, mxfp4, int8, uint8, int6,
    int5, int4, int3, int2, nf4, or a recipe of llama.cpp, such as q4_k_m
    """
    kv_precision: One
    """The type of the key/value cache: fp32, fp16, bf16, fp8, fp4, nvfp4, int8, int4, or a type of llama.cpp, such
    as q8_0
    """
    prompt: One
    """Prompt tokens in each request [default: 1024]"""
    output: One
    """Tokens generated for each request [default: 256]"""
    step_tokens: One
    """The most tokens in one step [default: the runtime's, for the device]"""
    step_sequences: One
    """The most sequences in one step [default: the runtime's, for the device]"""
    memory_fraction: One
    """The engine's own option for its share of the memory, as in 90% [default: the runtime's]"""
    max_model_len: One
    """The longest request that the engine accepts [default: the model's limit when serving]"""
    gpu_layers: One
    """llama.cpp's -ngl: the layers on the GPU, the output among them; `max` finds the most that fit"""
    cpu_experts: One
    """llama.cpp's --n-cpu-moe: the first layers, whose experts stay on the host"""
    tp: One
    """Tensor parallelism. The devices that are left hold more replicas"""
    pp: One
    """Pipeline stages"""
    ep: One
    """Expert parallelism, over the tensor- and data-parallel ranks"""
    concurrency: One
    """Clients that each send a request as soon as their last one ends"""
    rate: One
    """Requests a second; `max` finds the most that meet the limits"""
    arrivals: One
    """poisson, even, or a burst of --count requests at once [default: poisson]"""
    requests: One
    """A table of `arrival_seconds,prompt,output`, or an Azure, BurstGPT or Mooncake trace"""
    length_spread: One
    """Draw each length evenly from this far below to this far above the given one [default: 0%]"""
    count: One
    """Requests to simulate on each replica [default: 10 for each client; 2,000 or more at a rate]"""
    seed: One
    """For the arrivals and the lengths [default: 0]"""
    shared_prefix: One
    """Each prompt starts with this many tokens that others have too"""
    prefix_groups: One
    """How many different prefixes there are [default: 1]"""
    distinct_prompts: One
    """Only this many whole prompts occur, again and again"""
    turns: One
    """Requests in a conversation. Each repeats all that was said, and adds a prompt less its prefix"""
    think_time: One
    """The pause before each further turn, as in 5s [default: 0s]"""
    prefix_caching: One
    """Whether the engine reuses the cache of shared text [default: the runtime's]"""
    first_token_limit: One
    """The longest wait for a first token (TTFT), queueing included, as in 1s"""
    per_token_limit: One
    """The longest mean gap between a request's further tokens (TPOT), as in 50ms"""
    percentile: One
    """The percentage of requests that must meet each limit [default: 90]"""
    router: One
    """round-robin, random, load or prefix [default: round-robin]"""
    attention_dp: One
    """Groups of --tp devices that step together as one replica [default: --ep over --tp, or 1]"""
    prefill_replicas: One
    """Replicas that only read prompts. The other devices decode"""
    prefill_tp: One
    """Their tensor parallelism [default: --tp]"""
    prefill_attention_dp: One
    """Their attention replicas [default: --prefill-ep over --prefill-tp, or 1]"""
    prefill_ep: One
    """Their expert parallelism [default: 1]"""
    prefill_cluster: One
    """Devices for them, besides --cluster"""
    speculate: One
    """Drafts in each step, by the model's prediction layers or by --draft"""
    accepted: One
    """The tokens that a step yields on average, the free one included [default: a guess]"""
    draft: One
    """A small model that drafts"""
    top: One
    """How many plans to list [default: 10]"""
    exhaustive: bool
    """Simulate every layout, even those that a bound rules out"""
    html: One
    """Write a page that works offline"""
    trace: One
    """Write a trace for Perfetto; compressed if FILE ends in .gz"""
