//! The keys of a config, or the options of a command line, as one flat list that remembers which were read.
//!
//! Names are in `snake_case`, with dots between levels. They are asked for by patterns: `|` separates spellings, and
//! `*` stands for any text. A value is shown only in an error about a key that was asked for, so that tokens never are.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;

use serde_json::Value;

use crate::error::{Error, Result, error};
use crate::names;

const LONGEST_NAME: usize = 120;
const MOST_COUNT: f64 = (1u64 << 48) as f64;

/// Where keys were written.
#[derive(Debug)]
pub struct Origin {
    pub name: String,
    /// A command line has none.
    pub text: Option<String>,
}

impl Origin {
    /// Where the files that it names are looked for first.
    pub fn folder(&self) -> &Path {
        let file = self.text.as_ref().map(|_| Path::new(&self.name));
        file.and_then(Path::parent).unwrap_or(Path::new(""))
    }
}

#[derive(Debug, Clone)]
pub struct Entry {
    name: String,
    /// As it was written.
    pub spelled: String,
    pub value: Value,
    pub origin: Rc<Origin>,
    is_read: Cell<bool>,
}

impl Entry {
    pub fn place(&self) -> String {
        let last = self.spelled.rsplit('.').next().unwrap_or_default();
        let starts_it = |line: &str| {
            let rest = line.trim_start_matches([' ', '\t', '"', '{']).strip_prefix(last);
            rest.is_some_and(|rest| rest.trim_start_matches(['"', ' ']).starts_with([':', '=']))
        };
        let line = self
            .origin
            .text
            .iter()
            .find_map(|text| text.lines().position(starts_it));
        let line = line.map(|index| format!(", line {}", index + 1)).unwrap_or_default();
        format!("{}{line}, `{}`", self.origin.name, self.spelled)
    }

    pub fn text(&self) -> String {
        text_of(&self.value)
    }

    pub fn unfit(&self, wanted: &str) -> Error {
        let text = redacted(&self.text());
        let error = match &self.value {
            _ if text.contains('$') => error!("variables are not expanded", help("write {wanted} in its place")),
            Value::Array(_) => error!("it is a list", help("give {wanted}")),
            _ => error!("it is `{text:.40}`", help("give {wanted}")),
        };
        error.at(self.place())
    }

    fn is_given(&self) -> bool {
        !self.value.is_null() && !["", "auto", "None"].contains(&&*self.text())
    }

    /// It asks for something.
    fn is_on(&self) -> bool {
        match &self.value {
            Value::Array(items) => !items.is_empty(),
            Value::Object(_) => false,
            _ => !["", "0", "0.0", "false", "none", "no", "null", "auto"].contains(&&*self.text().to_lowercase()),
        }
    }
}

/// Without what looks like a token. A slip of indentation can fold one into the value of a key that is shown.
pub fn redacted(text: &str) -> String {
    let is_token = |word: &str| {
        let rest = ["hf_", "sk-", "ghp_"]
            .iter()
            .find_map(|prefix| word.strip_prefix(prefix));
        rest.is_some_and(|rest| rest.len() >= 6 && (rest.len() >= 20 || rest.contains(char::is_uppercase)))
    };
    let is_separator = |next: char| !next.is_ascii_alphanumeric() && !"_-".contains(next);
    let piece = |piece: &str| {
        let word = piece.trim_end_matches(is_separator);
        format!("{}{}", if is_token(word) { "***" } else { word }, &piece[word.len()..])
    };
    text.split_inclusive(is_separator).map(piece).collect()
}

fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

pub fn matches(patterns: &str, name: &str) -> bool {
    patterns.split('|').any(|pattern| {
        let mut pieces = pattern.trim().split('*');
        let Some(mut rest) = pieces.next().and_then(|first| name.strip_prefix(first)) else {
            return false;
        };
        let Some(last) = pieces.next_back() else {
            return rest.is_empty();
        };
        pieces.all(|piece| rest.split_once(piece).map(|(_, after)| rest = after).is_some()) && rest.ends_with(last)
    })
}

