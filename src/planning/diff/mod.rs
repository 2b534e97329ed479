//! What differs between two reports: the settings, the figures, and the ops and tensors behind them.

pub mod figures;
mod snapshot;

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

pub use self::figures::Amount;
use self::figures::Gate;
pub use self::snapshot::Snapshot;
use crate::report::{LISTED_NODES, LISTED_TENSORS};
use crate::units::show;

/// A smaller relative difference is rounding, which may vary from one machine to another.
const NOISE: f64 = 1e-6;
const LISTED_PER_KIND: usize = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Setting,
    Figure,
    /// A part of the step, such as communication.
    Time,
    Op,
    Node,
    /// A part of the peak, such as activations.
    Memory,
    Tensor,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Change {
    pub kind: Kind,
    pub name: String,
    /// Absent where it does not apply, or where a node or tensor is too small for the report to list.
    pub before: Option<Amount>,
    pub after: Option<Amount>,
    /// The difference over `before`.
    pub relative: Option<f64>,
    /// For a figure that has moved beyond its tolerance.
    pub verdict: Option<Judgement>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Judgement {
    Worse,
    Better,
}

/// By how much of itself a figure may get worse.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tolerances {
    pub time: f64,
    pub memory: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Comparison {
    /// A sentence for each way in which the second is worse.
    pub failures: Vec<String>,
    pub changes: Vec<Change>,
}

impl Change {
    /// What people are shown. `name` is fixed by the JSON.
    pub fn label(&self) -> &str {
        let is_matmul = self.kind == Kind::Figure && self.name == figures::MATMUL.name;
        if is_matmul { "matmul FLOPs" } else { &self.name }
    }

    fn between(
        kind: Kind,
        name: &str,
        unit: fn(f64) -> Amount,
        before: Option<f64>,
        after: Option<f64>,
    ) -> Option<Self> {
        let is_same = before
            .zip(after)
            .map_or(before == after, |(a, b)| (a - b).abs() <= NOISE * a.max(b));
        let relative = before
            .zip(after)
            .map(|(a, b)| b / a - 1.0)
            .filter(|share| share.is_finite());
        (!is_same).then(|| Self {
            kind,
            name: name.to_owned(),
            before: before.map(unit),
            after: after.map(unit),
            relative,
            verdict: None,
        })
    }
}

/// Without `tolerances`, nothing is judged.
pub fn compare(before: &Snapshot, after: &Snapshot, tolerances: Option<Tolerances>) -> Comparison {
    let mut comparison = Comparison {
        failures: Vec::new(),
        changes: settings(&before.scenario, &after.scenario),
    };
    let fits = |snapshot: &Snapshot| Some(Amount::Text((if snapshot.fits { "yes" } else { "no" }).to_owned()));
    if before.fits != after.fits {
        let verdict = Some(if after.fits {
            Judgement::Better
        } else {
            Judgement::Worse
        });
        let (name, before, after) = ("fits".to_owned(), fits(before), fits(after));
        comparison.changes.push(Change {
            kind: Kind::Figure,
            name,
            before,
            after,
            relative: None,
            verdict,
        });
    }
    for figure in &figures::ALL {
        let (old, new) = ((figure.read)(before), (figure.read)(after));
        let Some(mut change) = Change::between(Kind::Figure, figure.name, figure.unit, old, new) else {
            continue;
        };
        let tolerance = tolerances.and_then(|tolerances| match figure.gate {
            Gate::Time => Some(tolerances.time),
            Gate::Memory => Some(tolerances.memory),
            Gate::None => None,
        });
        if let (Some(old), Some(new), Some(tolerance)) = (old, new, tolerance)
            && (new - old).abs() > (tolerance + NOISE) * old
        {
            let is_worse = (new > old) != figure.more_is_better;
            change.verdict = Some(if is_worse { Judgement::Worse } else { Judgement::Better });
            let (name, old, new, tolerance) = (
                figure.name,
                (figure.unit)(old),
                (figure.unit)(new),
                show::percent(tolerance),
            );
            comparison.failures.extend(
                is_worse.then(|| format!("the {name} went from {old} to {new}, beyond the tolerance of {tolerance}")),
            );
        }
        comparison.changes.push(change);
    }
    for (old, new) in lists(before).into_iter().zip(lists(after)) {
        comparison.changes.extend(old.changes_to(&new));
    }
    comparison
}

/// The keys whose values differ.
pub fn settings(before: &Map<String, Value>, after: &Map<String, Value>) -> Vec<Change> {
    let text = |map: &Map<String, Value>, key: &str| match map.get(key).filter(|value| is_given(value))? {
        Value::String(text) => Some(Amount::Text(text.clone())),
        // 1 and 1.0 are one value.
        other => Some(Amount::Text(
            other
                .as_f64()
                .map_or_else(|| other.to_string(), |number| number.to_string()),
        )),
    };
    let keys = after
        .keys()
        .chain(before.keys().filter(|key| !after.contains_key(*key)))
        .filter(|key| *key != "nodes");
    let change = |key: &String| Change {
        kind: Kind::Setting,
        name: key.clone(),
        before: text(before, key),
        after: text(after, key),
        relative: None,
        verdict: None,
    };
    keys.map(change)
        .filter(|change| change.before != change.after)
        .collect()
}

/// A setting that is off or empty is the same as none, so that a flag which a later version adds is no change.
pub fn is_given(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(pairs) => !pairs.is_empty(),
        _ => true,
    }
}

