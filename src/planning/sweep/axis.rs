//! One varied flag and its values.

use crate::error::{Result, bail, ensure};
use crate::import::is_batch_name;
use crate::names;
use crate::scenario::{Arity, Flag, Scenario, Settings, flag_texts};
use crate::serving::{Options, Service};
use crate::units::{parse_count, show};

const MOST_VALUES: u64 = 1_000_000;
const MODEL: &str = "model";
const NONE: &str = "none";

#[derive(Debug, Clone, PartialEq)]
pub struct Axis {
    flag: &'static str,
    /// What a flag of `NAME=VALUE` pairs is varied for.
    name: Option<String>,
    pub values: Vec<String>,
}

impl Axis {
    /// `key` is a flag, `model`, or a flag and a name as in `dim.sequence`.
    pub fn new(key: &str, values: Vec<String>) -> Result<Self> {
        let (typed, name) = key
            .split_once('.')
            .map_or((key, None), |(flag, name)| (flag, Some(name.to_owned())));
        let known = || all_flags().map(|flag| flag.name).chain([MODEL]);
        let Some(flag) = known().find(|&flag| flag == names::fold(typed).trim_start_matches('-')) else {
            return Err(names::unknown("flag", typed, known()).or_help("`dryfit run --help` lists them"));
        };
        ensure!(
            name.is_none() || takes_pairs(flag),
            "--{flag} takes no name",
            help("write {flag}=A,B")
        );
        ensure!(
            !values.is_empty() && values.iter().all(|value| !value.is_empty()),
            "`{key}` lacks a value",
            help("write FLAG=A,B, as in batch=1,8,64")
        );
        Ok(Self { flag, name, values })
    }

    /// Reads `batch=1,2,4..64x2`, `dim.sequence=128,256` or `dim=sequence=128,256`.
    pub fn parse(text: &str) -> Result<Self> {
        let Some((key, list)) = text.split_once('=') else {
            bail!("`{text}` has no values", help("write FLAG=A,B, as in batch=1,8,64"));
        };
        let (key, list) = match list.split_once('=').filter(|_| takes_pairs(&names::fold(key))) {
            Some((name, rest)) if !rest.contains('=') => (format!("{key}.{name}"), rest),
            _ => (key.to_owned(), list),
        };
        let mut values = Vec::new();
        for item in list.split(',').map(str::trim) {
            let is_thousands = item.len() == 3 && item.starts_with('0') && item.parse::<u16>().is_ok();
            ensure!(
                !is_thousands || values.is_empty(),
                "`,{item}` looks like a part of one number, and a comma separates values",
                help("write numbers with no separator, as in 1024,2048")
            );
            values.extend(range(item)?.unwrap_or_else(|| vec![item.to_owned()]));
        }
        Self::new(key.trim(), values)
    }

    pub fn key(&self) -> String {
        self.name
            .as_ref()
            .map_or_else(|| self.flag.to_owned(), |name| format!("{}.{name}", self.flag))
    }

    /// Results with different values of it are not alternatives to each other.
    pub fn changes_work(&self) -> bool {
        (self.flag == MODEL || all_flags().any(|flag| flag.name == self.flag && flag.changes_work))
            && self.name.as_ref().is_none_or(|name| !is_batch_name(name))
    }

    /// Only reading its values tells whether they change the work.
    pub fn names_recipes(&self) -> bool {
        ["from", "from-command"].contains(&self.flag)
    }

    pub fn is_for_servers(&self) -> bool {
        Options::FLAGS.iter().any(|flag| flag.name == self.flag)
    }

    /// The value leaves the flag as the scenario or its recipe has it.
    pub fn is_default(value: &str) -> bool {
        value.eq_ignore_ascii_case("default")
    }

    /// Where `none` is not one of the flag's values, it sets nothing, and only keeps a recipe from doing so.
    pub fn apply(&self, value: &str, Service { scenario, options }: &mut Service) -> Result<()> {
        if Self::is_default(value) || (value.eq_ignore_ascii_case(NONE) && self.lacks_none()) {
            Ok(())
        } else if self.flag == MODEL {
            value.clone_into(&mut scenario.model);
            Ok(())
        } else if self.is_for_servers() {
            options.set(self.flag, value)
        } else {
            scenario.settings.set(self.flag, &self.with_name(value))
        }
    }

