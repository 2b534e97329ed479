"""The results, whose attributes are their JSON keys. Written by python/tools/write_types.py; do not edit."""

from __future__ import annotations

from typing import Any

from ._record import Record, Result


class AreaReport(Record):
    """One memory area, such as flash."""

    name: str
    """As in the cluster file."""
    capacity_bytes: int | None
    """Unknown capacity rejects nothing."""
    required_bytes: int
    """What it must hold."""
    tensors: list[LiveTensor]
    """The largest tensors in it."""


class Budget(Record):
    """A whole training run."""

    tokens: int
    """Over all epochs."""
    steps: int
    """Optimizer steps."""
    days: float
    """With no evaluations, and with restarts and checkpoints only where there is a `goodput`."""
    low_days: float
    """The lower end of a 90% interval on that."""
    high_days: float
    """Its upper end."""
    device_hours: float
    """Over all devices."""
    dollars: float | None
    """Where the price is known."""
    low_dollars: float | None
    """The lower end of a 90% interval on that."""
    high_dollars: float | None
    """Its upper end."""
    goodput: float | None
    """With `--mtbf` or `--storage`: the part of the time that goes to steps which are kept."""
    checkpoint_bytes: int | None
    """With those: the trained weights and the optimizer's state."""


class ChainReport(Record):
    """A run of ops that one worker launches together."""

    nodes: list[str]
    """In order."""
    submitted_seconds: float
    """When it was submitted to its pool."""
    pool_wait_seconds: float
    """From submission until a worker takes it."""
    run_seconds: float
    """The worker's time: only launches, on a GPU."""
    to_scheduled_seconds: float | None
    """From submission until all its ops are launched. Absent on a CPU."""
    to_succeeded_seconds: float
    """From submission until all its ops have ended."""


class DeviceReport(Record):
    """The memory of one device, or of each device of one pipeline stage."""

    name: str
    """As in the catalogue or the cluster file."""
    count: int
    """How many devices do this same work."""
    stage: int | None
    """Its place in a pipeline, from 0."""
    fits: bool
    """Whether it has room, in every area."""
    capacity_bytes: int | None
    """Unknown capacity rejects nothing."""
    peak_bytes: int
    """The most bytes of tensors alive at once in working memory."""
    allocated_bytes: int
    """The most that the allocator had handed out, with its rounding."""
    reserved_bytes: int
    """What the allocator takes to hold them: its arena, or its cached segments."""
    required_bytes: int
    """That, plus the driver's and the runtime's own. This is held against the capacity."""
    required_low_bytes: int
    """The lower end of a 90% interval on that."""
    required_high_bytes: int
    """Its upper end."""
    excess_bytes: int
    """By how much the requirement exceeds the capacity."""
    memory: MemorySplit
    """The peak by kind."""
    peak_node: str | None
    """The node that is running at the peak."""
    peak_tensors: list[LiveTensor]
    """The largest tensors alive there."""
    areas: list[AreaReport]
    """Memory beside the working one."""


class Edit(Record):
    """One key of a recipe that has to change."""

    file: str | None
    """The file that has it. Absent for an option of a command line."""
    key: str
    """With a dot between its levels."""
    value: Any
    """Its new value. Null removes it."""
    is_added: bool
    """The value is items to add to a list."""


class Failure(Record):
    """A post-mortem."""

    cause: str
    """Why the run stopped."""
    node: str
    """The node that failed."""
    device: str
    """Its device."""
    stream: str
    """Its stream."""
    phase: str
    """Its part of the step."""
    iteration: int
    """From 0."""
    failed_seconds: float
    """When it failed, from the start of the first iteration."""
    ended_seconds: float
    """When the work under way had drained."""
    live_tensors: list[LiveTensor]
    """The largest tensors alive at the failure."""


class Fix(Record):
    """A change that makes a rejected plan fit."""

    change: str
    """The change, in words."""
    args: list[str]
    """The complete arguments of `dryfit run`."""
    launch: Launch | None
    """With `--launch` or a recipe: what starts the changed plan."""
    step_seconds: float
    """The step after the change."""
    samples_per_second: float | None
    """The rate after the change, which is comparable when the batch differs."""
    tokens_per_second: float | None
    """The same in tokens, which is comparable when the length differs too."""
    dollars_per_hour: float | None
    """The rent after the change."""
    required_bytes: int
    """What the fullest device then requires."""
    capacity_bytes: int | None
    """What it has."""
    close_call: bool
    """It might still not fit."""


