//! The rows of `datasets/families`, and of the files that users add. Only the rows that a model needs are parsed.

use std::sync::{Arc, LazyLock, OnceLock};

use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::formula::Definition;
use crate::error::{Error, Located, Result, ensure, error};
use crate::{files, names};

macro_rules! embedded {
    ($($name:literal),+) => { [$(include_str!(concat!("../../../datasets/families/", $name, ".toml"))),+] };
}

const FILES: [&str; 12] = embedded!(
    "blocks",
    "dense",
    "early",
    "experts",
    "latent",
    "megatron",
    "recurrent",
    "gemma",
    "encoders",
    "encoder-decoders",
    "towers",
    "multimodal"
);
const MOST_ANCESTORS: usize = 32;
const MOST_FILE_BYTES: usize = 1 << 20;

/// A built-in row: its text, and what that says once somebody has asked.
struct Section {
    name: &'static str,
    text: &'static str,
    row: OnceLock<Arc<Row>>,
}

static BUILT_IN: LazyLock<Vec<Section>> = LazyLock::new(|| {
    let section = |text: &'static str| {
        let (name, text) = text.split_once(']').expect("the families are tested");
        let row = OnceLock::new();
        Section { name, text, row }
    };
    FILES
        .iter()
        .flat_map(|file| files::tables_after("\n[", file))
        .map(section)
        .collect()
});

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Written {
    inherits: Vec<String>,
    defaults: Option<Map<String, Value>>,
    spellings: Map<String, Value>,
    nested: Option<Map<String, Value>>,
    ignores: Vec<String>,
    #[serde(flatten)]
    definitions: Map<String, Value>,
}

#[derive(Debug)]
struct Row {
    name: String,
    inherits: Vec<String>,
    defaults: Option<Map<String, Value>>,
    /// Pairs of keys that mean the same.
    spellings: Vec<(String, String)>,
    /// The keys that hold a config, each with its family if it names none.
    nested: Option<Vec<(String, String)>>,
    ignores: Vec<String>,
    definitions: FxHashMap<String, Definition>,
}

impl Row {
    fn read(name: &str, mut keys: Value) -> Result<Self> {
        ensure!(
            keys.is_object(),
            "it is not a table",
            help("start each family with a line such as [my_model]")
        );
        if let Some(one) = keys.get_mut("inherits").filter(|parent| parent.is_string()) {
            *one = Value::Array(vec![one.take()]);
        }
        let written: Written = files::from_json(&keys)?;
        let pairs = |table: Map<String, Value>| -> Result<Vec<(String, String)>> {
            let pair = |(key, value): (String, Value)| match value {
                Value::String(text) => Ok((key, text)),
                other => Err(error!("`{key}` is {other}", help("give a name in quotes"))),
            };
            table.into_iter().map(pair).collect()
        };
        let definitions = written.definitions.into_iter().map(|(heading, body)| {
            let definition = Definition::new(name, heading, body);
            (definition.name().to_owned(), definition)
        });
        Ok(Self {
            name: name.to_owned(),
            inherits: written.inherits,
            defaults: written.defaults,
            spellings: pairs(written.spellings).at(|| "`spellings`")?,
            nested: written.nested.map(pairs).transpose().at(|| "`nested`")?,
            ignores: written.ignores,
            definitions: definitions.collect(),
        })
    }

    fn mentions(&self, word: &str) -> bool {
        self.definitions.values().any(|definition| definition.mentions(word))
    }
}

fn is_same_name(a: &str, b: &str) -> bool {
    a.len() == b.len() && names::fold(a) == names::fold(b)
}

/// The families that configs may name: the built-in ones, and those of `--family`.
#[derive(Debug, Clone, Default)]
pub struct Families {
    added: Vec<Arc<Row>>,
}

impl Families {
    /// Adds the rows of one file.
    pub fn add(&mut self, text: &str) -> Result<()> {
        ensure!(
            text.len() <= MOST_FILE_BYTES,
            "a file of families may have at most 1 MiB",
            help("keep only the rows that the model needs")
        );
        let document = files::parse_document(text)?;
        files::check_format(&document)?;
        let (first, rows) = (self.added.len(), document.as_object().into_iter().flatten());
        for (name, keys) in rows.filter(|(name, _)| *name != "format") {
            self.added
                .push(Arc::new(Row::read(name, keys.clone()).at(|| format!("[{name}]"))?));
        }
        ensure!(
            self.added.len() > first,
            "it has no family",
            help("start each with a line such as [my_model]")
        );
        let check = |row: &Arc<Row>| self.check(row).at(|| format!("[{}]", row.name));
        self.added[first..].iter().try_for_each(check)
    }

