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
    fetch: Many
    """Simulate only what this node or tensor needs"""
    feed: Many
    """Start from this tensor, as if it were an input"""
    tap: Many
    """Also return this inner tensor, through a copy"""
    cluster: One
    """A device (h100-sxm), several (64xh100-sxm), host, or a cluster file [default: host]"""
    per_node: One
    """Devices in one node"""
    network: One
    """Bandwidth between nodes, for each device and direction, as in 400Gbit/s"""
    capacity: One
    """Override each device's working memory, as in 40GiB"""
    price: One
    """Override each device's price per hour"""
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
    """The compute type: fp64, fp32, tf32, fp16, bf16, fp8, fp4, int8 or int4 [default: the file's own]"""
    weight_precision: One
    """The type of the weights alone: fp32, fp16, bf16, fp8, fp4, int8, uint8, int4, int2, nf4 or q4_k_m"""
    kv_precision: One
    """The type of the key/value cache: fp32, fp16, bf16, fp8, fp4, int8 or int4"""
    attention: One
    """flash, or unfused to write out the scores"""
    channels_last: bool
    """Run convolutions in the NHWC layout"""
    prompt: One
    """Prompt tokens in each request [default: 1024]"""
    output: One
    """Tokens generated for each request [default: 256]"""
    train: bool
    """Simulate one optimizer step, with cross-entropy on the first output"""
    optimizer: One
    """adamw, adam, adam8bit, adafactor, sgd or momentum [default: adamw]"""
    lora: One
    """Freeze the weights, and train adapters of this rank"""
    master_weights: One
    """fp32 for mixed precision; none keeps weights and moments in the compute type"""
    recompute: One
    """none, selective (the scores of unfused attention) or full"""
    global_batch: One
    """Samples in one step over all replicas, accumulated over passes"""
    accumulate: One
    """The same as passes of each replica"""
    tokens: One
    """A token budget, as in 15e12 or 300B, for days and dollars"""
    tp: One
    """Tensor parallelism. Data parallelism takes the devices that are left"""
    pp: One
    """Pipeline stages"""
    cp: One
    """Context parallelism"""
    ep: One
    """Expert parallelism, over the tensor- and data-parallel ranks"""
    zero: One
    """Shard the optimizer (1), the gradients too (2), and the weights too (3)"""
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
    dim: Many
    """Bind a named dimension"""
    shape: Many
    """Bind a whole input, as in image=2x3x224x224"""
    trips: Many
    """The trip count of one loop, or of all whose count depends on data"""
    expect: Many
    """The usual size of one result, or of all, whose size depends on data"""
    fetch: Many
    """Simulate only what this node or tensor needs"""
    feed: Many
    """Start from this tensor, as if it were an input"""
    precision: One
    """The compute type: fp64, fp32, tf32, fp16, bf16, fp8, fp4, int8 or int4 [default: the file's own]"""
    weight_precision: One
    """The type of the weights alone: fp32, fp16, bf16, fp8, fp4, int8, uint8, int4, int2, nf4 or q4_k_m"""
    batch: One
    """Samples in one pass"""
    seq: One
    """Sequence length"""
    tensors: bool
    """List every tensor"""

class SweepFlags(ModuleFlags, total=False):
    vary: Many
    """Try each value of a flag, `model` or `dim.NAME`; 1..8, 8..64+8 and 1..256x2 are ranges"""
    shard: One
    """Do only the Ith of N parts, counting from 1"""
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
    fetch: Many
    """Simulate only what this node or tensor needs"""
    feed: Many
    """Start from this tensor, as if it were an input"""
    tap: Many
    """Also return this inner tensor, through a copy"""
    cluster: One
    """A device (h100-sxm), several (64xh100-sxm), host, or a cluster file [default: host]"""
    per_node: One
    """Devices in one node"""
    network: One
    """Bandwidth between nodes, for each device and direction, as in 400Gbit/s"""
    capacity: One
    """Override each device's working memory, as in 40GiB"""
    price: One
    """Override each device's price per hour"""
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
    """The compute type: fp64, fp32, tf32, fp16, bf16, fp8, fp4, int8 or int4 [default: the file's own]"""
    weight_precision: One
    """The type of the weights alone: fp32, fp16, bf16, fp8, fp4, int8, uint8, int4, int2, nf4 or q4_k_m"""
    kv_precision: One
    """The type of the key/value cache: fp32, fp16, bf16, fp8, fp4, int8 or int4"""
    attention: One
    """flash, or unfused to write out the scores"""
    channels_last: bool
    """Run convolutions in the NHWC layout"""
    prompt: One
    """Prompt tokens in each request [default: 1024]"""
    output: One
    """Tokens generated for each request [default: 256]"""
    train: bool
    """Simulate one optimizer step, with cross-entropy on the first output"""
    optimizer: One
    """adamw, adam, adam8bit, adafactor, sgd or momentum [default: adamw]"""
    lora: One
    """Freeze the weights, and train adapters of this rank"""
    master_weights: One
    """fp32 for mixed precision; none keeps weights and moments in the compute type"""
    recompute: One
    """none, selective (the scores of unfused attention) or full"""
    global_batch: One
    """Samples in one step over all replicas, accumulated over passes"""
    accumulate: One
    """The same as passes of each replica"""
    tokens: One
    """A token budget, as in 15e12 or 300B, for days and dollars"""
    tp: One
    """Tensor parallelism. Data parallelism takes the devices that are left"""
    pp: One
    """Pipeline stages"""
    cp: One
    """Context parallelism"""
    ep: One
    """Expert parallelism, over the tensor- and data-parallel ranks"""
    zero: One
    """Shard the optimizer (1), the gradients too (2), and the weights too (3)"""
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

