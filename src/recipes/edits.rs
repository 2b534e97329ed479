//! The keys to change in a recipe: those in which the drafts of the recipe and of the plan differ.
//!
//! The user's files are never written anew, since they have comments, tokens and keys that dryfit does not know.

use serde_json::Value;

use super::draft::{Draft, File, Pairs};
use super::keys::matches;
use super::reading::Part;
use crate::report::Edit;

fn edit(file: Option<&str>, key: &str, value: Value) -> Edit {
    Edit {
        file: file.map(str::to_owned),
        key: key.to_owned(),
        value,
        is_added: false,
    }
}

/// `has_options`: the recipe is a command line of the drafts' tool.
pub fn between(before: &Draft, after: &Draft, parts: &[Part], has_options: bool) -> Vec<Edit> {
    let mut edits = Vec::new();
    if has_options {
        edits.extend(changed(&before.options, &after.options).map(|(key, value)| edit(None, key, value.clone())));
        edits.extend(removed(&before.options, &after.options).map(|key| edit(None, key, Value::Null)));
    }
    for part in parts.iter().filter(|part| part.file.is_some()) {
        let [earlier, later] = [before, after].map(|draft| draft.files.iter().find(|file| file.tool == part.tool));
        if let Some(later) = later {
            let earlier = earlier.map(|file| file.keys.clone()).unwrap_or_default();
            edits.extend(of_file(part, &earlier, later, after));
        }
    }
    edits
}

fn changed<'a>(before: &'a Pairs, after: &'a Pairs) -> impl Iterator<Item = (&'a String, &'a Value)> {
    after.0.iter().filter(|&(key, value)| before.0.get(key) != Some(value))
}

fn removed<'a>(before: &'a Pairs, after: &'a Pairs) -> impl Iterator<Item = &'a String> {
    before.0.keys().filter(|key| !after.0.contains_key(*key))
}

fn of_file(part: &Part, before: &Pairs, file: &File, draft: &Draft) -> Vec<Edit> {
    let (name, after) = (Some(file.name.as_str()), &file.keys);
    let has = |key: &str| part.keys.iter().any(|own| own == key);
    let mut edits = Vec::new();
    for (key, value) in &after.0 {
        let names_file = draft.files.iter().any(|file| *value == *file.name);
        // A number there would contradict the recipe.
        let is_pinned = *value == "auto" && has(key);
        // The launch line has no overrides, so they move into the file.
        let must_be_set = is_pinned || part.overrides.contains(key);
        match (before.0.get(key), value) {
            (Some(earlier), _) if earlier == value && !must_be_set && (has(key) || !names_file) => {}
            (earlier, Value::Array(items)) if earlier.is_none_or(|earlier| is_within(earlier, items)) => {
                let own = earlier.and_then(Value::as_array);
                let new = items.iter().filter(|item| own.is_none_or(|own| !own.contains(item)));
                edits.push(Edit {
                    is_added: has(key),
                    ..edit(name, key, new.cloned().collect())
                });
            }
            _ => edits.push(edit(name, key, value.clone())),
        }
    }
    let touched: Vec<&str> = (edits.iter().map(|edit| edit.key.as_str()))
        .chain(removed(before, after).map(String::as_str))
        .collect();
    let rivals = part.tool.rivals.iter().filter(|(key, _)| touched.contains(key));
    let overrules =
        |own: &&String| rivals.clone().any(|(_, rivals)| matches(rivals, own)) && !after.0.contains_key(*own);
    let gone = removed(before, after).chain(part.keys.iter().filter(overrules));
    // A level goes whole, with the keys that dryfit does not write.
    let gone = crate::names::distinct(gone.map(|key| emptied_level(key, after)));
    let is_there = |key: &&str| part.keys.iter().any(|own| matches(&format!("{key}|{key}.*"), own));
    let removals: Vec<Edit> = gone
        .into_iter()
        .filter(is_there)
        .map(|key| edit(name, key, Value::Null))
        .collect();
    [edits, removals].concat()
}

fn is_within(list: &Value, items: &[Value]) -> bool {
    list.as_array()
        .is_some_and(|own| own.iter().all(|item| items.contains(item)))
}

/// The outermost level of a key that has no keys left, or else the key.
fn emptied_level<'a>(key: &'a str, left: &Pairs) -> &'a str {
    let mut levels = key.match_indices('.').map(|(end, _)| &key[..=end]);
    let emptied = levels.find(|level| left.0.keys().all(|own| !own.starts_with(level)));
    emptied.map_or(key, |level| level.trim_end_matches('.'))
}
