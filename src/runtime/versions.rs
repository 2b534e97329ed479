//! A stack as it was: `vllm@0.11` at a release, or `vllm@2025-10` in a month.
//!
//! A profile's keys are today's. A table `[until."2025-06"]` has those that differed before that month, and
//! `[releases]` gives the month of each version.

use std::path::Path;

use serde_json::{Map, Value};

use crate::error::{Located, Result, error};

/// Months since the year 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Month(u32);

impl Month {
    const EARLIEST: Self = Self(0);

    fn parse(text: &str) -> Result<Self> {
        let numbers = text
            .split_once('-')
            .and_then(|(year, month)| Some((year.parse::<u16>().ok()?, month.parse::<u32>().ok()?)));
        match numbers {
            Some((year @ 1900.., month @ 1..=12)) => Ok(Self(u32::from(year) * 12 + month)),
            _ => Err(error!("`{text}` is not a month", help("write it as in 2025-10"))),
        }
    }
}

/// The numbers of a release, without zeros at the end. A suffix such as `.post1` or `rc2` is passed over.
fn release_numbers(text: &str) -> Result<Vec<u64>> {
    let digits = text.trim_start_matches(['v', 'b']);
    let digits = &digits[..digits
        .find(|c: char| !c.is_ascii_digit() && c != '.')
        .unwrap_or(digits.len())];
    let numbers: Option<Vec<u64>> = digits
        .trim_end_matches('.')
        .split('.')
        .map(|number| number.parse().ok())
        .collect();
    let mut numbers = numbers.ok_or_else(|| {
        error!(
            "`{text}` is not a version",
            help("write a release or a month, as in vllm@0.11 or vllm@2025-10")
        )
    })?;
    while numbers.pop_if(|last| *last == 0).is_some() {}
    Ok(numbers)
}

/// Splits `NAME@VERSION`. A file's own name may have an `@`.
pub fn split(spec: &str) -> (&str, Option<&str>) {
    let is_version = |text: &str| !text.contains(['/', '\\']) && !text.ends_with(".toml") && !text.ends_with(".json");
    match spec.rsplit_once('@') {
        Some((name, version)) if is_version(version) && !Path::new(spec).is_file() => (name, Some(version.trim())),
        _ => (spec, None),
    }
}

pub fn is_month(version: &str) -> bool {
    version
        .split_once('-')
        .is_some_and(|(year, _)| year.len() == 4 && year.parse::<u16>().is_ok())
}

fn take_table(keys: &mut Map<String, Value>, name: &str) -> Result<Map<String, Value>> {
    match keys.shift_remove(name) {
        None => Ok(Map::new()),
        Some(Value::Object(table)) => Ok(table),
        Some(_) => Err(error!(
            "`{name}` is not a table",
            help("see the manual's page on runtimes")
        )),
    }
}

/// Takes `[releases]` out of a profile, and finds the month of a version. `None` is today.
pub fn take_month(keys: &mut Map<String, Value>, version: Option<&str>) -> Result<Option<Month>> {
    let mut releases = Vec::new();
    for (release, month) in take_table(keys, "releases")? {
        let month = Month::parse(month.as_str().unwrap_or(&month.to_string()));
        releases.push((
            release_numbers(&release).at(|| "`releases`")?,
            month.at(|| "`releases`")?,
        ));
    }
    let Some(version) = version else { return Ok(None) };
    if is_month(version) {
        return Month::parse(version).map(Some);
    }
    let wanted = release_numbers(version)?;
    let not_newer = releases.iter().filter(|(numbers, _)| *numbers <= wanted).max();
    Ok(not_newer
        .map(|&(_, month)| month)
        .or((!releases.is_empty()).then_some(Month::EARLIEST)))
}

/// Takes the `[until]` tables out of a profile, and lays those that held in `month` over its keys.
pub fn rewind(keys: &mut Map<String, Value>, month: Option<Month>) -> Result<()> {
    let mut changes = Vec::new();
    for (until, earlier) in take_table(keys, "until")? {
        let Value::Object(earlier) = earlier else {
            return Err(error!(
                "`until.{until}` is not a table",
                help("write [until.\"2025-06\"], and keys below it")
            ));
        };
        changes.push((Month::parse(&until).at(|| "`until`")?, earlier));
    }
    changes.sort_by_key(|&(until, _)| std::cmp::Reverse(until));
    for (_, earlier) in changes
        .into_iter()
        .filter(|&(until, _)| month.is_some_and(|month| month < until))
    {
        keys.extend(earlier);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::runtime::Runtime;

    const PROFILE: &str = "streams = 3
        releases = { '0.9' = '2024-02', '0.10' = '2025-01', '1' = '2025-06' }
        until.2025-06 = { streams = 2, workers = 2 }
        until.2024-02 = { streams = 1 }";

    #[test]
    fn a_version_gets_the_nearest_profile_that_is_not_newer() {
        for (version, streams, workers) in [
            ("", 3, 1),
            ("@2025-06", 3, 1),
            ("@2025-05", 2, 2),
            ("@2019-01", 1, 2),
            ("@0.8.9", 1, 2),
            ("@0.9.0", 2, 2),
            ("@v0.11.2.post1", 2, 2),
            ("@1.0.0", 3, 1),
            ("@77", 3, 1),
        ] {
            let runtime = Runtime::from_bytes(&format!("stack{version}"), PROFILE.as_bytes()).unwrap();
            assert_eq!((runtime.streams, runtime.workers), (streams, workers), "{version}");
        }
    }

    #[test]
    fn a_version_that_means_nothing_is_refused() {
        for spec in ["graph@", "graph@latest", "graph@2025-13"] {
            assert!(
                Runtime::from_spec(spec).is_err_and(|error| error.help().is_some()),
                "{spec}"
            );
        }
    }
}
