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
    """Download the config and tensor headers of a Hugging Face id, but not its weights"""
    from_: Many
    """Read the settings from an axolotl, LLaMA-Factory, accelerate or DeepSpeed config; flags override them"""
    from_command: One
    """Read the settings from a command line of vLLM, SGLang, TensorRT-LLM, llama.cpp, Megatron or torchtitan,
    without running it
    """
    launch: bool
    """Also print the command and the config files that launch the plan with the runtime"""
    batch: One
    """Batch size of each replica; in training, the micro-batch size. `max` finds the largest that fits"""
    seq: One
    """Sequence length; `max` finds the longest that fits"""
    dim: Many
    """Set the size of a named dynamic dimension, as in sequence=128"""
    shape: Many
    """Set the whole shape of an input, as in image=2x3x224x224"""
    trips: Many
    """The number of iterations of a loop in the graph, or of all loops whose count depends on data"""
    expect: Many
    """The typical size of a node's data-dependent output, or of all such outputs"""
    family: Many
    """A TOML file of more model architectures, in the format of the built-in ones"""
    images: One
    """Images in each request or sample of a multimodal model"""
    image_size: One
    """Height and width of each image in pixels, as in 1024x768"""
    audio: One
    """Length of the audio in each request or sample, as in 30s"""
    fetch: Many
    """Simulate only the part of the graph that computes this node or tensor"""
    feed: Many
    """Treat this tensor as an input, and skip what computes it"""
    tap: Many
    """Also copy this intermediate tensor to the outputs"""
    cluster: One
    """A device (h100-sxm), several (64xh100-sxm), cloud instances (4xp5.48xlarge), host, or a cluster file
    [default: host]
    """
    per_node: One
    """Devices in one node: a server, an NVLink rack or a TPU slice"""
    network: One
    """Bandwidth between nodes, for each device and direction, as in 400Gbit/s"""
    capacity: One
    """Override the memory (VRAM) of each device, as in 40GiB"""
    host_memory: One
    """The RAM of each host. With unified memory, as on an Apple chip, it is also the device's"""
    price: Many
    """The price per hour of each device, or of one kind, as in h100-sxm=2.49"""
    runtime: One
    """The framework or inference engine, as in vllm or megatron-core: a name from `dryfit runtimes`, or a file"""
    estimator: One
    """How kernel times are predicted: calibrated, roofline or grappler"""
    order: One
    """The order in which ready ops run: first-ready, fifo, lifo, composite, priority, program or min-memory"""
    priority: Many
    """A node's priority when the order is `priority`; smaller runs first [default: 0]"""
    allocator: One
    """The memory allocator: ideal (no fragmentation), greedy or best (static plans), or caching (PyTorch's)"""
    in_place: One
    """Whether element-wise ops may overwrite an input"""
    streams: One
    """Compute streams on each device; for each worker, where the runtime launches chains of ops"""
    workers: One
    """Host threads that launch kernels"""
    launch_time: One
    """Host time to launch one kernel, as in 5us"""
    costs: One
    """A table of `name,seconds` that replaces the predicted times of those nodes"""
    precision: One
    """The compute type: fp64, fp32, tf32, fp16, bf16, fp8, mxfp8, nvfp4, mxfp4, fp4, int8 or int4 [default: the
    file's own]
    """
    weight_precision: One
    """Quantize or convert only the weights: fp32, fp16, bf16, fp8, mxfp8, fp6, fp4, nvfp4, mxfp4, int8, uint8,
    int6, int5, int4, int3, int2, nf4, or a GGUF type of llama.cpp, such as q4_k_m
    """
    kv_precision: One
    """The type of the KV cache: fp32, fp16, bf16, fp8, fp4, nvfp4, int8, int4, or a type of llama.cpp, such as
    q8_0
    """
    attention: One
    """flash (FlashAttention), or unfused, which stores the whole matrix of scores"""
    fused_kernels: One
    """Whether norms, rotary embeddings and gated activations are fused kernels, as with Liger [default: the
    runtime's]
    """
    channels_last: bool
    """Run convolutions in the NHWC layout"""
    prompt: One
    """Prompt tokens in each request [default: 1024]"""
    output: One
    """Tokens generated for each request [default: 256]"""
    step_tokens: One
    """The most tokens in one step of the engine, like vLLM's max-num-batched-tokens [default: the runtime's, for
    the device]
    """
    step_sequences: One
    """The most sequences in one step of the engine, like vLLM's max-num-seqs [default: the runtime's, for the
    device]
    """
    memory_fraction: One
    """The share of device memory that the engine takes, like vLLM's gpu-memory-utilization or SGLang's mem-
    fraction-static, as in 90% [default: the runtime's]
    """
    max_model_len: One
    """The context length: the most prompt and output tokens in one request [default: the model's limit when
    serving]
    """
    gpu_layers: One
    """llama.cpp's -ngl: how many layers run on the GPU, counting the output layer; `max` finds the most that fit"""
    cpu_experts: One
    """llama.cpp's --n-cpu-moe: keep the MoE experts of the first N layers on the CPU"""
    train: bool
    """Simulate one training step: forward, backward and optimizer, with a cross-entropy loss on the model's first
    output
    """
    optimizer: One
    """The optimizer: adamw, adam, adam8bit, adafactor, muon, sgd or momentum [default: adamw]"""
    lora: One
    """Freeze the weights, and train LoRA adapters of this rank. For QLoRA, set the weight precision to nf4"""
    lora_targets: One
    """The modules that get adapters, a list of q, k, v, o, mlp, all, experts and head. Add `embeddings` to train
    the embeddings in full [default: all]
    """
    lora_dropout: One
    """LoRA's dropout, as in 5%. Above 0, each adapter saves a copy of its input [default: the runtime's]"""
    loss: One
    """The cross-entropy kernel: plain, fused, chunked, or fused-linear, which never stores all logits [default:
    the runtime's]
    """
    multi_token: One
    """Whether the model's multi-token prediction (MTP) layers are trained [default: the runtime's]"""
    routing: One
    """MoE load balance: even, or learned, where some ranks get more tokens than others [default: even]"""
    master_weights: One
    """fp32 keeps master weights for mixed precision; none keeps the weights and the optimizer state in the compute
    type
    """
    recompute: One
    """Activation checkpointing: none, selective (the scores of unfused attention), ops (PyTorch's selective
    policy), full, or a list of attention, projection, mlp, experts, activation and norm
    """
    recompute_layers: One
    """Apply activation checkpointing to only this many layers, spread evenly"""
    gradient_precision: One
    """The type in which gradients are kept and reduced: fp32, bf16 or fp16"""
    offload: One
    """CPU offload: a list of weights, gradients, optimizer and activations, or none"""
    method: One
    """The training method: sft, dpo (batch sizes count pairs) or grpo (they count prompts) [default: sft]"""
    rollouts: One
    """Completions for each prompt under GRPO [default: 8]"""
    global_batch: One
    """Samples in one optimizer step over all replicas, reached by gradient accumulation"""
    accumulate: One
    """Gradient accumulation steps: the micro-batches of each replica in one optimizer step"""
    tokens: One
    """Tokens in the training data, as in 15e12 or 300B, to get the time and cost of the whole run"""
    samples: One
    """Samples in the training data, to get the time and cost of the whole run"""
    epochs: One
    """Epochs over those tokens or samples [default: 1]"""
    mtbf: One
    """One device's mean time between failures, as in 50000h, to add the time lost to restarts and checkpoints"""
    storage: One
    """The rate at which the whole cluster writes checkpoints, as in 100GB/s"""
    tp: One
    """Tensor-parallel size. The remaining devices are used for data parallelism"""
    pp: One
    """Pipeline-parallel size: the number of stages"""
    cp: One
    """Context-parallel size: the ranks over which each sequence is split"""
    ep: One
    """Expert-parallel size. It uses the tensor- and data-parallel ranks, and needs no more devices"""
    expert_tp: One
    """Tensor-parallel size within each expert [default: tp / ep, or 1]"""
    zero: One
    """ZeRO stage: 1 shards the optimizer state, 2 the gradients too, and 3 the weights too, which is FSDP"""
    shard_group: One
    """Hybrid sharding (HSDP): shard within groups of this many devices, and replicate across the groups"""
    overlap: One
    """The communication that overlaps with compute: a list of tp, dp, pp and ep, or none. Add `optimizer` to
    update during the backward pass
    """
    schedule: One
    """The pipeline schedule: 1f1b, interleaved, zb-1p or zb-2p (zero bubble), or dualpipe"""
    virtual_stages: One
    """Virtual pipeline stages (model chunks) on each stage, for the interleaved schedule"""
    sequence_parallel: bool
    """Sequence parallelism: split the norms and residuals over the tensor-parallel ranks"""
    iterations: One
    """Also simulate this many iterations from a cold start, with any compilation"""
    inputs: One
    """A table with one row for each iteration, which gives the sizes of its dimensions"""
    fail_at: One
    """Inject a failure at this node, and report what is in memory then"""
    fail_iteration: One
    """The iteration in which that node fails, counted from 0"""
    fail_when: One
    """Whether that node fails at its `launch` or at its `end`"""
    nodes: bool
    """List every node of the graph, with its time and its outputs"""
    html: One
    """Write the report as one HTML file that works offline"""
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
    """Download the config and tensor headers of a Hugging Face id, but not its weights"""
    batch: One
    """Batch size"""
    seq: One
    """Sequence length"""
    dim: Many
    """Set the size of a named dynamic dimension, as in sequence=128"""
    shape: Many
    """Set the whole shape of an input, as in image=2x3x224x224"""
    trips: Many
    """The number of iterations of a loop in the graph, or of all loops whose count depends on data"""
    expect: Many
    """The typical size of a node's data-dependent output, or of all such outputs"""
    family: Many
    """A TOML file of more model architectures, in the format of the built-in ones"""
    images: One
    """Images in each request or sample of a multimodal model"""
    image_size: One
    """Height and width of each image in pixels, as in 1024x768"""
    audio: One
    """Length of the audio in each request or sample, as in 30s"""
    fetch: Many
    """Simulate only the part of the graph that computes this node or tensor"""
    feed: Many
    """Treat this tensor as an input, and skip what computes it"""
    precision: One
    """The compute type: fp64, fp32, tf32, fp16, bf16, fp8, mxfp8, nvfp4, mxfp4, fp4, int8 or int4 [default: the
    file's own]
    """
    weight_precision: One
    """Quantize or convert only the weights: fp32, fp16, bf16, fp8, mxfp8, fp6, fp4, nvfp4, mxfp4, int8, uint8,
    int6, int5, int4, int3, int2, nf4, or a GGUF type of llama.cpp, such as q4_k_m
    """
    tensors: bool
    """List every tensor"""

