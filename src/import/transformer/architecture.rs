//! A config, with what its family makes of it.

use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHashMap;
use serde_json::Value;

use super::config::Config;
use super::family::Families;
use super::plan::{Action, Plan};
use super::trace::{Request, trace};
use super::{Build, Media};
use crate::error::{Result, ensure, error};
use crate::graph::{DType, Guesses, Labels, Tower};
use crate::quantization::Quantization;

/// The row for a multimodal config of which only the language model is known.
const LANGUAGE_MODEL_ONLY: &str = "language_model_only";

#[derive(Debug, Clone)]
pub struct Architecture {
    configs: Arc<[Config]>,
    /// With no images, no audio and no prediction layers.
    plain: Arc<Plan>,
    other_plans: Arc<Mutex<FxHashMap<Request, Arc<Plan>>>>,
    /// Layers of different classes are never folded together.
    classes: FxHashMap<(Tower, u64), u64>,
    pub labels: Labels,
    pub position_limit: Option<u64>,
    pub dtype: DType,
    pub quantization: Quantization,
    pub(super) guesses: Guesses,
}

impl Architecture {
    pub fn read(document: &Value) -> Result<Self> {
        Self::read_with(document, &Families::default())
    }

    pub fn read_with(document: &Value, families: &Families) -> Result<Self> {
        let (Some(keys), Some(_)) = (document.as_object(), Self::family_name(document)) else {
            return Err(error!(
                "this JSON file has no `model_type`",
                help(
                    "pass a Hugging Face config.json; a cluster file goes with --cluster, and a DeepSpeed config with --from"
                )
            ));
        };
        let own_type = document["model_type"].as_str().unwrap_or_default();
        let has_language_model = document["text_config"]["model_type"]
            .as_str()
            .is_some_and(|name| name != own_type);
        let family = match families.has(own_type) || !has_language_model {
            true => families.find(own_type)?,
            false => families.find(LANGUAGE_MODEL_ONLY)?,
        };
        ensure!(
            family.definition("model").is_some(),
            "`{own_type}` is a part of other families, and no model by itself",
            help("give it `inherits = \"decoder\"` in a file for --family, or name a whole family in `model_type`")
        );
        let configs: Arc<[Config]> = Config::read_all(keys, family, families)?.into();
        let plain = Arc::new(trace(&configs, Request::default())?);
        let mut guesses = Guesses::default();
        Config::guess_unknown_keys(&configs, &mut guesses);
        let named_type = ["torch_dtype", "dtype"]
            .iter()
            .find_map(|key| document["text_config"][key].as_str().or(document[key].as_str()));
        let dtype = named_type
            .and_then(|name| name.parse::<DType>().ok())
            .filter(|dtype| dtype.is_float() && !dtype.is_narrow());
        Ok(Self {
            configs,
            other_plans: Arc::default(),
            classes: FxHashMap::default(),
            labels: plain.labels,
            position_limit: plain.position_limit,
            plain,
            dtype: dtype.unwrap_or(DType::Bf16),
            quantization: Quantization::read(document, &mut guesses)?,
            guesses,
        })
    }

    pub fn family_name(document: &Value) -> Option<&str> {
        document["model_type"]
            .as_str()
            .or(document["text_config"]["model_type"].as_str())
    }

    /// What the language model's family defines by this name, such as `hidden` or `gated`; null if nothing.
    pub fn definition(&self, name: &str) -> Value {
        self.definition_for(name, Request::default())
    }

    fn definition_for(&self, name: &str, request: Request) -> Value {
        let nested = self.configs[0].relatives.iter().find(|(key, _)| key == "text_config");
        super::trace::definition(&self.configs, nested.map_or(0, |&(_, place)| place), name, request)
    }

    /// The rows that a tower gives each request for cross-attention. They are no part of its prompt.
    pub fn encoder_tokens(&self, media: Media) -> u64 {
        let length = self.definition_for("memory_length", Request { media, predicts: false });
        length.as_u64().unwrap_or(0)
    }

    /// It generates text. An embedder or a classifier does not, whatever its layers.
    pub fn is_decoder(&self) -> bool {
        self.plain.generates
    }

    pub(super) fn reads_tokens(&self) -> bool {
        self.plain.reads_tokens
    }

    /// Of the language model, if there is one.
    pub fn layer_count(&self) -> u64 {
        self.plain.layers
    }

    /// The sliding window, if any layer has one.
    pub fn window(&self) -> Option<u64> {
        self.plain.window
    }

    /// The multi-token prediction layers that [`Build::predicts`] adds.
    pub fn prediction_layers(&self) -> u64 {
        self.plain.prediction_layers
    }

    pub fn default_length(&self, training: bool) -> u64 {
        match (self.is_decoder(), training) {
            (false, _) => self.position_limit.unwrap_or(u64::MAX).min(512),
            (true, false) => 1024,
            (true, true) => 2048,
        }
    }

    /// The tokens that images and audio add to each prompt or sample.
    pub fn media_tokens(&self, media: Media) -> Result<u64> {
        let plan = self.plan(Request { media, predicts: false })?;
        ensure!(
            plan.image_tokens.is_some() || (media.images == 0 && media.image_size.is_none()),
            "the model has no vision tower that dryfit builds",
            help("drop --images and --image-size")
        );
        ensure!(
            plan.audio_tokens.is_some() || media.audio_milliseconds == 0,
            "the model has no audio tower that dryfit builds",
            help("drop --audio")
        );
        let images = plan.image_tokens.unwrap_or(0).saturating_mul(media.images);
        Ok(images.saturating_add(plan.audio_tokens.unwrap_or(0)))
    }

    /// Whether a sequence starts with a pass through a vision or audio tower.
    pub fn reads_signal(&self, media: Media) -> Result<bool> {
        let plan = self.plan(Request { media, predicts: false })?;
        let mut steps = plan.body.steps.iter();
        Ok(steps.any(|step| matches!(step.action, Action::Signal { copies: 1.., .. })))
    }

    /// Gives layers nodes of their own where `class` tells them apart, so that they can have different types.
    pub fn distinguish_layers(&mut self, class: impl Fn(Tower, u64) -> u64) {
        for step in &self.plain.body.steps {
            if let Action::Layers(layers) = &step.action {
                let indices = (layers.first..).take(layers.order.len());
                self.classes
                    .extend(indices.map(|layer| ((layers.tower, layer), class(layers.tower, layer))));
            }
        }
    }

    pub(super) fn class_of(&self, tower: Tower, layer: u64) -> Option<u64> {
        self.classes.get(&(tower, layer)).copied()
    }

    pub(super) fn plan_for(&self, build: &Build) -> Result<Arc<Plan>> {
        self.plan(Request {
            media: build.media,
            predicts: build.predicts && self.prediction_layers() > 0,
        })
    }

    fn plan(&self, request: Request) -> Result<Arc<Plan>> {
        if request == Request::default() {
            return Ok(self.plain.clone());
        }
        let mut plans = self.other_plans.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(plan) = plans.get(&request) {
            return Ok(plan.clone());
        }
        let plan = Arc::new(trace(&self.configs, request)?);
        plans.insert(request, plan.clone());
        Ok(plan)
    }
}
