//! One file for each tool, with what its keys mean and how a plan is written in them.

pub mod accelerate;
mod axolotl;
mod deepspeed;
mod engines;
mod hugging_face;
mod llama_cpp;
mod llama_factory;
mod megatron;
mod sglang;
mod tensorrt_llm;
pub mod torchtitan;
mod vllm;

use super::draft::{Draft, Plan};
use super::keys::Keys;
use super::reading::Reading;
use crate::error::Result;
use crate::runtime::Rule;
use crate::scenario::Settings;

/// Its texts are patterns, as [`Keys`] takes them.
#[derive(Debug)]
pub struct Tool {
    pub name: &'static str,
    pub trains: bool,
    /// The profiles that it can start.
    pub runtimes: &'static [&'static str],
    /// What starts it: a word, or two. A tool that only adds to another's settings has none.
    pub programs: &'static str,
    /// The key that its operand stands for. Without one, an option may have several values.
    pub operand: Option<&'static str>,
    /// The option that names its config file.
    pub file_option: &'static str,
    /// Keys that tell its files from those of the tools after it in [`ALL`].
    pub telling: &'static str,
    /// Keys that change no cost.
    pub harmless: &'static str,
    /// Keys that it is written with, each with the other keys that would overrule it.
    pub rivals: &'static [(&'static str, &'static str)],
    pub read: fn(&mut Reading<'_>, &Keys) -> Result<()>,
    pub write: fn(&Plan<'_>) -> Draft,
    /// What it will not start, where that is not what the runtime's profile says.
    pub refuses: fn(&Settings) -> Option<&'static [Rule]>,
}

impl PartialEq for Tool {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Tool {
    const PLAIN: Self = Self {
        name: "",
        trains: true,
        runtimes: &[],
        programs: "",
        operand: None,
        file_option: "",
        telling: "",
        harmless: "",
        rivals: &[],
        read: |_, _| Ok(()),
        write: |_| Draft::default(),
        refuses: |_| None,
    };
}

/// In the order in which they are read.
pub const ALL: &[&Tool] = &[
    &axolotl::TOOL,
    &llama_factory::TOOL,
    &megatron::TOOL,
    &torchtitan::TOOL,
    &sglang::TOOL,
    &vllm::TOOL,
    &tensorrt_llm::TOOL,
    &llama_cpp::TOOL,
    &accelerate::TOOL,
    &deepspeed::TOOL,
];

/// Keys that change no cost in any tool: logs, addresses, credentials, paths, and the numbers of learning.
pub const HARMLESS: &str = "log|log_*|*_log|*_log_*|*logging*|*_logs|*verbos*|debug|wandb*|*_wandb|*tensorboard*|\
    *mlflow*|*comet*|*swanlab*|trackio*|*otel*|otlp*|*metrics*|report_to|run_name|*telemetry|\
    host|*_host|port|*_port|*_addr|*_address|*_ip|*_url|*timeout*|ssl*|*api_key*|*_token|token|*secret*|*password*|\
    *_dir|*_folder|*revision|seed|*_seed|trust_remote_code|*tokenizer*|*chat_template*|served_model_name|\
    *learning_rate*|lr|lr_*|*_lr|*_lr_*|*warmup*|*weight_decay*|adam_beta*|adam_eps*|max_grad_norm|_*|node_rank";

pub fn of_keys(keys: &Keys) -> Option<&'static Tool> {
    ALL.iter().copied().find(|tool| keys.has(tool.telling))
}
