//! A config, read into the sizes and switches that the graph is built from.

use serde_json::Value;

use super::config::Config;
use super::family::{self, Bias, Family, Layout, Positions, Windowed};
use super::quantization::Quantization;
use crate::error::{Result, ensure, error};
use crate::graph::{DType, Func, Guesses, Labels};

pub const MOST_LAYERS: u64 = 4096;

/// What differs from one layer to the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LayerKind {
    pub window: Option<u64>,
    pub has_experts: bool,
}

/// Multi-head latent attention.
#[derive(Debug, Clone, Copy)]
pub struct Latent {
    pub query_rank: Option<u64>,
    pub kv_rank: u64,
    pub rotary_size: u64,
    pub value_size: u64,
}

/// What stands on top of the last layer.
#[derive(Debug, Clone, Copy, Default)]
pub struct Head {
    pub vocabulary: bool,
    /// A dense layer on the first token.
    pub pooler: bool,
    pub classes: Option<u64>,
}

#[derive(Debug, Clone)]
pub struct Architecture {
    pub(super) family: &'static Family,
    pub labels: Labels,
    pub(super) hidden: u64,
    pub(super) head_size: u64,
    pub(super) inner: u64,
    pub(super) expert_inner: u64,
    pub(super) shared_inner: Option<u64>,
    pub(super) vocabulary: u64,
    /// Narrower than `hidden` in a few OPT models.
    pub(super) embedding: u64,
    pub(super) token_types: Option<u64>,
    pub(super) layers: Vec<LayerKind>,
    pub(super) layout: Layout,
    pub(super) latent: Option<Latent>,
    pub(super) activation: Func,
    pub(super) biases: Vec<Bias>,
    pub(super) has_norm_weights: bool,
    pub(super) is_tied: bool,
    pub(super) is_rotary: bool,
    pub(super) attention_dropout: bool,
    pub(super) residual_dropout: bool,
    pub(super) head: Head,
    pub position_limit: Option<u64>,
    pub dtype: DType,
    pub quantization: Quantization,
    pub(super) guesses: Guesses,
}

impl Architecture {
    pub fn is_decoder(&self) -> bool {
        !self.family.encoder
    }

    pub fn layer_count(&self) -> u64 {
        self.layers.len() as u64
    }

    /// The sliding window, if any layer has one.
    pub fn window(&self) -> Option<u64> {
        self.layers.iter().find_map(|layer| layer.window)
    }

    pub fn family_name(document: &Value) -> Option<&str> {
        document["text_config"]["model_type"]
            .as_str()
            .or(document["model_type"].as_str())
    }

    pub fn default_length(&self, training: bool) -> u64 {
        match (self.is_decoder(), training) {
            (false, _) => 512,
            (true, false) => 1024,
            (true, true) => 2048,
        }
    }

