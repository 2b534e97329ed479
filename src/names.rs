//! Names that users type: matching without regard to case, and suggestions for near misses.

use crate::error::{Error, error};

const MOST_LISTED: usize = 16;

/// Lowercase, with `_` read as `-`.
pub fn fold(name: &str) -> String {
    name.trim().to_lowercase().replace('_', "-")
}

/// Whether `typed` folds to the same as a name in ASCII.
pub fn is_spelling_of(typed: &str, name: &str) -> bool {
    let folded = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
    typed.trim().bytes().map(folded).eq(name.bytes().map(folded))
}

/// Each item once, in the order of its first appearance.
pub fn distinct<T: Clone + Eq + std::hash::Hash>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = rustc_hash::FxHashSet::default();
    items.into_iter().filter(|item| seen.insert(item.clone())).collect()
}

/// The known name that `typed` is most likely a slip for.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed: String = fold(typed).chars().take(200).collect();
    let allowed = typed.chars().count().div_ceil(3).max(1);
    let distance = |name: &str| {
        let name = fold(name);
        let edits = (name.len().abs_diff(typed.len()) <= allowed).then(|| strsim::osa_distance(&typed, &name));
        let partial = (typed.len() > 1 && name.contains(&typed)).then(|| allowed + name.len() - typed.len());
        edits.filter(|&edits| edits <= allowed).or(partial)
    };
    known
        .into_iter()
        .filter_map(|name| Some((distance(name)?, name)))
        .min_by_key(|&(d, _)| d)
        .map(|(_, name)| name)
}

/// "no such `what`", with the nearest known name or else a short list of them.
pub fn unknown<'a>(what: &str, typed: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    let known: Vec<&str> = known.into_iter().collect();
    let error = error!("there is no {what} `{typed}`");
    match nearest(typed, known.iter().copied()) {
        Some(name) => error.with_help(format!("did you mean `{name}`?")),
        None if known.is_empty() || known.len() > MOST_LISTED => error,
        None => error.with_help(format!("choose from {}", known.join(", "))),
    }
}

/// An enum that [`choice!`] declared.
pub trait Choice: Copy + std::fmt::Display + std::str::FromStr<Err = Error> + 'static {
    const ALL: &[Self];

    /// Into [`Self::ALL`].
    fn index(self) -> usize;
}

/// Declares an enum whose variants users pick by name, in flags, files and JSON.
macro_rules! choice {
    ($(#[$meta:meta])* $vis:vis enum $name:ident as $what:literal {
        $($(#[$variant_meta:meta])* $variant:ident = $text:literal $(| $alias:literal)*),+ $(,)?
    }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, schemars::JsonSchema)]
        #[non_exhaustive]
        $vis enum $name { $($(#[$variant_meta])* #[serde(rename = $text)] $variant),+ }

        impl $name {
            /// The name that flags and files use.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text),+ }
            }
        }

        impl $crate::names::Choice for $name {
            const ALL: &[Self] = &[$(Self::$variant),+];

            fn index(self) -> usize {
                self as usize
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::error::Error;
            fn from_str(typed: &str) -> $crate::error::Result<Self> {
                $(if [$text $(, $alias)*].iter().any(|name| $crate::names::is_spelling_of(typed, name)) {
                    return Ok(Self::$variant);
                })+
                Err($crate::names::unknown($what, typed, [$($text),+]))
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

pub(crate) use choice;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suggests_slips_and_parts_but_not_strangers() {
        let known = ["h100-sxm", "h100-pcie", "t4", "a100-sxm-80gb"];
        assert_eq!(nearest("H100-SMX", known), Some("h100-sxm"));
        assert_eq!(nearest("a100", known), Some("a100-sxm-80gb"));
        assert_eq!(nearest("teapot", known), None);
    }
}
