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
    """The compute type: fp32, tf32, fp16, bf16, fp8 or int8 [default: the file's own]"""
    weight_precision: One
    """Weight-only quantization: int8, fp8, int4, nf4 or q4_k_m"""
    kv_precision: One
    """The type of the key/value cache"""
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
    precision: One
    """The compute type: fp32, tf32, fp16, bf16, fp8 or int8 [default: the file's own]"""
    weight_precision: One
    """Weight-only quantization: int8, fp8, int4, nf4 or q4_k_m"""
    tensors: bool
    """List every tensor"""