class Guess(Record):
    """Something that dryfit assumed because nobody told it."""

    subject: str
    """What the guess is about: a flag, a dimension, an op type or a device."""
    message: str
    """What was assumed, and how to replace the assumption."""
    moves: Influence | None
    """How far that moves the answer, where this is known."""


class Influence(Record):
    """How far a guess moves an answer."""

    figure: str
    """What it moves."""
    percent: int
    """Nine times in ten, by no more than this."""


class Inspection(Result):
    """The answer of `dryfit inspect`."""

    format: int
    """The version of this layout."""
    model: str
    """As it was given."""
    model_format: str
    """`tensorflow`, `onnx`, `pytorch`, `tflite`, `transformer` or `gguf`."""
    node_count: int
    """Its nodes, with the body of a loop or a repeated layer counted once."""
    parameters: int
    """Tied parameters count once."""
    active_parameters: int
    """Those that one token uses: fewer, in a mixture of experts."""
    weight_bytes: int
    """All stored tensors."""
    matmul_flops: float
    """Twice the multiply-adds of products, convolutions and attention in one pass."""
    dims: dict[str, int]
    """The sizes of its named dimensions."""
    inputs: list[NamedTensor]
    """What the caller gives."""
    outputs: list[NamedTensor]
    """What the caller gets."""
    ops: list[WorkShare]
    """Work by op type, most FLOPs first."""
    modules: list[WorkShare]
    """Work by module, in program order."""
    guesses: list[Guess]
    """Everything that was assumed."""
    warnings: list[str]
    """What may change the whole answer, such as files that contradict each other."""
    tensors: dict[str, TensorReport] | None
    """With `--tensors`: every tensor, by the file's name for it."""


class Iteration(Record):
    """One iteration from cold."""

    seconds: float
    """Its length, with any compilation."""


class Largest(Record):
    """The result of searching for a size."""

    flag: str
    """`batch` or `seq`."""
    size: int
    """The largest that fits, or the smallest there is when none does."""
    limit: str
    """Why it is no larger."""


class Latency(Record):
    """The distribution of one latency over the requests."""

    mean_seconds: float
    """The mean."""
    p50_seconds: float
    """The median."""
    p90_seconds: float
    """Nine in ten requests are this fast."""
    p99_seconds: float
    """99 in 100 are."""
    percentiles_seconds: list[float]
    """All 101 percentiles, from the fastest request to the slowest."""


class Launch(Record):
    """The command and the files that start a plan."""

    tool: str
    """The program that they are for."""
    command: list[str]
    """Its words, without any quoting."""
    prefill_command: list[str] | None
    """Where prompts have a pool of their own: the command for that pool."""
    files: dict[str, str]
    """New files that the command names: the text of each, by its name."""
    edits: list[Edit]
    """With a recipe: what to change in it, before its files are used."""
    differences: list[str]
    """Each setting that the tool cannot be told, so that it would not run quite the plan that was simulated."""
    notes: list[str]
    """What is left to do."""


class Limit(Record):
    """A latency held against its limit."""

    latency: str
    """`first_token` or `per_token`."""
    percentile: float
    """The percentage of requests that must meet it."""
    limit_seconds: float
    """As given."""
    seconds: float
    """The latency at that percentile."""
    is_met: bool
    """It is within the limit."""


class LiveTensor(Record):
    """A tensor that is alive at some moment."""

    name: str
    """As the file names it."""
    bytes: int
    """Of all its copies together."""
    copies: int
    """More than one for repeated layers and micro-batches in flight."""
    kind: str
    """What it is for."""
    producer: str
    """The node that makes it."""
    last_reader: str | None
    """The last node that reads it."""


class MemorySplit(Record):
    """The parts of a peak, which add up to it."""

    weights_bytes: int
    """Parameters and other stored tensors."""
    gradients_bytes: int
    """Gradients of parameters."""
    optimizer_bytes: int
    """Moments, master weights and the update's temporaries."""
    activations_bytes: int
    """Inputs, results and their gradients."""
    kv_cache_bytes: int
    """Keys and values kept for generation."""
    other_bytes: int
    """Recurrent state, scratch space and communication buffers."""


class MergeReport(Record):
    """An element-wise op that could write over an input."""

    node: str
    """The op."""
    input: str
    """The input."""
    refused: str | None
    """Why it may not; absent when it does."""


class NamedTensor(Record):
    """An input or an output."""

    name: str
    """As the file names it."""
    dtype: str
    """The type of its elements."""
    shape: list[int]
    """Its sizes."""
    bytes: int
    """Its size in memory."""
    dynamic: bool
    """The shape depends on data, and is an upper bound."""