class SweepFlags(ModuleFlags, total=False):
    vary: Many
    """Try each value of a flag, `model` or `dim.NAME`; 1..8, 8..64+8 and 1..256x2 are ranges"""
    shard: One
    """Simulate only the Ith of N parts of the sweep, counting from 1"""
    download: bool
    """Download the config and tensor headers of a Hugging Face id, but not its weights"""
    from_: Many
    """Read the settings from an axolotl, LLaMA-Factory, accelerate or DeepSpeed config; flags override them"""
    from_command: One
    """Read the settings from a command line of vLLM, SGLang, TensorRT-LLM, llama.cpp, Megatron or torchtitan,
    without running it
    """
    launch: bool
    """Also print the command and the config files that launch the plan with the runtime"""
    batch: One
    """Batch size of each replica; in training, the micro-batch size. `max` finds the largest that fits"""
    seq: One
    """Sequence length; `max` finds the longest that fits"""
    dim: Many
    """Set the size of a named dynamic dimension, as in sequence=128"""
    shape: Many
    """Set the whole shape of an input, as in image=2x3x224x224"""
    trips: Many
    """The number of iterations of a loop in the graph, or of all loops whose count depends on data"""
    expect: Many
    """The typical size of a node's data-dependent output, or of all such outputs"""
    family: Many
    """A TOML file of more model architectures, in the format of the built-in ones"""
    images: One
    """Images in each request or sample of a multimodal model"""
    image_size: One
    """Height and width of each image in pixels, as in 1024x768"""
    audio: One
    """Length of the audio in each request or sample, as in 30s"""
    fetch: Many
    """Simulate only the part of the graph that computes this node or tensor"""
    feed: Many
    """Treat this tensor as an input, and skip what computes it"""
    tap: Many
    """Also copy this intermediate tensor to the outputs"""
    cluster: One
    """A device (h100-sxm), several (64xh100-sxm), cloud instances (4xp5.48xlarge), host, or a cluster file
    [default: host]
    """
    per_node: One
    """Devices in one node: a server, an NVLink rack or a TPU slice"""
    network: One
    """Bandwidth between nodes, for each device and direction, as in 400Gbit/s"""
    capacity: One
    """Override the memory (VRAM) of each device, as in 40GiB"""
    host_memory: One
    """The RAM of each host. With unified memory, as on an Apple chip, it is also the device's"""
    price: Many
    """The price per hour of each device, or of one kind, as in h100-sxm=2.49"""
    runtime: One
    """The framework or inference engine, as in vllm or megatron-core: a name from `dryfit runtimes`, or a file"""
    estimator: One
    """How kernel times are predicted: calibrated, roofline or grappler"""
    order: One
    """The order in which ready ops run: first-ready, fifo, lifo, composite, priority, program or min-memory"""
    priority: Many
    """A node's priority when the order is `priority`; smaller runs first [default: 0]"""
    allocator: One
    """The memory allocator: ideal (no fragmentation), greedy or best (static plans), or caching (PyTorch's)"""
    in_place: One
    """Whether element-wise ops may overwrite an input"""
    streams: One
    """Compute streams on each device; for each worker, where the runtime launches chains of ops"""
    workers: One
    """Host threads that launch kernels"""
    launch_time: One
    """Host time to launch one kernel, as in 5us"""
    costs: One
    """A table of `name,seconds` that replaces the predicted times of those nodes"""
    precision: One
    """The compute type: fp64, fp32, tf32, fp16, bf16, fp8, mxfp8, nvfp4, mxfp4, fp4, int8 or int4 [default: the
    file's own]
    """
    weight_precision: One
    """Quantize or convert only the weights: fp32, fp16, bf16, fp8, mxfp8, fp6, fp4, nvfp4, mxfp4, int8, uint8,
    int6, int5, int4, int3, int2, nf4, or a GGUF type of llama.cpp, such as q4_k_m
    """
    kv_precision: One
    """The type of the KV cache: fp32, fp16, bf16, fp8, fp4, nvfp4, int8, int4, or a type of llama.cpp, such as
    q8_0
    """
    attention: One
    """flash (FlashAttention), or unfused, which stores the whole matrix of scores"""
    fused_kernels: One
    """Whether norms, rotary embeddings and gated activations are fused kernels, as with Liger [default: the
    runtime's]
    """
    channels_last: bool
    """Run convolutions in the NHWC layout"""
    prompt: One
    """Prompt tokens in each request [default: 1024]"""
    output: One
    """Tokens generated for each request [default: 256]"""
    step_tokens: One
    """The most tokens in one step of the engine, like vLLM's max-num-batched-tokens [default: the runtime's, for
    the device]
    """
    step_sequences: One
    """The most sequences in one step of the engine, like vLLM's max-num-seqs [default: the runtime's, for the
    device]
    """
    memory_fraction: One
    """The share of device memory that the engine takes, like vLLM's gpu-memory-utilization or SGLang's mem-
    fraction-static, as in 90% [default: the runtime's]
    """
    max_model_len: One
    """The context length: the most prompt and output tokens in one request [default: the model's limit when
    serving]
    """
    gpu_layers: One
    """llama.cpp's -ngl: how many layers run on the GPU, counting the output layer; `max` finds the most that fit"""
    cpu_experts: One
    """llama.cpp's --n-cpu-moe: keep the MoE experts of the first N layers on the CPU"""
    train: bool
    """Simulate one training step: forward, backward and optimizer, with a cross-entropy loss on the model's first
    output
    """
    optimizer: One
    """The optimizer: adamw, adam, adam8bit, adafactor, muon, sgd or momentum [default: adamw]"""
    lora: One
    """Freeze the weights, and train LoRA adapters of this rank. For QLoRA, set the weight precision to nf4"""
    lora_targets: One
    """The modules that get adapters, a list of q, k, v, o, mlp, all, experts and head. Add `embeddings` to train
    the embeddings in full [default: all]
    """
    lora_dropout: One
    """LoRA's dropout, as in 5%. Above 0, each adapter saves a copy of its input [default: the runtime's]"""
    loss: One
    """The cross-entropy kernel: plain, fused, chunked, or fused-linear, which never stores all logits [default:
    the runtime's]
    """
    multi_token: One
    """Whether the model's multi-token prediction (MTP) layers are trained [default: the runtime's]"""
    routing: One
    """MoE load balance: even, or learned, where some ranks get more tokens than others [default: even]"""
    master_weights: One
    """fp32 keeps master weights for mixed precision; none keeps the weights and the optimizer state in the compute
    type
    """
    recompute: One
    """Activation checkpointing: none, selective (the scores of unfused attention), ops (PyTorch's selective
    policy), full, or a list of attention, projection, mlp, experts, activation and norm
    """
    recompute_layers: One
    """Apply activation checkpointing to only this many layers, spread evenly"""
    gradient_precision: One
    """The type in which gradients are kept and reduced: fp32, bf16 or fp16"""
    offload: One
    """CPU offload: a list of weights, gradients, optimizer and activations, or none"""
    method: One
    """The training method: sft, dpo (batch sizes count pairs) or grpo (they count prompts) [default: sft]"""
    rollouts: One
    """Completions for each prompt under GRPO [default: 8]"""
    global_batch: One
    """Samples in one optimizer step over all replicas, reached by gradient accumulation"""
    accumulate: One
    """Gradient accumulation steps: the micro-batches of each replica in one optimizer step"""
    tokens: One
    """Tokens in the training data, as in 15e12 or 300B, to get the time and cost of the whole run"""
    samples: One
    """Samples in the training data, to get the time and cost of the whole run"""
    epochs: One
    """Epochs over those tokens or samples [default: 1]"""
    mtbf: One
    """One device's mean time between failures, as in 50000h, to add the time lost to restarts and checkpoints"""
    storage: One
    """The rate at which the whole cluster writes checkpoints, as in 100GB/s"""
    tp: One
    """Tensor-parallel size. The remaining devices are used for data parallelism"""
    pp: One
    """Pipeline-parallel size: the number of stages"""
    cp: One
    """Context-parallel size: the ranks over which each sequence is split"""
    ep: One
    """Expert-parallel size. It uses the tensor- and data-parallel ranks, and needs no more devices"""
    expert_tp: One
    """Tensor-parallel size within each expert [default: tp / ep, or 1]"""
    zero: One
    """ZeRO stage: 1 shards the optimizer state, 2 the gradients too, and 3 the weights too, which is FSDP"""
    shard_group: One
    """Hybrid sharding (HSDP): shard within groups of this many devices, and replicate across the groups"""
    overlap: One
    """The communication that overlaps with compute: a list of tp, dp, pp and ep, or none. Add `optimizer` to
    update during the backward pass
    """
    schedule: One
    """The pipeline schedule: 1f1b, interleaved, zb-1p or zb-2p (zero bubble), or dualpipe"""
    virtual_stages: One
    """Virtual pipeline stages (model chunks) on each stage, for the interleaved schedule"""
    sequence_parallel: bool
    """Sequence parallelism: split the norms and residuals over the tensor-parallel ranks"""
    iterations: One
    """Also simulate this many iterations from a cold start, with any compilation"""
    inputs: One
    """A table with one row for each iteration, which gives the sizes of its dimensions"""
    fail_at: One
    """Inject a failure at this node, and report what is in memory then"""
    fail_iteration: One
    """The iteration in which that node fails, counted from 0"""
    fail_when: One
    """Whether that node fails at its `launch` or at its `end`"""
    nodes: bool
    """List every node of the graph, with its time and its outputs"""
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
    """The random seed for the arrivals and the lengths [default: 0]"""
    shared_prefix: One
    """Each prompt starts with this many tokens that others have too"""
    prefix_groups: One
    """How many different prefixes there are [default: 1]"""
    distinct_prompts: One
    """Only this many whole prompts occur, again and again"""
    turns: One
    """Requests in a conversation. Each repeats all that was said, and adds a prompt less its prefix"""
    think_time: One
    """The mean pause before each further turn, as in 5s [default: 0s]"""
    prefix_caching: One
    """Whether the engine reuses the cache of shared text [default: the runtime's]"""
    first_token_limit: One
    """The longest wait for a first token (TTFT), queueing included, as in 1s"""
    per_token_limit: One
    """The longest mean gap between a request's further tokens (TPOT), as in 50ms"""
    percentile: One
    """The percentage of requests that must meet each limit [default: 90]"""
    router: One
    """How requests are spread over replicas: round-robin, random, load or prefix [default: round-robin]"""
    attention_dp: One
    """Data-parallel attention: groups of --tp devices that step together as one replica [default: --ep over --tp,
    or 1]
    """
    prefill_replicas: One
    """Disaggregated serving: replicas that only run prefill. The other devices decode"""
    prefill_tp: One
    """Tensor-parallel size of the prefill replicas [default: --tp]"""
    prefill_attention_dp: One
    """Data-parallel attention of the prefill replicas [default: --prefill-ep over --prefill-tp, or 1]"""
    prefill_ep: One
    """Expert-parallel size of the prefill replicas [default: 1]"""
    prefill_cluster: One
    """Separate devices for the prefill replicas, besides --cluster"""
    speculate: One
    """Speculative decoding: draft tokens in each step, from the model's MTP layers or from --draft"""
    accepted: One
    """The mean acceptance length: tokens that a step yields, the bonus token included [default: a guess]"""
    draft: One
    """A small draft model for speculative decoding"""
    html: One
    """Write the report as one HTML file that works offline"""