    fn with_name(&self, value: &str) -> String {
        let name = self.name.as_ref();
        name.map_or_else(|| value.to_owned(), |name| format!("{name}={value}"))
    }

    fn lacks_none(&self) -> bool {
        self.flag != MODEL && Settings::default().set(self.flag, &self.with_name(NONE)).is_err()
    }

    /// For a row that is labelled `none`, and yet has the flag.
    pub fn warning(&self, Service { scenario, options }: &Service) -> Option<String> {
        let has_none = self.values.iter().any(|value| value.eq_ignore_ascii_case(NONE));
        let given = if self.is_for_servers() {
            options.json()
        } else {
            scenario.settings.json()
        };
        let given = given.get(self.flag).filter(|_| has_none && self.lacks_none())?;
        let mut texts = flag_texts(given, true).ok()?.into_iter();
        let kept = texts.find(|text| text.starts_with(&self.with_name("")))?;
        let (key, flag) = (self.key(), self.flag);
        Some(format!(
            "`{key}=none` keeps --{flag} {kept}; to run without that flag, leave it out"
        ))
    }
}

/// Of a run and of a server.
pub fn all_flags() -> impl Iterator<Item = &'static Flag> {
    Scenario::FLAGS.iter().chain(Options::FLAGS)
}

fn takes_pairs(name: &str) -> bool {
    Scenario::FLAGS
        .iter()
        .any(|flag| flag.name == name && flag.arity == Arity::Many && flag.value_name.contains('='))
}

/// The numbers of `A..B`, `A..B+STEP` or `A..BxFACTOR`, with both ends included. Other text is no range.
fn range(text: &str) -> Result<Option<Vec<String>>> {
    let is_count = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let Some((first, rest)) = text.split_once("..").filter(|(first, _)| is_count(first)) else {
        return Ok(None);
    };
    let (last, step) = rest.split_once(['+', 'x']).unwrap_or((rest, "1"));
    let [first, last, step] = [first, last, step].map(parse_count);
    let (first, last, step, multiplies) = (first?, last?, step?, rest.contains('x'));
    let next = |&value: &u64| {
        if multiplies {
            value.checked_mul(step)
        } else {
            value.checked_add(step)
        }
    };
    ensure!(
        first <= last && next(&first).is_none_or(|second| second > first),
        "the range `{text}` does not rise",
        help("write it as 1..8, 8..64+8 or 1..1024x2")
    );
    let count = if multiplies {
        1
    } else {
        ((last - first) / step).saturating_add(1)
    };
    ensure!(
        count <= MOST_VALUES,
        "the range `{text}` has {} values, and the most is {}",
        show::grouped(count),
        show::grouped(MOST_VALUES),
        help("take larger steps, as in 8..64+8 or 1..1024x2")
    );
    let numbers = std::iter::successors(Some(first), next).take_while(|&value| value <= last);
    Ok(Some(numbers.map(|value| value.to_string()).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_ranges_expand() {
        for (text, key, values) in [
            ("batch=1..3, 8..24+8,32..200x2", "batch", "1 2 3 8 16 24 32 64 128"),
            ("dim=sequence=128,256", "dim.sequence", "128 256"),
            ("dim.sequence=128,256", "dim.sequence", "128 256"),
            ("dim=a=1,b=2", "dim", "a=1 b=2"),
            ("Weight_Precision=none,int4", "weight-precision", "none int4"),
            ("cluster=../a.toml,8xl4", "cluster", "../a.toml 8xl4"),
        ] {
            let axis = Axis::parse(text).unwrap();
            assert_eq!((axis.key().as_str(), axis.values.join(" ").as_str()), (key, values));
        }
    }

    #[test]
    fn mistakes_are_refused() {
        for text in [
            "batch",
            "batch=",
            "batch=1,,2",
            "batch=1,024",
            "batch=1..128.000",
            "bacth=1",
            "batch.x=1",
            "batch=4..2",
            "batch=0..8x2",
            "tp=1..4+0",
            "seq=1..1e12",
        ] {
            assert!(Axis::parse(text).is_err(), "{text}");
        }
    }
}