class NearestPlan(Record):
    """The plan that needs the least of its devices' memory."""

    args: list[str]
    """The complete arguments of `dryfit run`."""
    required_bytes: int
    """What its fullest device requires at least."""
    capacity_bytes: int | None
    """What that device has."""


class NodeReport(Record):
    """One node's run."""

    name: str
    """As in the file; a pass that adds nodes extends the name of their origin."""
    op: str
    """As the file names it."""
    device: str
    """Where it runs."""
    stream: str
    """The stream or link that it occupies."""
    phase: str
    """Its part of the step."""
    runs: int
    """How often it runs in a step."""
    start_seconds: float
    """The start of its first run."""
    seconds: float
    """The length of one run."""
    compute_seconds: float
    """What its arithmetic alone would take."""
    memory_seconds: float
    """What its traffic alone would take."""
    flops: float
    """Operations in one run."""
    bytes: int
    """Traffic in one run."""
    outputs: list[TensorReport]
    """Its results."""
    fused: list[str]
    """The file's nodes that were fused into it."""


class OpTime(Record):
    """The time of one node, or of all nodes of one op type."""

    name: str
    """The node's name, or the op type."""
    op: str
    """The op, as the file names it."""
    runs: int
    """How often it runs in a step."""
    seconds: float
    """Over all those runs."""
    share: float
    """Its share of the time of all nodes."""
    flops: float
    """Operations over all those runs."""
    bytes: float
    """Traffic over all those runs."""
    bound: str
    """What limits most of its time."""
    efficiency: float | None
    """The data sheet's best time over its own: 1 is the hardware's limit. Absent for communication."""


class PromptPool(Record):
    """Replicas that only read prompts, and send each one's cache to those that decode."""

    replicas: int
    """Copies of the model."""
    capacity_requests_per_second: float
    """The most prompts that they can read and send."""
    decoding_capacity_requests_per_second: float
    """The most requests that the other pool can decode. The lower of the two limits the service."""
    transfer_seconds: float
    """To send the cache of a mean prompt."""
    memory: ServingMemory
    """Of their device where the cache is tightest."""


class RankedPlan(Record):
    """A plan that fits."""

    args: list[str]
    """The complete arguments of `dryfit run`."""
    behind: float
    """By what share it is worse than the best."""
    near_tie: bool
    """It is within 3% of the best, which is closer than predictions can tell apart."""
    report: Report
    """Its figures."""


class RejectedDevice(Record):
    """A device or cluster on which a search found no plan."""

    cluster: str
    """As it was given to the search."""
    reason: str
    """Why its best layout fails."""


class Report(Result):
    """Everything that one simulated run shows."""

    format: int
    """The version of this layout."""
    scenario: dict[str, Any]
    """The model and every setting as resolved, defaults included, under its flag's name."""
    fits: bool
    """No device or host needs more memory than it has."""
    close_call: bool
    """Some capacity lies within the interval of its requirement, so that verdict could go either way."""
    evidence: str
    """Whether runs like this one were measured."""
    launchable: bool
    """The stack would start this plan. If not, a warning names its rule."""
    largest: Largest | None
    """With `--batch max` or `--seq max`: what the search found."""
    step_seconds: float
    """A pass, an optimizer step, or a whole generated batch, in the steady state. Given even when it does not fit."""
    step_low_seconds: float
    """The lower end of a 90% interval on the step."""
    step_high_seconds: float
    """The upper end of that interval."""
    first_token_seconds: float | None
    """When generating: the time to process the prompts."""
    first_token_low_seconds: float | None
    """The lower end of a 90% interval on that."""
    first_token_high_seconds: float | None
    """Its upper end."""
    per_token_seconds: float | None
    """When generating: the mean time of each further token."""
    per_token_low_seconds: float | None
    """The lower end of a 90% interval on that."""
    per_token_high_seconds: float | None
    """Its upper end."""
    time: TimeSplit
    """What the step is spent on."""
    bound: str
    """What takes the largest share of the step."""
    parameters: int
    """The model's parameters."""
    matmul_flops: float
    """Twice the multiply-adds of products, convolutions and attention in one step, over the whole cluster."""
    utilization: float | None
    """Model FLOPs utilization: `matmul_flops`, less masked attention, over what the cluster's peak does in a step."""
    samples_per_second: float | None
    """Over the whole cluster, where the batch is known."""
    tokens_per_second: float | None
    """Tokens trained on or generated, over the whole cluster."""
    dollars_per_hour: float | None
    """The rent of the whole cluster, where its price is known."""
    dollars_per_step: float | None
    """The rent for one step."""
    low_dollars_per_step: float | None
    """The lower end of a 90% interval on that. It is wider than the step's where a price is guessed."""
    high_dollars_per_step: float | None
    """Its upper end."""
    budget: Budget | None
    """With `--tokens` or `--samples`: the whole training run."""
    devices: list[DeviceReport]
    """One entry for each distinct device or pipeline stage, first stage first."""
    layers_by_chunk: list[int] | None
    """In a pipeline that trains a config: the layers of each chunk, in the model's order."""
    hosts: list[DeviceReport]
    """Where anything is offloaded: the machines that the devices of each stage sit in."""
    fixes: list[Fix]
    """When it does not fit: small changes that were simulated, and do."""
    launch: Launch | None
    """With `--launch`: what starts this plan."""
    ops: list[OpTime]
    """Time by op type, costliest first."""
    costliest: list[OpTime]
    """The costliest nodes."""
    merges: list[MergeReport] | None
    """With `--nodes`: each element-wise op that works in place, or why it may not."""
    chains: list[ChainReport] | None
    """With `--nodes`, where the runtime has chains."""
    iterations: list[Iteration] | None
    """With `--iterations`: those that completed."""
    end_of_input: bool
    """The rows of `--inputs` ran out before the iterations did."""
    failure: Failure | None
    """Where the run stopped, if it was made to fail or ran out of memory."""
    guesses: list[Guess]
    """Everything that was assumed."""
    warnings: list[str]
    """Settings that were honoured but look like mistakes."""
    nodes: list[NodeReport] | None
    """With `--nodes`: every node, in the order of dispatch. The body of a loop or a repeated layer is listed once."""