    /// A misspelled definition would otherwise be ignored, and the model built without it.
    fn check(&self, row: &Arc<Row>) -> Result<()> {
        let family = self.find(&row.name)?;
        let inherited = || {
            let others = family.rows.iter().filter(|other| !Arc::ptr_eq(other, row));
            others.flat_map(|other| other.definitions.keys().map(String::as_str))
        };
        let mut own: Vec<_> = row.definitions.iter().collect();
        own.sort_by_key(|(name, _)| *name);
        for (name, definition) in own {
            definition.parsed()?;
            let is_used = inherited().chain(super::trace::ENTRY_POINTS).any(|known| known == name)
                || family
                    .rows
                    .iter()
                    .chain(&self.added)
                    .any(|reader| reader.mentions(name));
            if !is_used {
                let mut known: Vec<&str> = inherited().collect();
                known.sort_unstable();
                let help = names::nearest(name, known)
                    .map_or("remove it".to_owned(), |near| format!("did you mean `{near}`?"));
                return Err(error!("nothing reads `{name}`", help("{help}")));
            }
        }
        Ok(())
    }

    pub fn has(&self, model_type: &str) -> bool {
        self.names().any(|name| is_same_name(name, model_type))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        let added = self.added.iter().map(|row| row.name.as_str());
        added.chain(BUILT_IN.iter().map(|section| section.name))
    }

    pub fn find(&self, model_type: &str) -> Result<Family> {
        let mut rows = Vec::new();
        self.gather(model_type, self.added.len(), &mut rows)?;
        Ok(Family { rows })
    }

    /// Appends a row after those that it inherits. A row sees only the first `visible` added ones: those before it.
    fn gather(&self, name: &str, visible: usize, rows: &mut Vec<Arc<Row>>) -> Result<()> {
        let (row, visible) = match self.added[..visible]
            .iter()
            .rposition(|row| is_same_name(&row.name, name))
        {
            Some(place) => (&self.added[place], place),
            None => (built_in(name).ok_or_else(|| self.unknown(name))?, 0),
        };
        if rows.iter().any(|known| Arc::ptr_eq(known, row)) {
            return Ok(());
        }
        // The row holds a place while its parents are gathered, which bounds the depth.
        let place = rows.len();
        ensure!(
            place < MOST_ANCESTORS,
            "a family inherits from more than {MOST_ANCESTORS} rows"
        );
        rows.push(row.clone());
        for parent in &row.inherits {
            self.gather(parent, visible, rows)?;
        }
        rows[place..].rotate_left(1);
        Ok(())
    }

    fn unknown(&self, name: &str) -> Error {
        let near = names::nearest(name, self.names()).unwrap_or("llama");
        error!(
            "dryfit does not know the family `{name:.80}`, and will not approximate it",
            help(
                "describe it in a file, and pass that with --family. If its layers are those of `{near}`, two lines do: \
                 [{name:.80}] and inherits = \"{near}\". docs/families.md has the format"
            )
        )
    }
}

fn built_in(name: &str) -> Option<&'static Arc<Row>> {
    let section = BUILT_IN.iter().find(|section| is_same_name(section.name, name))?;
    Some(section.row.get_or_init(|| {
        let row = files::from_toml(section.text).and_then(|keys| Row::read(section.name, keys));
        Arc::new(row.at(|| section.name).expect("the families are tested"))
    }))
}

/// A row with all that it inherits. Later rows override earlier ones.
#[derive(Debug, Clone)]
pub struct Family {
    rows: Vec<Arc<Row>>,
}

impl Family {
    fn nearest<'a, T>(&'a self, find: impl Fn(&'a Row) -> Option<T>) -> Option<T> {
        self.rows.iter().rev().find_map(|row| find(row))
    }

    pub fn definition(&self, name: &str) -> Option<&Definition> {
        self.nearest(|row| row.definitions.get(name))
    }

    pub fn definitions(&self) -> impl Iterator<Item = &Definition> {
        self.rows.iter().flat_map(|row| row.definitions.values())
    }

    pub fn nested(&self) -> &[(String, String)] {
        self.nearest(|row| row.nested.as_deref()).unwrap_or_default()
    }

    /// `key`, and the other names that it goes by. Like defaults, they are those of one class of the library.
    pub fn spellings<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        let class = self.rows.iter().rposition(|row| row.defaults.is_some()).unwrap_or(0);
        let pairs = self.rows[class..].iter().flat_map(|row| &row.spellings);
        let others = pairs.filter_map(move |(a, b)| if a == key { Some(b) } else { (b == key).then_some(a) });
        std::iter::once(key).chain(others.map(String::as_str))
    }

    pub fn default(&self, key: &str) -> Option<&Value> {
        let defaults = self.nearest(|row| row.defaults.as_ref())?;
        self.spellings(key).find_map(|spelling| defaults.get(spelling))
    }

    /// Whether a formula reads the key, or it is known to change no cost.
    pub fn knows(&self, key: &str) -> bool {
        let matches = |pattern: &String| match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
            (Some(rest), Some(_)) => key.contains(rest.trim_end_matches('*')),
            (Some(ending), None) => key.ends_with(ending),
            (None, Some(front)) => key.starts_with(front),
            (None, None) => key == pattern,
        };
        let is_read = |spelling: &str| {
            let word = format!("${spelling}");
            self.rows.iter().any(|row| row.mentions(&word))
        };
        self.rows.iter().flat_map(|row| &row.ignores).any(matches)
            || self.nested().iter().any(|(nested, _)| nested == key)
            || self.spellings(key).any(is_read)
    }
}