class PlanFlags(ModuleFlags, total=False):
    objective: One
    """What to rank plans by [default: time]"""
    top: One
    """How many plans to list [default: 5]"""
    margin: One
    """The part of each device's memory that a plan must leave free [default: 5%]"""
    exhaustive: bool
    """Simulate every plan, with no pruning"""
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
    fetch: Many
    """Simulate only what this node or tensor needs"""
    feed: Many
    """Start from this tensor, as if it were an input"""
    tap: Many
    """Also return this inner tensor, through a copy"""
    per_node: One
    """Devices in one node"""
    network: One
    """Bandwidth between nodes, for each device and direction, as in 400Gbit/s"""
    capacity: One
    """Override each device's working memory, as in 40GiB"""
    price: One
    """Override each device's price per hour"""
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
    """The compute type: fp64, fp32, tf32, fp16, bf16, fp8, fp4, int8 or int4 [default: the file's own]"""
    weight_precision: One
    """The type of the weights alone: fp32, fp16, bf16, fp8, fp4, int8, uint8, int4, int2, nf4 or q4_k_m"""
    kv_precision: One
    """The type of the key/value cache: fp32, fp16, bf16, fp8, fp4, int8 or int4"""
    attention: One
    """flash, or unfused to write out the scores"""
    channels_last: bool
    """Run convolutions in the NHWC layout"""
    prompt: One
    """Prompt tokens in each request [default: 1024]"""
    output: One
    """Tokens generated for each request [default: 256]"""
    train: bool
    """Simulate one optimizer step, with cross-entropy on the first output"""
    optimizer: One
    """adamw, adam, adam8bit, adafactor, sgd or momentum [default: adamw]"""
    lora: One
    """Freeze the weights, and train adapters of this rank"""
    master_weights: One
    """fp32 for mixed precision; none keeps weights and moments in the compute type"""
    recompute: One
    """none, selective (the scores of unfused attention) or full"""
    global_batch: One
    """Samples in one step over all replicas, accumulated over passes"""
    accumulate: One
    """The same as passes of each replica"""
    tokens: One
    """A token budget, as in 15e12 or 300B, for days and dollars"""
    tp: One
    """Tensor parallelism. Data parallelism takes the devices that are left"""
    pp: One
    """Pipeline stages"""
    cp: One
    """Context parallelism"""
    ep: One
    """Expert parallelism, over the tensor- and data-parallel ranks"""
    zero: One
    """Shard the optimizer (1), the gradients too (2), and the weights too (3)"""
    virtual_stages: One
    """Chunks of the model on each stage, for an interleaved schedule"""
    sequence_parallel: bool
    """Split the sequence over the tensor-parallel ranks between blocks"""
    cluster: Many
    """A cluster to choose from, as in 64xh100-sxm; may be repeated"""
    html: One
    """Write a page that works offline"""

class ServingFlags(ModuleFlags, total=False):
    per_node: One
    """Devices in one node"""
    network: One
    """Bandwidth between nodes, for each device and direction, as in 400Gbit/s"""
    capacity: One
    """Override each device's working memory, as in 40GiB"""
    price: One
    """Override each device's price per hour"""
    runtime: One
    """The software stack: a name from `dryfit runtimes`, or a file"""
    estimator: One
    """calibrated, roofline or grappler"""
    allocator: One
    """ideal, greedy, best or caching"""
    launch_time: One
    """Host time to launch one kernel, as in 5us"""
    precision: One
    """The compute type: fp64, fp32, tf32, fp16, bf16, fp8, fp4, int8 or int4 [default: the file's own]"""
    weight_precision: One
    """The type of the weights alone: fp32, fp16, bf16, fp8, fp4, int8, uint8, int4, int2, nf4 or q4_k_m"""
    kv_precision: One
    """The type of the key/value cache: fp32, fp16, bf16, fp8, fp4, int8 or int4"""
    prompt: One
    """Prompt tokens in each request [default: 1024]"""
    output: One
    """Tokens generated for each request [default: 256]"""
    pp: One
    """Pipeline stages"""
    ep: One
    """Expert parallelism, over the tensor- and data-parallel ranks"""
    cluster: Many
    """A device (h100-sxm), several (64xh100-sxm), host, or a cluster file [default: host]"""
    tp: One
    """Tensor parallelism. The devices that are left hold more replicas"""
    concurrency: One
    """Clients that each send a request as soon as their last one ends"""
    rate: One
    """Requests a second, arriving at random (Poisson)"""
    requests: One
    """A table of `prompt,output`, and of `arrival_seconds` to replay it as it came"""
    length_spread: One
    """Draw each length evenly from this far below to this far above the given one [default: 0%]"""
    count: One
    """Requests to simulate on each replica [default: 10 for each client; 2,000 or more at a rate]"""
    seed: One
    """For the arrivals and the lengths [default: 0]"""
    first_token_limit: One
    """The longest wait for a first token, queueing included, as in 1s"""
    per_token_limit: One
    """The longest mean gap between a request's further tokens, as in 50ms"""
    percentile: One
    """The percentage of requests that must meet each limit [default: 90]"""
    step_tokens: One
    """The most tokens in one step [default: the runtime's]"""
    step_sequences: One
    """The most sequences in one step [default: the runtime's]"""
    memory_fraction: One
    """The part of each device's memory that the engine takes, as in 90% [default: the runtime's]"""
    top: One
    """How many plans to list [default: 10]"""
    html: One
    """Write a page that works offline"""