#[derive(Debug, Clone, Default)]
pub struct Keys(Vec<Entry>);

impl Keys {
    /// An object adds one key for each of its leaves.
    pub fn add(&mut self, origin: &Rc<Origin>, spelled: &str, value: Value) {
        match value {
            Value::Object(pairs) if !pairs.is_empty() => {
                let dot = if spelled.is_empty() { "" } else { "." };
                for (key, value) in pairs {
                    self.add(origin, &format!("{spelled}{dot}{key:.LONGEST_NAME$}"), value);
                }
            }
            value => self.0.push(Entry {
                name: spelled.trim_start_matches('-').replace('-', "_"),
                spelled: format!("{spelled:.LONGEST_NAME$}"),
                value,
                origin: origin.clone(),
                is_read: Cell::new(false),
            }),
        }
    }

    /// Those of `later` win.
    pub fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    /// The keys below one, which then count as read here.
    pub fn section(&self, name: &str) -> Option<Self> {
        let below = self.0.iter().filter_map(|entry| {
            let name = entry.name.strip_prefix(name)?.strip_prefix('.')?.to_owned();
            let own = Entry { name, ..entry.clone() };
            entry.is_read.set(true);
            Some(own)
        });
        Some(Self(below.collect())).filter(|keys| !keys.0.is_empty())
    }

    /// Whether such a key is there, whatever its value. This does not read it.
    pub fn has(&self, names: &str) -> bool {
        self.0.iter().any(|entry| matches(names, &entry.name))
    }

    /// Whether such a key leaves the choice to the tool. This does not read it.
    pub fn is_auto(&self, names: &str) -> bool {
        (self.0.iter()).any(|entry| matches(names, &entry.name) && entry.value == "auto")
    }

    /// The last of these keys, unless it is empty or leaves the choice to the tool.
    pub fn get(&self, names: &str) -> Option<&Entry> {
        let mut last = None;
        for entry in self.0.iter().filter(|entry| matches(names, &entry.name)) {
            entry.is_read.set(true);
            last = Some(entry);
        }
        last.filter(|entry| entry.is_given())
    }

    pub fn text(&self, names: &str) -> Option<String> {
        self.get(names).map(Entry::text)
    }

    pub fn number(&self, names: &str) -> Result<Option<f64>> {
        let parse = |entry: &Entry| {
            let number = entry.text().trim().replace('_', "").parse().ok();
            number
                .filter(|number: &f64| number.is_finite())
                .ok_or_else(|| entry.unfit("a number"))
        };
        self.get(names).map(parse).transpose()
    }

    /// A whole number. -1, with which tools leave a choice open, is none.
    pub fn whole(&self, names: &str) -> Result<Option<u64>> {
        let Some(entry) = self.get(names) else { return Ok(None) };
        let text = entry.text().trim().replace('_', "");
        // As vLLM and SGLang read them.
        let scales = [('k', 1e3), ('K', 1024.0), ('m', 1e6), ('M', 1024.0 * 1024.0)];
        let scaled = scales
            .iter()
            .find_map(|&(suffix, scale)| Some((text.strip_suffix(suffix)?, scale)));
        let (digits, scale) = scaled.unwrap_or((&text, 1.0));
        match digits.parse::<f64>().map(|number| number * scale) {
            Ok(-1.0) => Ok(None),
            Ok(number) if number.fract() == 0.0 && (0.0..=MOST_COUNT).contains(&number) => Ok(Some(number as u64)),
            _ => Err(entry.unfit("a whole number")),
        }
    }

    /// A whole number above 0.
    pub fn count(&self, names: &str) -> Result<Option<u64>> {
        match (self.whole(names)?, self.get(names)) {
            (Some(0), Some(entry)) => Err(entry.unfit("1 or more")),
            (count, _) => Ok(count),
        }
    }