/// The parts of one figure, by name.
struct List<'a> {
    kind: Kind,
    unit: fn(f64) -> Amount,
    parts: BTreeMap<&'a str, f64>,
    /// What a part that is not listed can be at most.
    unlisted: f64,
}

fn lists(snapshot: &Snapshot) -> [List<'_>; 6] {
    fn split<'a>(map: &'a Map<String, Value>, ending: &str) -> Vec<(&'a str, f64)> {
        map.iter()
            .filter_map(|(key, value)| key.strip_suffix(ending).zip(value.as_f64()))
            .collect()
    }
    fn timed(list: &[snapshot::Timed]) -> Vec<(&str, f64)> {
        list.iter().map(|part| (part.name.as_str(), part.seconds)).collect()
    }
    fn sized(list: &[snapshot::Tensor]) -> Vec<(&str, f64)> {
        list.iter()
            .map(|part| (part.name.as_str(), part.bytes as f64))
            .collect()
    }
    let device = snapshot.fullest();
    let area = device.and_then(|device| device.areas.first());
    let whole = usize::MAX;
    [
        List::new(Kind::Time, Amount::Seconds, split(&snapshot.time, "_seconds"), whole),
        List::new(Kind::Op, Amount::Seconds, timed(&snapshot.ops), whole),
        List::new(Kind::Node, Amount::Seconds, timed(&snapshot.costliest), LISTED_NODES),
        List::new(
            Kind::Memory,
            Amount::Bytes,
            device.map(|device| split(&device.memory, "_bytes")).unwrap_or_default(),
            whole,
        ),
        List::new(
            Kind::Tensor,
            Amount::Bytes,
            device.map(|device| sized(&device.peak_tensors)).unwrap_or_default(),
            LISTED_TENSORS,
        ),
        List::new(
            Kind::Tensor,
            Amount::Bytes,
            area.map(|area| sized(&area.tensors)).unwrap_or_default(),
            LISTED_TENSORS,
        ),
    ]
}

impl<'a> List<'a> {
    /// A report lists only the `most` largest parts.
    fn new(kind: Kind, unit: fn(f64) -> Amount, listed: Vec<(&'a str, f64)>, most: usize) -> Self {
        let smallest = listed
            .iter()
            .map(|&(_, amount)| amount)
            .reduce(f64::min)
            .filter(|_| listed.len() >= most);
        let mut parts = BTreeMap::new();
        listed
            .into_iter()
            .for_each(|(name, amount)| *parts.entry(name).or_default() += amount);
        Self {
            kind,
            unit,
            parts,
            unlisted: smallest.unwrap_or(0.0),
        }
    }

    fn get(&self, name: &str) -> Option<f64> {
        self.parts.get(name).copied().or((self.unlisted == 0.0).then_some(0.0))
    }

    /// The parts that certainly moved: those that grew most, and then those that shrank most.
    fn changes_to(&self, after: &Self) -> Vec<Change> {
        let names = after
            .parts
            .keys()
            .chain(self.parts.keys().filter(|name| !after.parts.contains_key(*name)));
        let moved = names.filter_map(|name| {
            let (old, new) = (self.get(name), after.get(name));
            let least_growth = match (old, new) {
                (None, new) => (new? - self.unlisted).max(0.0),
                (old, None) => (after.unlisted - old?).min(0.0),
                (Some(old), Some(new)) => new - old,
            };
            let is_certain = least_growth.abs() > NOISE * old.or(new)?;
            Some((
                least_growth,
                Change::between(self.kind, name, self.unit, old, new).filter(|_| is_certain)?,
            ))
        });
        let mut moved: Vec<(f64, Change)> = moved.collect();
        moved.sort_by(|a, b| b.0.abs().total_cmp(&a.0.abs()));
        let (grown, shrunk): (Vec<_>, Vec<_>) = moved.into_iter().partition(|&(growth, _)| growth > 0.0);
        [grown, shrunk]
            .into_iter()
            .flat_map(|side| side.into_iter().take(LISTED_PER_KIND))
            .map(|(_, change)| change)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_that_only_enters_a_short_list_is_no_change() {
        let list = |parts: &[(&'static str, f64)]| List::new(Kind::Node, Amount::Seconds, parts.to_vec(), 2);
        let moved = |before: &List<'_>, after: &List<'_>| {
            before
                .changes_to(after)
                .into_iter()
                .map(|change| (change.name, change.before.is_some()))
                .collect::<Vec<_>>()
        };
        let before = list(&[("a", 9.0), ("b", 5.0)]);
        // `c` may always have taken 4, and came into view because `a` shrank.
        assert_eq!(
            moved(&before, &list(&[("b", 5.0), ("c", 4.0)])),
            [("a".to_owned(), true)]
        );
        // At 7 it has grown, from an unknown size; `b` has only dropped out of view.
        assert_eq!(
            moved(&before, &list(&[("a", 9.0), ("c", 7.0)])),
            [("c".to_owned(), false)]
        );
    }
}