class PlanFlags(ModuleFlags, total=False):
    objective: One
    """What to rank plans by [default: time]"""
    top: One
    """How many plans to list [default: 5]"""
    margin: One
    """The share of each device's memory that a plan must leave free [default: 5%]"""
    exhaustive: bool
    """Simulate every plan, with no pruning"""
    download: bool
    """Download the config and tensor headers of a Hugging Face id, but not its weights"""
    from_: Many
    """Read the settings from an axolotl, LLaMA-Factory, accelerate or DeepSpeed config; flags override them"""
    from_command: One
    """Read the settings from a command line of vLLM, SGLang, TensorRT-LLM, llama.cpp, Megatron or torchtitan,
    without running it
    """
    launch: bool
    """Also print the command and the config files that launch the plan with the runtime"""
    batch: One
    """Batch size of each replica; in training, the micro-batch size. `max` finds the largest that fits"""
    seq: One
    """Sequence length; `max` finds the longest that fits"""
    dim: Many
    """Set the size of a named dynamic dimension, as in sequence=128"""
    shape: Many
    """Set the whole shape of an input, as in image=2x3x224x224"""
    trips: Many
    """The number of iterations of a loop in the graph, or of all loops whose count depends on data"""
    expect: Many
    """The typical size of a node's data-dependent output, or of all such outputs"""
    family: Many
    """A TOML file of more model architectures, in the format of the built-in ones"""
    images: One
    """Images in each request or sample of a multimodal model"""
    image_size: One
    """Height and width of each image in pixels, as in 1024x768"""
    audio: One
    """Length of the audio in each request or sample, as in 30s"""
    fetch: Many
    """Simulate only the part of the graph that computes this node or tensor"""
    feed: Many
    """Treat this tensor as an input, and skip what computes it"""
    tap: Many
    """Also copy this intermediate tensor to the outputs"""
    cluster: Many
    """A cluster to choose from, as in 64xh100-sxm; may be repeated"""
    per_node: One
    """Devices in one node: a server, an NVLink rack or a TPU slice"""
    network: One
    """Bandwidth between nodes, for each device and direction, as in 400Gbit/s"""
    capacity: One
    """Override the memory (VRAM) of each device, as in 40GiB"""
    host_memory: One
    """The RAM of each host. With unified memory, as on an Apple chip, it is also the device's"""
    price: Many
    """The price per hour of each device, or of one kind, as in h100-sxm=2.49"""
    runtime: One
    """The framework or inference engine, as in vllm or megatron-core: a name from `dryfit runtimes`, or a file"""
    estimator: One
    """How kernel times are predicted: calibrated, roofline or grappler"""
    order: One
    """The order in which ready ops run: first-ready, fifo, lifo, composite, priority, program or min-memory"""
    priority: Many
    """A node's priority when the order is `priority`; smaller runs first [default: 0]"""
    allocator: One
    """The memory allocator: ideal (no fragmentation), greedy or best (static plans), or caching (PyTorch's)"""
    in_place: One
    """Whether element-wise ops may overwrite an input"""
    streams: One
    """Compute streams on each device; for each worker, where the runtime launches chains of ops"""
    workers: One
    """Host threads that launch kernels"""
    launch_time: One
    """Host time to launch one kernel, as in 5us"""
    costs: One
    """A table of `name,seconds` that replaces the predicted times of those nodes"""
    precision: One
    """The compute type: fp64, fp32, tf32, fp16, bf16, fp8, mxfp8, nvfp4, mxfp4, fp4, int8 or int4 [default: the
    file's own]
    """
    weight_precision: One
    """Quantize or convert only the weights: fp32, fp16, bf16, fp8, mxfp8, fp6, fp4, nvfp4, mxfp4, int8, uint8,
    int6, int5, int4, int3, int2, nf4, or a GGUF type of llama.cpp, such as q4_k_m
    """
    kv_precision: One
    """The type of the KV cache: fp32, fp16, bf16, fp8, fp4, nvfp4, int8, int4, or a type of llama.cpp, such as
    q8_0
    """
    attention: One
    """flash (FlashAttention), or unfused, which stores the whole matrix of scores"""
    fused_kernels: One
    """Whether norms, rotary embeddings and gated activations are fused kernels, as with Liger [default: the
    runtime's]
    """
    channels_last: bool
    """Run convolutions in the NHWC layout"""
    prompt: One
    """Prompt tokens in each request [default: 1024]"""
    output: One
    """Tokens generated for each request [default: 256]"""
    step_tokens: One
    """The most tokens in one step of the engine, like vLLM's max-num-batched-tokens [default: the runtime's, for
    the device]
    """
    step_sequences: One
    """The most sequences in one step of the engine, like vLLM's max-num-seqs [default: the runtime's, for the
    device]
    """
    memory_fraction: One
    """The share of device memory that the engine takes, like vLLM's gpu-memory-utilization or SGLang's mem-
    fraction-static, as in 90% [default: the runtime's]
    """
    max_model_len: One
    """The context length: the most prompt and output tokens in one request [default: the model's limit when
    serving]
    """
    gpu_layers: One
    """llama.cpp's -ngl: how many layers run on the GPU, counting the output layer; `max` finds the most that fit"""
    cpu_experts: One
    """llama.cpp's --n-cpu-moe: keep the MoE experts of the first N layers on the CPU"""
    train: bool
    """Simulate one training step: forward, backward and optimizer, with a cross-entropy loss on the model's first
    output
    """
    optimizer: One
    """The optimizer: adamw, adam, adam8bit, adafactor, muon, sgd or momentum [default: adamw]"""
    lora: One
    """Freeze the weights, and train LoRA adapters of this rank. For QLoRA, set the weight precision to nf4"""
    lora_targets: One
    """The modules that get adapters, a list of q, k, v, o, mlp, all, experts and head. Add `embeddings` to train
    the embeddings in full [default: all]
    """
    lora_dropout: One
    """LoRA's dropout, as in 5%. Above 0, each adapter saves a copy of its input [default: the runtime's]"""
    loss: One
    """The cross-entropy kernel: plain, fused, chunked, or fused-linear, which never stores all logits [default:
    the runtime's]
    """
    multi_token: One
    """Whether the model's multi-token prediction (MTP) layers are trained [default: the runtime's]"""
    routing: One
    """MoE load balance: even, or learned, where some ranks get more tokens than others [default: even]"""
    master_weights: One
    """fp32 keeps master weights for mixed precision; none keeps the weights and the optimizer state in the compute
    type
    """
    recompute: One
    """Activation checkpointing: none, selective (the scores of unfused attention), ops (PyTorch's selective
    policy), full, or a list of attention, projection, mlp, experts, activation and norm
    """
    recompute_layers: One
    """Apply activation checkpointing to only this many layers, spread evenly"""
    gradient_precision: One
    """The type in which gradients are kept and reduced: fp32, bf16 or fp16"""
    offload: One
    """CPU offload: a list of weights, gradients, optimizer and activations, or none"""
    method: One
    """The training method: sft, dpo (batch sizes count pairs) or grpo (they count prompts) [default: sft]"""
    rollouts: One
    """Completions for each prompt under GRPO [default: 8]"""
    global_batch: One
    """Samples in one optimizer step over all replicas, reached by gradient accumulation"""
    accumulate: One
    """Gradient accumulation steps: the micro-batches of each replica in one optimizer step"""
    tokens: One
    """Tokens in the training data, as in 15e12 or 300B, to get the time and cost of the whole run"""
    samples: One
    """Samples in the training data, to get the time and cost of the whole run"""
    epochs: One
    """Epochs over those tokens or samples [default: 1]"""
    mtbf: One
    """One device's mean time between failures, as in 50000h, to add the time lost to restarts and checkpoints"""
    storage: One
    """The rate at which the whole cluster writes checkpoints, as in 100GB/s"""
    tp: One
    """Tensor-parallel size. The remaining devices are used for data parallelism"""
    pp: One
    """Pipeline-parallel size: the number of stages"""
    cp: One
    """Context-parallel size: the ranks over which each sequence is split"""
    ep: One
    """Expert-parallel size. It uses the tensor- and data-parallel ranks, and needs no more devices"""
    expert_tp: One
    """Tensor-parallel size within each expert [default: tp / ep, or 1]"""
    zero: One
    """ZeRO stage: 1 shards the optimizer state, 2 the gradients too, and 3 the weights too, which is FSDP"""
    shard_group: One
    """Hybrid sharding (HSDP): shard within groups of this many devices, and replicate across the groups"""
    overlap: One
    """The communication that overlaps with compute: a list of tp, dp, pp and ep, or none. Add `optimizer` to
    update during the backward pass
    """
    schedule: One
    """The pipeline schedule: 1f1b, interleaved, zb-1p or zb-2p (zero bubble), or dualpipe"""
    virtual_stages: One
    """Virtual pipeline stages (model chunks) on each stage, for the interleaved schedule"""
    sequence_parallel: bool
    """Sequence parallelism: split the norms and residuals over the tensor-parallel ranks"""
    html: One
    """Write the report as one HTML file that works offline"""