class SearchReport(Result):
    """The best plans, and how they were found."""

    format: int
    """The version of this layout."""
    objective: str
    """What the plans are ranked by."""
    per_sample: bool
    """No global batch was given, so the plans are ranked by time or rent for each sample."""
    memory_margin: float
    """The share of each device's memory that every listed plan leaves free."""
    candidates: int
    """The plans that can be built."""
    evaluated: int
    """Those whose step was simulated. Bounds on time and memory ruled out the others."""
    interrupted: bool
    """The search was stopped, so a better plan may exist."""
    nearest: NearestPlan | None
    """When no plan has room: the one that comes nearest."""
    plans: list[RankedPlan]
    """Best first."""
    best_measured: RankedPlan | None
    """The best that is like measured runs, where the winner is not, and leads it by less than its own interval."""
    other_clusters: list[RankedPlan]
    """The best plan of each cluster that has none among those."""
    rejected: list[RejectedDevice]
    """Of several clusters, those on which no plan fits."""


class ServingMemory(Record):
    """How an engine divides one device's memory."""

    allowed_bytes: int | None
    """What the engine's rule lets the device hold, cache included. Unknown capacity limits nothing."""
    required_bytes: int
    """Everything but the cache: weights, the largest step's activations, the driver's and the runtime's own."""
    weights_bytes: int
    """The weights among that."""
    cache_bytes: int | None
    """What is left for keys and values."""
    peak_cache_bytes: int
    """The most of it that the load used."""
    longest_request_tokens: int | None
    """The prompt and output of the longest request that the cache holds."""


class ServingPlan(Record):
    """One way to serve a load."""

    args: list[str]
    """The arguments for which `dryfit serving` gives this report."""
    report: ServingReport
    """What it does and costs."""


class ServingPlans(Result):
    """The answer of a search for the cheapest way to serve a load."""

    format: int
    """The version of this layout."""
    model: str
    """As the user named it."""
    load: str
    """The load, in words."""
    evaluated: int
    """The deployments that were simulated."""
    interrupted: bool
    """The search was stopped, so a cheaper plan may exist."""
    plans: list[ServingPlan]
    """Cheapest first. Each is a layout with the fewest replicas that meet the limits."""
    best_measured: ServingPlan | None
    """The cheapest plan like measured runs, where the first is not, and leads it by less than its interval."""
    rejected: list[RejectedDevice]
    """The devices on which no layout does."""


