//! The flags that choose the kernels within a block: their values, their defaults, and where they do not apply.

use std::fmt;
use std::str::FromStr;

use super::Settings;
use super::choices::List;
use super::defaults::refuse_given;
use super::flag::{FlagValue, Spelled};
use crate::error::{Error, Result, ensure};
use crate::import::Model;
use crate::names::{self, Choice, choice};
use crate::runtime::{Fusion, LossKind, Runtime};
use crate::transform::{LoraTarget, Module};

impl Spelled for LossKind {}
impl Spelled for Routing {}

choice! {
    /// How tokens choose their experts.
    pub enum Routing as "kind of routing" {
        Even = "even",
        Learned = "learned",
    }
}

/// What the backward pass computes again, so that it need not be saved.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Recompute {
    None,
    /// The scores of unfused attention.
    Selective,
    Modules(List<Module>),
    /// All but attention and every other product.
    Ops,
    Full,
}

impl Recompute {
    const NAMED: [(&str, Self); 4] = [
        ("none", Self::None),
        ("selective", Self::Selective),
        ("ops", Self::Ops),
        ("full", Self::Full),
    ];
}

impl FromStr for Recompute {
    type Err = Error;
    fn from_str(text: &str) -> Result<Self> {
        if let Some(&(_, mode)) = Self::NAMED.iter().find(|(name, _)| *name == names::fold(text)) {
            return Ok(mode);
        }
        text.parse().map(Self::Modules).map_err(|error: Error| {
            if text.contains(',') {
                return error;
            }
            let modules = Module::ALL.iter().map(|module| module.name());
            let known = Self::NAMED.iter().map(|&(name, _)| name).chain(modules);
            names::unknown("kind of recomputation", text, known)
        })
    }
}

impl fmt::Display for Recompute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Modules(modules) => modules.fmt(f),
            _ => f.pad(
                Self::NAMED
                    .iter()
                    .find(|(_, mode)| mode == self)
                    .map_or("", |&(name, _)| name),
            ),
        }
    }
}

impl FlagValue for Recompute {
    fn parse(text: &str) -> Result<Self> {
        text.parse()
    }
    fn text(&self) -> String {
        self.to_string()
    }
    fn schema() -> serde_json::Value {
        List::<Module>::schema_beside(&Self::NAMED.map(|(name, _)| name))
    }
}

impl Settings {
    pub(super) fn fuses_kernels(&self, runtime: &Runtime) -> bool {
        self.fused_kernels.unwrap_or(runtime.fuses_kernels())
    }

    /// A config is built with its fused kernels. In a graph file they have to be found.
    pub(super) fn fusion(&self, runtime: &Runtime, model: &Model) -> Fusion {
        match (self.fuses_kernels(runtime), runtime.fusion) {
            (false, _) => Fusion::None,
            (true, Fusion::None) if model.architecture.is_none() => Fusion::Pairs,
            (true, own) => own,
        }
    }
}

/// Refuses what does not apply, and fills in the defaults of a training run.
pub(super) fn resolve(settings: &mut Settings, model: &Model, runtime: &Runtime) -> Result<()> {
    ensure!(
        !(runtime.parity && settings.fused_kernels == Some(true)),
        "this runtime runs a graph file as it stands",
        help("drop --fused-kernels, or use --runtime graph")
    );
    if !settings.train {
        let flags = [
            ("loss", settings.loss.is_some()),
            ("lora-targets", settings.lora_targets.is_some()),
            ("lora-dropout", settings.lora_dropout.is_some()),
            ("routing", settings.routing.is_some()),
            ("multi-token", settings.multi_token.is_some()),
        ];
        return refuse_given(&flags, "is for training", "add --train, or drop the flag");
    }
    let architecture = model.architecture.as_ref();
    settings.loss.get_or_insert(runtime.usual_loss());
    settings.fused_kernels.get_or_insert(runtime.fuses_kernels());
    resolve_adapters(settings, model, runtime)?;
    ensure!(
        architecture.is_some() || !matches!(settings.recompute, Some(Recompute::Modules(_))),
        "a graph file does not say which module a node belongs to",
        help("--recompute can be none, selective, ops or full; or pass the model's config.json")
    );
    if architecture.is_some_and(|architecture| architecture.labels.experts > 0) {
        settings.routing.get_or_insert(Routing::Even);
    } else {
        let flags = [("routing", settings.routing.is_some())];
        refuse_given(&flags, "needs the config of a model with experts", "drop it")?;
    }
    if architecture.is_some_and(|architecture| architecture.prediction_layers() > 0) {
        settings.multi_token.get_or_insert(runtime.trains_prediction_layers);
    } else {
        let flags = [("multi-token", settings.multi_token == Some(true))];
        refuse_given(&flags, "needs a config with multi-token prediction layers", "drop it")?;
    }
    Ok(())
}

fn resolve_adapters(settings: &mut Settings, model: &Model, runtime: &Runtime) -> Result<()> {
    if settings.lora.is_none() {
        let flags = [
            ("lora-targets", settings.lora_targets.is_some()),
            ("lora-dropout", settings.lora_dropout.is_some()),
        ];
        return refuse_given(&flags, "needs a rank", "add --lora RANK");
    }
    let dropout = settings.lora_dropout.get_or_insert(runtime.lora_dropout);
    ensure!(
        dropout.0 < 1.0,
        "--lora-dropout would drop everything",
        help("give a share such as 0.05")
    );
    let targets = *settings
        .lora_targets
        .get_or_insert(List::default().with(LoraTarget::All));
    ensure!(
        !targets.is_empty(),
        "--lora-targets names nothing to train",
        help("choose from q, k, v, o, mlp, all, experts, head and embeddings")
    );
    let needs_parts = |target| !matches!(target, LoraTarget::All | LoraTarget::Head | LoraTarget::Embeddings);
    ensure!(
        model.architecture.is_some() || !targets.iter().any(needs_parts),
        "a graph file does not say what each of its linear layers is for",
        help("--lora-targets can have all, head and embeddings; or pass the model's config.json")
    );
    Ok(())
}