class ServingFlags(ModuleFlags, total=False):
    download: bool
    """Download the config and tensor headers of a Hugging Face id, but not its weights"""
    from_: Many
    """Read the settings from an axolotl, LLaMA-Factory, accelerate or DeepSpeed config; flags override them"""
    from_command: One
    """Read the settings from a command line of vLLM, SGLang, TensorRT-LLM, llama.cpp, Megatron or torchtitan,
    without running it
    """
    launch: bool
    """Also print the command and the config files that launch the plan with the runtime"""
    seq: One
    """Sequence length; `max` finds the longest that fits"""
    dim: Many
    """Set the size of a named dynamic dimension, as in sequence=128"""
    family: Many
    """A TOML file of more model architectures, in the format of the built-in ones"""
    images: One
    """Images in each request or sample of a multimodal model"""
    image_size: One
    """Height and width of each image in pixels, as in 1024x768"""
    audio: One
    """Length of the audio in each request or sample, as in 30s"""
    cluster: Many
    """A device (h100-sxm), several (64xh100-sxm), cloud instances (4xp5.48xlarge), host, or a cluster file
    [default: host]
    """
    per_node: One
    """Devices in one node: a server, an NVLink rack or a TPU slice"""
    network: One
    """Bandwidth between nodes, for each device and direction, as in 400Gbit/s"""
    capacity: One
    """Override the memory (VRAM) of each device, as in 40GiB"""
    host_memory: One
    """The RAM of each host. With unified memory, as on an Apple chip, it is also the device's"""
    price: Many
    """The price per hour of each device, or of one kind, as in h100-sxm=2.49"""
    runtime: One
    """The framework or inference engine, as in vllm or megatron-core: a name from `dryfit runtimes`, or a file"""
    estimator: One
    """How kernel times are predicted: calibrated, roofline or grappler"""
    allocator: One
    """The memory allocator: ideal (no fragmentation), greedy or best (static plans), or caching (PyTorch's)"""
    launch_time: One
    """Host time to launch one kernel, as in 5us"""
    precision: One
    """The compute type: fp64, fp32, tf32, fp16, bf16, fp8, mxfp8, nvfp4, mxfp4, fp4, int8 or int4 [default: the
    file's own]
    """
    weight_precision: One
    """Quantize or convert only the weights: fp32, fp16, bf16, fp8, mxfp8, fp6, fp4, nvfp4, mxfp4, int8, uint8,
    int6, int5, int4, int3, int2, nf4, or a GGUF type of llama.cpp, such as q4_k_m
    """
    kv_precision: One
    """The type of the KV cache: fp32, fp16, bf16, fp8, fp4, nvfp4, int8, int4, or a type of llama.cpp, such as
    q8_0
    """
    prompt: One
    """Prompt tokens in each request [default: 1024]"""
    output: One
    """Tokens generated for each request [default: 256]"""
    step_tokens: One
    """The most tokens in one step of the engine, like vLLM's max-num-batched-tokens [default: the runtime's, for
    the device]
    """
    step_sequences: One
    """The most sequences in one step of the engine, like vLLM's max-num-seqs [default: the runtime's, for the
    device]
    """
    memory_fraction: One
    """The share of device memory that the engine takes, like vLLM's gpu-memory-utilization or SGLang's mem-
    fraction-static, as in 90% [default: the runtime's]
    """
    max_model_len: One
    """The context length: the most prompt and output tokens in one request [default: the model's limit when
    serving]
    """
    gpu_layers: One
    """llama.cpp's -ngl: how many layers run on the GPU, counting the output layer; `max` finds the most that fit"""
    cpu_experts: One
    """llama.cpp's --n-cpu-moe: keep the MoE experts of the first N layers on the CPU"""
    tp: One
    """Tensor-parallel size. The remaining devices run more replicas"""
    pp: One
    """Pipeline-parallel size: the number of stages"""
    ep: One
    """Expert-parallel size. It uses the tensor- and data-parallel ranks, and needs no more devices"""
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
    """The random seed for the arrivals and the lengths [default: 0]"""
    shared_prefix: One
    """Each prompt starts with this many tokens that others have too"""
    prefix_groups: One
    """How many different prefixes there are [default: 1]"""
    distinct_prompts: One
    """Only this many whole prompts occur, again and again"""
    turns: One
    """Requests in a conversation. Each repeats all that was said, and adds a prompt less its prefix"""
    think_time: One
    """The mean pause before each further turn, as in 5s [default: 0s]"""
    prefix_caching: One
    """Whether the engine reuses the cache of shared text [default: the runtime's]"""
    first_token_limit: One
    """The longest wait for a first token (TTFT), queueing included, as in 1s"""
    per_token_limit: One
    """The longest mean gap between a request's further tokens (TPOT), as in 50ms"""
    percentile: One
    """The percentage of requests that must meet each limit [default: 90]"""
    router: One
    """How requests are spread over replicas: round-robin, random, load or prefix [default: round-robin]"""
    attention_dp: One
    """Data-parallel attention: groups of --tp devices that step together as one replica [default: --ep over --tp,
    or 1]
    """
    prefill_replicas: One
    """Disaggregated serving: replicas that only run prefill. The other devices decode"""
    prefill_tp: One
    """Tensor-parallel size of the prefill replicas [default: --tp]"""
    prefill_attention_dp: One
    """Data-parallel attention of the prefill replicas [default: --prefill-ep over --prefill-tp, or 1]"""
    prefill_ep: One
    """Expert-parallel size of the prefill replicas [default: 1]"""
    prefill_cluster: One
    """Separate devices for the prefill replicas, besides --cluster"""
    speculate: One
    """Speculative decoding: draft tokens in each step, from the model's MTP layers or from --draft"""
    accepted: One
    """The mean acceptance length: tokens that a step yields, the bonus token included [default: a guess]"""
    draft: One
    """A small draft model for speculative decoding"""
    top: One
    """How many plans to list [default: 10]"""
    exhaustive: bool
    """Simulate every layout, even those that a bound rules out"""
    html: One
    """Write the report as one HTML file that works offline"""
    trace: One
    """Write a trace for Perfetto; compressed if FILE ends in .gz"""
