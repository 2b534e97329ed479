//! What a training stack may refuse, and how it shards.

use crate::names::choice;

choice! {
    /// The library behind `--zero`.
    pub enum Sharder as "way of sharding" {
        /// Its distributed optimizer scatters gradients, and gathers the weights once in a step.
        Megatron = "megatron",
        /// Likewise, and it widens its part of the gradients for the update.
        DeepSpeed = "deepspeed",
        Fsdp1 = "fsdp1",
        Fsdp2 = "fsdp2",
        /// As FSDP, but a compiler places the collectives: it gathers no layer ahead, and scatters tensor by tensor.
        Xla = "xla",
    }
}

choice! {
    /// A kind of plan that some stack refuses.
    pub enum Rule as "kind of plan" {
        TensorParallelism = "tp",
        Pipeline = "pp",
        ContextParallelism = "cp",
        ExpertParallelism = "ep",
        Sharding = "zero",
        ShardedPipeline = "sharded-pipeline",
        Interleaving = "interleaving",
        SplitBackward = "split-backward",
        DualPipe = "dualpipe",
        UnevenChunks = "uneven-chunks",
        ExpertsWithoutSequenceParallelism = "experts-without-sequence-parallel",
        QuantizedWeights = "quantized-weights",
        SplitQuantizedWeights = "split-quantized-weights",
        OffloadedWeights = "offloaded-weights",
        EarlyUpdateOfPasses = "early-update-of-passes",
        OtherVendors = "other-vendors",
        OptimizerSharding = "zero-1",
        SplitFusedKernels = "tp-with-fused-kernels",
        TensorWithExperts = "tp-with-ep",
        ShardedQuantizedPairs = "sharded-quantized-dpo",
        PartialOffload = "partial-offload",
        OffloadBeyondStage = "offload-beyond-stage",
    }
}

impl Sharder {
    /// Between passes it keeps only shards of the weights, from stage 2 on.
    pub fn is_fully_sharded(self) -> bool {
        matches!(self, Self::Fsdp1 | Self::Fsdp2 | Self::Xla)
    }
}

impl Rule {
    pub fn reason(self) -> &'static str {
        match self {
            Self::TensorParallelism => "it has no tensor parallelism",
            Self::OtherVendors => "it runs only on NVIDIA's GPUs",
            Self::Pipeline => "it has no pipeline",
            Self::ContextParallelism => "it has no context parallelism",
            Self::ExpertParallelism => "it has no expert parallelism",
            Self::Sharding => "it does not shard",
            Self::ShardedPipeline => "in a pipeline it allows only ZeRO 0 and 1",
            Self::Interleaving => "it has no interleaved schedule",
            Self::SplitBackward => "it has no schedule that splits the backward pass",
            Self::DualPipe => "it has no DualPipe",
            Self::UnevenChunks => "the layers, with or without the embedding and the loss, must fill its chunks evenly",
            Self::ExpertsWithoutSequenceParallelism => "experts with --tp need --sequence-parallel",
            Self::QuantizedWeights => "it does not train beside quantized weights",
            Self::SplitQuantizedWeights => "it does not split quantized weights by --tp, --pp or --ep",
            Self::SplitFusedKernels => "its fused kernels do not work with --tp",
            Self::TensorWithExperts => "it does not combine --tp with --ep",
            Self::ShardedQuantizedPairs => "under DPO, it shards quantized weights only through DeepSpeed",
            Self::OptimizerSharding => "it shards the optimizer alone only through DeepSpeed",
            Self::PartialOffload => {
                "FSDP offloads the weights, the gradients and the optimizer together, with --zero 2 or 3"
            }
            Self::OffloadBeyondStage => {
                "DeepSpeed offloads the optimizer from ZeRO 1, the gradients with it from 2, and the weights at 3"
            }
            Self::OffloadedWeights => "it does not keep weights on the host",
            Self::EarlyUpdateOfPasses => "an update within the backward pass allows only one pass in a step",
        }
    }
}