    pub fn read(document: &Value) -> Result<Self> {
        let missing = || {
            error!(
                "this JSON file has no `model_type`",
                help("pass a Hugging Face config.json; a cluster file goes with --cluster")
            )
        };
        let family = family::find(Self::family_name(document).ok_or_else(missing)?)?;
        let mut guesses = Guesses::default();
        let mut defaults = family.defaults.clone();
        if document["text_config"].is_object() {
            defaults.extend(family.nested_defaults.clone());
            guesses.add(
                "text_config",
                "only the language model is simulated; the other towers of this model are left out",
            );
        }
        let given = document["text_config"]
            .as_object()
            .or(document.as_object())
            .ok_or_else(missing)?;
        let config = Config {
            given,
            defaults: &defaults,
        };
        refuse_variants(&config)?;

        let (hidden, heads) = (
            config.size(&["hidden_size", "n_embd"])?,
            config.size(&["num_attention_heads", "n_head"])?,
        );
        let latent = family.latent.then(|| read_latent(&config)).transpose()?;
        let head_size = match latent {
            Some(latent) => config.size(&["qk_nope_head_dim"])? + latent.rotary_size,
            None => config.positive(&["head_dim"])?.unwrap_or(hidden / heads),
        };
        ensure!(
            head_size > 0,
            "{heads} heads do not fit in a hidden size of {hidden}",
            help("check `num_attention_heads`")
        );
        let inner_keys = ["intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"];
        let inner = if family.gated {
            config.size(&inner_keys)?
        } else {
            config.positive(&inner_keys)?.unwrap_or(4 * hidden)
        };
        let expert_inner = config.positive(&["moe_intermediate_size"])?.unwrap_or(inner);
        let shared_experts = config
            .positive(&["n_shared_experts"])?
            .map(|count| count * expert_inner);
        let mut biases = family.biases.clone();
        for (&bias, key) in &family.bias_keys {
            biases.extend(config.flag(key, false)?.then_some(bias));
        }
        let named_type = ["torch_dtype", "dtype"]
            .iter()
            .find_map(|key| given.get(*key).and_then(Value::as_str).or(document[key].as_str()));
        let dtype = named_type
            .and_then(|name| name.parse::<DType>().ok())
            .filter(|dtype| dtype.is_float() && dtype.width() >= 2.0);
        let position_keys = ["max_position_embeddings", "n_positions"];
        Ok(Self {
            family,
            labels: read_labels(&config, family, heads)?,
            hidden,
            head_size,
            inner,
            expert_inner,
            shared_inner: shared_experts.or(config.positive(&["shared_expert_intermediate_size"])?),
            vocabulary: config.size(&["vocab_size"])?,
            embedding: config.positive(&["word_embed_proj_dim"])?.unwrap_or(hidden),
            token_types: config.positive(&["type_vocab_size"])?.filter(|_| family.encoder),
            layers: read_layers(&config, family)?,
            layout: read_layout(&config, family)?,
            latent,
            activation: match config.text(&["hidden_activation", "hidden_act", "activation_function", "activation"]) {
                Some("silu" | "swish") => Func::Silu,
                Some("relu") => Func::Relu,
                _ => Func::Gelu,
            },
            biases,
            has_norm_weights: config.flag("layer_norm_elementwise_affine", true)?,
            is_tied: config.flag(
                "tie_word_embeddings",
                document["tie_word_embeddings"].as_bool().unwrap_or(true),
            )?,
            is_rotary: family.positions == Positions::Rotary && !config.flag("alibi", false)?,
            attention_dropout: config.is_above_zero(&[
                "attention_dropout",
                "attn_pdrop",
                "attention_probs_dropout_prob",
            ]),
            residual_dropout: config.is_above_zero(&[
                "resid_pdrop",
                "hidden_dropout_prob",
                "hidden_dropout",
                "dropout",
            ]),
            head: read_head(&config, family, &mut guesses)?,
            position_limit: if family.positions == Positions::Learned {
                Some(config.size(&position_keys)?)
            } else {
                config.positive(&position_keys)?
            },
            dtype: dtype.unwrap_or(DType::Bf16),
            quantization: Quantization::read(document, &mut guesses)?,
            guesses,
        })
    }
}

/// Some models reuse a family's name for layers of their own.
fn refuse_variants(config: &Config<'_>) -> Result<()> {
    let help = "export the model as .pt2";
    ensure!(
        !config.flag("add_cross_attention", false)?,
        "cross-attention is not built from a config",
        help("{help}")
    );
    let usual_values = [
        ("feed_forward_type", &["original"][..]),
        ("attention_head_type", &["multihead"]),
        ("position_embedding_type", &["absolute", "rope", "rotary"]),
    ];
    for (key, usual) in usual_values {
        let value = config.text(&[key]).unwrap_or(usual[0]);
        ensure!(
            usual.contains(&value),
            "a `{key}` of `{value}` is not built from a config",
            help("{help}")
        );
    }
    Ok(())
}

/// Falcon-40B's first config says so only by naming its key/value heads.
fn is_new_falcon(config: &Config<'_>) -> Result<bool> {
    config.flag("new_decoder_architecture", config.get(&["n_head_kv"]).is_some())
}

fn read_latent(config: &Config<'_>) -> Result<Latent> {
    Ok(Latent {
        query_rank: config.positive(&["q_lora_rank"])?,
        kv_rank: config.size(&["kv_lora_rank"])?,
        rotary_size: config.size(&["qk_rope_head_dim"])?,
        value_size: config.size(&["v_head_dim"])?,
    })
}

