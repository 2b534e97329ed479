//! A config file, in YAML, JSON or TOML. No error quotes the file, which may hold tokens.

use std::rc::Rc;

use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy};

use super::keys::{Keys, Origin};
use crate::error::{Located, Result, ensure, error};
use crate::files::JSON_HELP;

const MOST_BYTES: usize = 1 << 20;
/// With its aliases expanded.
const MOST_NODES: usize = 50_000;
const YAML_HELP: &str = "mend it there: indent with spaces, put a space after each `:`, and quote text that has `: `";

pub fn keys(name: &str, text: &str) -> Result<Keys> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ");
    let document = parse(name, &text).at(|| name)?;
    let origin = Rc::new(Origin {
        name: name.to_owned(),
        text: Some(text),
    });
    let mut keys = Keys::default();
    keys.add(&origin, "", document);
    Ok(keys)
}

fn parse(name: &str, text: &str) -> Result<Value> {
    ensure!(
        text.len() <= MOST_BYTES,
        "this is too large for a config",
        help("name the tool's own config file, of at most 1 MiB")
    );
    let name = name.to_lowercase();
    let document = if name.ends_with(".toml") {
        toml::from_str(text).map_err(|cause| {
            let before = text.bytes().take(cause.span().map_or(0, |span| span.start));
            let line = before.filter(|&byte| byte == b'\n').count() + 1;
            error!(
                "this is not valid TOML",
                help("write `key = value`, with text in quotes")
            )
            .at(format!("line {line}"))
        })?
    } else if name.ends_with(".json") {
        serde_json::from_str(text).map_err(|cause| error!("this is not valid JSON: {cause}", help("{JSON_HELP}")))?
    } else {
        yaml(text)?
    };
    ensure!(
        document.as_object().is_some_and(|keys| !keys.is_empty()),
        "the file has no keys",
        help("write each setting as `key: value`")
    );
    Ok(document)
}

fn yaml(text: &str) -> Result<Value> {
    let mut options = serde_saphyr::Options::default();
    // As PyYAML, with which the tools read it.
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    options.non_finite_float_policy = NonFiniteFloatPolicy::AsString;
    options.with_snippet = false;
    options.alias_limits.max_total_replayed_events = MOST_NODES;
    if let Some(budget) = &mut options.budget {
        budget.max_nodes = MOST_NODES;
        budget.max_total_scalar_bytes = 4 * MOST_BYTES;
    }
    serde_saphyr::from_str_with_options(text, options).map_err(|cause| {
        let words = cause.to_string().to_lowercase();
        let error = if ["budget", "limit"].iter().any(|word| words.contains(word)) {
            error!("this YAML nests or expands too far", help("write its aliases out"))
        } else {
            error!("this is not valid YAML", help("{YAML_HELP}"))
        };
        match cause.location() {
            Some(place) => error.at(format!("line {}, column {}", place.line(), place.column())),
            None => error,
        }
    })
}