    /// A count that 0 leaves open too.
    pub fn limit(&self, names: &str) -> Result<Option<u64>> {
        Ok(self.whole(names)?.filter(|&count| count > 0))
    }

    pub fn switch(&self, names: &str) -> Result<Option<bool>> {
        self.choice(names, &[("true|yes|on|1", true), ("false|no|off|0", false)])
    }

    pub fn is_on(&self, names: &str) -> Result<bool> {
        Ok(self.switch(names)? == Some(true))
    }

    /// What the first pattern that the value matches, in lower case, stands for.
    pub fn choice<T: Copy>(&self, names: &str, table: &[(&str, T)]) -> Result<Option<T>> {
        let choose = |entry: &Entry| {
            look_up(table, &entry.text()).ok_or_else(|| {
                let known = table.iter().filter_map(|(patterns, _)| patterns.split('|').next());
                entry.unfit(&known.collect::<Vec<_>>().join(" or ").replace('*', ""))
            })
        };
        self.get(names).map(choose).transpose()
    }

    /// Like [`Self::choice`], but another value leaves the key unread, so that it is listed as not modelled.
    pub fn known<T: Copy>(&self, names: &str, table: &[(&str, T)]) -> Option<T> {
        let entry = self.get(names)?;
        let found = look_up(table, &entry.text());
        entry.is_read.set(found.is_some());
        found
    }

    /// Passes over a key that is not modelled, if it has the value that dryfit assumes.
    pub fn allow(&self, names: &str, values: &str) {
        self.known(names, &[(values, ())]);
    }

    /// A list, or one text.
    pub fn list(&self, names: &str) -> Vec<String> {
        match self.get(names).map(|entry| &entry.value) {
            Some(Value::Array(items)) => items.iter().map(text_of).collect(),
            single => single.map(text_of).into_iter().collect(),
        }
    }

    /// Passes over the keys that match, and all below them.
    pub fn allow_all(&self, patterns: &[&str]) {
        for entry in &self.0 {
            let sections = entry.name.match_indices('.').map(|(end, _)| &entry.name[..end]);
            let mut paths = sections.chain([entry.name.as_str()]);
            if paths.any(|path| patterns.iter().any(|pattern| matches(pattern, path))) {
                entry.is_read.set(true);
            }
        }
    }

    /// The keys that ask for something, and that nothing has read.
    pub fn unread(&self) -> Vec<&str> {
        let unread = self.0.iter().filter(|entry| !entry.is_read.get() && entry.is_on());
        names::distinct(unread.map(|entry| entry.spelled.as_str()))
    }

    /// Of the keys that have a value.
    pub fn names(&self) -> Vec<String> {
        let given = self.0.iter().filter(|entry| entry.is_given());
        given.map(|entry| entry.name.clone()).collect()
    }

    /// Of the keys that a command line gives.
    pub fn options(&self) -> Vec<String> {
        let typed = self.0.iter().filter(|entry| entry.origin.text.is_none());
        typed.map(|entry| entry.name.clone()).collect()
    }

    pub fn origin(&self) -> Option<&Rc<Origin>> {
        self.0.first().map(|entry| &entry.origin)
    }
}

pub fn look_up<T: Copy>(table: &[(&str, T)], text: &str) -> Option<T> {
    let text = text.trim().to_lowercase();
    table
        .iter()
        .find(|(patterns, _)| matches(patterns, &text))
        .map(|&(_, meaning)| meaning)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names() {
        for (pattern, name, expected) in [
            ("tp|tp_size", "tp_size", true),
            ("tp", "tp_size", false),
            ("*adam*8bit", "paged_adamw_8bit", true),
            ("a*a", "a", false),
            ("fsdp_config.*offload_params", "fsdp_config.offload_params", true),
        ] {
            assert_eq!(matches(pattern, name), expected, "{pattern} {name}");
        }
    }
}