fn read_labels(config: &Config<'_>, family: &Family, heads: u64) -> Result<Labels> {
    let is_multi_query = config.flag("multi_query", false)? && !is_new_falcon(config)?;
    let kv_heads = if is_multi_query {
        1
    } else {
        config
            .positive(&["num_key_value_heads", "num_kv_heads", "n_head_kv"])?
            .unwrap_or(heads)
    };
    ensure!(
        heads.is_multiple_of(kv_heads) || family.latent,
        "{heads} heads do not share {kv_heads} key/value heads evenly",
        help("check `num_key_value_heads`")
    );
    let mut labels = Labels {
        heads,
        kv_heads: if family.latent { heads } else { kv_heads },
        ..Labels::default()
    };
    if family.experts {
        labels.experts = config.size(&["num_local_experts", "num_experts", "n_routed_experts"])?;
        labels.experts_per_token = config.size(&["num_experts_per_tok"])?;
        ensure!(
            labels.experts_per_token <= labels.experts && labels.experts <= 1 << 16,
            "a token cannot choose {} of {} experts",
            labels.experts_per_token,
            labels.experts,
            help("check `num_experts_per_tok`")
        );
    }
    Ok(labels)
}

fn read_layers(config: &Config<'_>, family: &Family) -> Result<Vec<LayerKind>> {
    let count = config.size(&["num_hidden_layers", "n_layer"])?;
    ensure!(
        count <= MOST_LAYERS,
        "the model has {count} layers; the limit is {MOST_LAYERS}",
        help("check `num_hidden_layers`")
    );
    let is_enabled = family.window != Windowed::Upper || config.flag("use_sliding_window", false)?;
    let window = config
        .positive(&["sliding_window"])?
        .filter(|_| family.window != Windowed::None && is_enabled);
    let first_windowed = config.count(&["max_window_layers"])?.unwrap_or(0);
    let pattern = config
        .positive(&["sliding_window_pattern", "_sliding_window_pattern"])?
        .unwrap_or(1);
    let first_sparse = config.count(&["first_k_dense_replace"])?.unwrap_or(0);
    let sparse_step = config.positive(&["decoder_sparse_step"])?.unwrap_or(1);
    let kind = |layer: u64| {
        let slides = match (config.list("layer_types").get(layer as usize), family.window) {
            (Some(listed), _) => listed == "sliding_attention",
            (_, Windowed::Upper) => layer >= first_windowed,
            (_, Windowed::Pattern) => !(layer + 1).is_multiple_of(pattern),
            _ => true,
        };
        let is_dense = layer < first_sparse
            || !(layer + 1).is_multiple_of(sparse_step)
            || config.list("mlp_only_layers").contains(&layer.into());
        LayerKind {
            window: window.filter(|_| slides),
            has_experts: family.experts && !is_dense,
        }
    };
    Ok((0..count).map(kind).collect())
}

fn read_layout(config: &Config<'_>, family: &Family) -> Result<Layout> {
    // Falcon's newer layers are parallel too, but have two norms, which costs what the usual layout does.
    let norms = config
        .count(&["num_ln_in_parallel_attn"])?
        .unwrap_or(if is_new_falcon(config)? { 2 } else { 1 });
    Ok(match family.layout {
        _ if config.flag("parallel_attn", false)? && norms == 1 => Layout::Parallel,
        _ if !config.flag("do_layer_norm_before", true)? => Layout::Post,
        layout => layout,
    })
}

fn read_head(config: &Config<'_>, family: &Family, guesses: &mut Guesses) -> Result<Head> {
    let class = config
        .list("architectures")
        .first()
        .and_then(Value::as_str)
        .unwrap_or_default();
    let named = config
        .get(&["id2label"])
        .and_then(|(_, labels)| labels.as_object())
        .map(|labels| labels.len() as u64);
    let classes = named
        .filter(|&count| count > 0)
        .or(config.positive(&["num_labels"])?)
        .or(Some(2));
    let is = |ending: &str| class.ends_with(ending);
    let language_model = Head {
        vocabulary: true,
        ..Head::default()
    };
    Ok(match family.encoder {
        true if is("SequenceClassification") => Head {
            pooler: true,
            classes,
            ..Head::default()
        },
        true if is("TokenClassification") || is("QuestionAnswering") => Head {
            classes,
            ..Head::default()
        },
        true if is("PreTraining") => Head {
            vocabulary: true,
            pooler: true,
            classes: Some(2),
        },
        true if is("BertModel") => Head {
            pooler: true,
            ..Head::default()
        },
        true if class.is_empty() => {
            guesses.add(
                "architectures",
                "none is named, so a masked-language-model head is simulated",
            );
            language_model
        }
        _ if class.is_empty() || ["LM", "LMHeadModel", "Generation"].into_iter().any(is) => language_model,
        _ => {
            guesses.add(
                "architectures",
                format!("`{class}` is simulated with a language-model head"),
            );
            language_model
        }
    })
}
