//! How each weight is stored: as a checkpoint's config says, as a GGUF file lists it, or as a flag asks.

pub mod ggml;
mod methods;
mod patterns;
mod recipe;
mod rules;
mod scheme;
mod spellings;
#[cfg(test)]
mod tests;
mod weight;

use std::sync::Arc;

use serde_json::Value;

use self::recipe::Recipe;
use self::rules::Rules;
use self::scheme::Scheme;
pub use self::weight::{Weight, weights_of};
use crate::error::{Error, Located, Result};
use crate::graph::{DType, Graph, Guesses, Labels, Tower};

/// How one weight is kept and used.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Stored {
    pub dtype: DType,
    /// Bytes for each element, with all scales.
    pub width: f64,
    /// The type that the other operand is cast to. Without one, the weight is widened instead.
    pub products: Option<DType>,
}

/// The types that a checkpoint gives its weights.
#[derive(Debug, Clone, Default)]
enum Source {
    #[default]
    Wide,
    Rules(Arc<Rules>),
    Table(Arc<ggml::Table>),
    /// The refusal stands unless the user names a type instead.
    Unknown(Error),
}

/// What a model's files say about its weights. The three public types are the defaults of the precision flags.
#[derive(Debug, Clone, Default)]
pub struct Quantization {
    pub products: Option<DType>,
    /// The narrowest type of any weight, where it differs from the products.
    pub weights: Option<DType>,
    pub cache: Option<DType>,
    source: Source,
    model_type: Arc<str>,
    /// The heads and experts, which llama.cpp's recipes go by.
    pub labels: Labels,
    /// The bytes that the file's headers list, over those that dryfit counts.
    pub correction: Option<f64>,
}

impl Quantization {
    pub fn read(document: &Value, guesses: &mut Guesses) -> Result<Self> {
        let model_type = [&document["text_config"], document]
            .iter()
            .find_map(|config| config["model_type"].as_str())
            .unwrap_or_default();
        let mut quantization = Self {
            model_type: model_type.into(),
            ..Self::default()
        };
        let Some(section) = methods::Section::find(document) else {
            return Ok(quantization);
        };
        match section.read().at(|| format!("`{}`", section.key)) {
            Ok(method) => {
                let narrowest = method.narrowest();
                quantization.cache = method.cache;
                quantization.products = narrowest.and_then(|scheme| scheme.products);
                quantization.weights = narrowest
                    .map(|scheme| scheme.dtype)
                    .filter(|&dtype| Some(dtype) != quantization.products);
                quantization.source = Source::Rules(Arc::new(Rules::new(method, model_type, guesses)?));
            }
            Err(refusal) => quantization.source = Source::Unknown(refusal),
        }
        Ok(quantization)
    }

    pub fn is_named_in(document: &Value) -> bool {
        methods::Section::find(document).is_some()
    }

    /// Takes the types of a GGUF file, whose recipe is `name`.
    pub fn use_table(&mut self, table: ggml::Table, name: DType) {
        self.weights = Some(name);
        self.source = Source::Table(Arc::new(table));
    }

    /// The type that the checkpoint goes by.
    pub fn name(&self) -> Option<DType> {
        self.weights.or(self.products)
    }

    pub fn is_known(&self) -> bool {
        !matches!(self.source, Source::Unknown(_))
    }

    /// Whether the config names modules, so that layers may differ.
    pub fn names_modules(&self) -> bool {
        matches!(&self.source, Source::Rules(rules) if rules.names_modules())
    }

    /// A number for each layer of `graph`, which differs where their types do.
    pub fn layer_classes(&self, graph: &Graph, guesses: &mut Guesses) -> impl Fn(Tower, u64) -> u64 + use<> {
        let classes = match &self.source {
            Source::Rules(rules) => rules.layer_classes(graph, guesses),
            _ => Default::default(),
        };
        move |tower, layer| classes.get(&(tower, layer)).copied().unwrap_or_default()
    }

    /// Whether weights of this type are the checkpoint's own. Plain `fp4` names either of its scaled formats.
    pub fn is_own(&self, weights: Option<DType>) -> bool {
        weights == self.name() || (weights == Some(DType::Fp4) && weights == self.name().map(DType::unscaled))
    }
}

enum Chooser<'a> {
    Unchanged,
    Uniform(Scheme),
    Rules(&'a Rules),
    Recipe(Recipe),
    Table(&'a ggml::Table),
}

/// Chooses the type of each weight of one graph.
pub struct WeightTypes<'a> {
    chooser: Chooser<'a>,
    products: Option<DType>,
    /// Each weight is multiplied in the type that its own scheme names.
    has_own_products: bool,
    correction: Option<f64>,
}

impl<'a> WeightTypes<'a> {
    /// The checkpoint's types hold as long as `weights` is the type that it goes by.
    pub fn new(
        graph: &Graph,
        checkpoint: Option<&'a Quantization>,
        weights: Option<DType>,
        products: Option<DType>,
        guesses: &mut Guesses,
    ) -> Result<Self> {
        let own = checkpoint.filter(|checkpoint| checkpoint.is_own(weights));
        let chooser = match (own.map(|own| &own.source), weights) {
            (Some(Source::Unknown(refusal)), _) => return Err(refusal.clone()),
            (Some(Source::Rules(rules)), _) => Chooser::Rules(rules),
            (Some(Source::Table(table)), _) => Chooser::Table(table),
            (_, None) => Chooser::Unchanged,
            (_, Some(dtype)) => match checkpoint {
                Some(checkpoint) if dtype.is_ggml() => {
                    Chooser::Recipe(Recipe::new(dtype, graph, &checkpoint.model_type, &checkpoint.labels))
                }
                _ => Chooser::Uniform(Scheme::for_flag(dtype, guesses)),
            },
        };
        let unscaled = |dtype: Option<DType>| dtype.map(DType::unscaled);
        if let Some(narrow) = own.and_then(|own| own.products).filter(|_| products.is_none()) {
            let message =
                format!("the checkpoint's products are in {narrow}, but run here in 16 bits on widened weights");
            guesses.add("precision", message);
        }
        Ok(Self {
            chooser,
            products,
            has_own_products: own.is_some_and(|own| unscaled(own.products) == unscaled(products)),
            correction: own.and_then(|own| own.correction),
        })
    }

    pub fn changes_nothing(&self) -> bool {
        matches!(self.chooser, Chooser::Unchanged) && self.products.is_none() && self.correction.is_none()
    }

    /// `None` leaves the weight as it is.
    pub fn of(&self, weight: &Weight<'_>) -> Option<Stored> {
        let mut stored = match &self.chooser {
            Chooser::Unchanged => weight.is_inner_matrix().then(|| weight.as_it_is()),
            // llama.cpp alone quantizes the vocabulary too.
            Chooser::Uniform(scheme) => scheme
                .store(weight)
                .filter(|_| weight.is_inner_matrix() || scheme.dtype.is_ggml()),
            Chooser::Rules(rules) => rules.store(weight),
            Chooser::Recipe(recipe) => recipe.store(weight),
            Chooser::Table(table) => table.store(weight),
        };
        if let Some(stored) = stored.as_mut().filter(|_| !self.has_own_products) {
            stored.products = self.products.filter(|_| weight.is_inner_matrix());
        }
        let Some(correction) = self.correction else {
            return stored;
        };
        let stored = stored.unwrap_or(weight.as_it_is());
        Some(Stored {
            width: stored.width * correction,
            ..stored
        })
    }
}
