//! What is in a model, whatever it runs on.

use std::collections::BTreeMap;

use super::{FormatVersion, Guess, TensorReport, records};

records! {
    /// The answer of `dryfit inspect`.
    pub struct Inspection {
        /// The version of this layout.
        pub format: FormatVersion,
        /// As it was given.
        pub model: String,
        /// `tensorflow`, `onnx`, `pytorch`, `tflite`, `transformer` or `gguf`.
        pub model_format: String,
        /// Its nodes, with the body of a loop or a repeated layer counted once.
        pub node_count: u64,
        /// Tied parameters count once.
        pub parameters: u64,
        /// Those that one token uses: fewer, in a mixture of experts.
        pub active_parameters: u64,
        /// All stored tensors.
        pub weight_bytes: u64,
        /// Twice the multiply-adds of products, convolutions and attention in one pass.
        pub matmul_flops: f64,
        /// The sizes of its named dimensions.
        pub dims: BTreeMap<String, u64>,
        /// What the caller gives.
        pub inputs: Vec<NamedTensor>,
        /// What the caller gets.
        pub outputs: Vec<NamedTensor>,
        /// Work by op type, most FLOPs first.
        pub ops: Vec<WorkShare>,
        /// Work by module, in program order.
        pub modules: Vec<WorkShare>,
        /// Everything that was assumed.
        pub guesses: Vec<Guess>,
        /// What may change the whole answer, such as files that contradict each other.
        #[serde(default)]
        pub warnings: Vec<String>,
        /// With `--tensors`: every tensor, by the file's name for it.
        pub tensors: Option<BTreeMap<String, TensorReport>>,
    }

    /// An input or an output.
    pub struct NamedTensor {
        /// As the file names it.
        pub name: String,
        /// Its type and size.
        #[serde(flatten)]
        pub tensor: TensorReport,
    }

    /// The work of some nodes in one pass.
    #[derive(Default)]
    pub struct WorkShare {
        /// The op type, or the module's path.
        pub name: String,
        /// How often they run.
        pub runs: u64,
        /// The operations that they execute.
        pub flops: f64,
        /// The least that they read and write.
        pub bytes: f64,
        /// The parameters that they are the first to read.
        pub parameters: u64,
    }
}