class ServingReport(Result):
    """What a server makes of a load."""

    format: int
    """The version of this layout."""
    scenario: dict[str, Any]
    """The model and every setting as resolved, under its flag's name."""
    load: str
    """The load, in words."""
    fits: bool
    """The model leaves room for a cache. If not, nothing is served, and there are no latencies."""
    close_call: bool
    """Whether one request finds room could go either way."""
    evidence: str
    """Whether servers like this one were measured."""
    launchable: bool
    """The engine would start with these settings. If not, a warning names the rule."""
    overloaded: bool
    """Requests come faster than they can be served. The latencies then only tell how far the queue had grown."""
    meets_limits: bool
    """It fits, is not overloaded, and meets every limit that was given."""
    limits: list[Limit]
    """Each limit that was given."""
    first_token: Latency | None
    """From sending a request to its first token, queueing included (TTFT)."""
    per_token: Latency | None
    """Each request's mean gap between tokens after its first (TPOT). It includes time spent on others' prompts."""
    whole_request: Latency | None
    """From sending a request to its last token."""
    step_low_ratio: float
    """Nine in ten real engines' steps take from this many times the simulated ones…"""
    step_high_ratio: float
    """…to this many. Near the capacity, queueing magnifies the difference."""
    first_token_low_ratio: float
    """Likewise, their mean first tokens take from this many times as long…"""
    first_token_high_ratio: float
    """…to this many."""
    requests_per_second: float
    """Served, by all replicas."""
    capacity_requests_per_second: float
    """The most that they could serve, whatever the latency."""
    output_tokens_per_second: float
    """Generated, by all replicas."""
    dollars_per_hour: float | None
    """The rent of the whole cluster, where its price is known."""
    dollars_per_million_tokens: float | None
    """The rent over the prompt and output tokens together, at this load."""
    dollars_per_million_output_tokens: float | None
    """The rent over the output tokens alone."""
    dollars_per_million_requests: float | None
    """The rent over the requests."""
    cost_low_ratio: float
    """Nine in ten real costs of that work lie from this many times these…"""
    cost_high_ratio: float
    """…to this many. At a given rate only a guessed price moves them, and else the speed too."""
    devices: int
    """In all pools."""
    replicas: int
    """Copies of the model, in the decode pool."""
    prefill: PromptPool | None
    """The prefill pool, if there is one."""
    cache_hit_rate: float | None
    """Where requests share text: the share of the prompts' tokens that was found in a cache."""
    mean_batch: float
    """The sequences in a step, on average over the busy time."""
    preemptions_per_request: float
    """How often a request had to give up its cache and compute it again."""
    simulated_requests: int
    """The requests that were simulated. Replicas with the same load are simulated once."""
    memory: ServingMemory
    """Of the device where the cache is tightest."""
    launch: Launch | None
    """With `--launch`: what starts each server."""
    guesses: list[Guess]
    """Everything that was assumed."""
    warnings: list[str]
    """Settings that were honoured but look like mistakes."""


class SweepReport(Result):
    """Every combination of a [`Sweep`](crate::Sweep), or of one shard of it."""

    format: int
    """The version of this layout."""
    varied: list[str]
    """What differs between the results: each varied flag, and then any size that was given as `max`."""
    combinations: int
    """In the whole sweep, over all shards."""
    interrupted: bool
    """The sweep was stopped, and has only the combinations that were done by then."""
    results: list[SweepResult]
    """With the last varied flag changing fastest."""


class SweepResult(Record):
    """One combination."""

    index: int
    """Its place in the whole sweep, from 0."""
    values: list[str]
    """Its value for each of [`SweepReport::varied`], with `max` replaced by the size that was found."""
    args: list[str]
    """The complete arguments of `dryfit run`, or for a server of `dryfit serving`."""
    group: int
    """Results of one group, counted from 0, do the same work: they have one model, length and kind of step."""
    frontier: bool
    """It works, and no other result of its group that does is as good in both time and cost and better in one. To
    work, it fits, its stack would start it, and a server meets its limits. Time is the step, or in training the
    time for each sample, or a server's time per token. Cost is the rent for each sample or request.
    """
    report: Report | None
    """Absent when the combination is impossible. It has no fixes."""
    error: str | None
    """Why the combination is impossible."""


class TensorReport(Record):
    """The type and size of a tensor."""

    dtype: str
    """The type of its elements."""
    shape: list[int]
    """Its sizes."""
    bytes: int
    """Its size in memory."""
    dynamic: bool
    """The shape depends on data, and is an upper bound."""


class TimeSplit(Record):
    """The parts of a step, which add up to it. Only exposed time counts."""

    compute_seconds: float
    """A kernel is running."""
    communication_seconds: float
    """Kernels wait for a transfer or a collective."""
    bubble_seconds: float
    """The busiest pipeline stage waits for another."""
    host_seconds: float
    """Kernels wait for the host."""


class WorkShare(Record):
    """The work of some nodes in one pass."""

    name: str
    """The op type, or the module's path."""
    runs: int
    """How often they run."""
    flops: float
    """The operations that they execute."""
    bytes: float
    """The least that they read and write."""
    parameters: int
    """The parameters that they are the first to read."""
