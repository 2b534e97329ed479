//! Scenario files against their baselines and limits.

mod baseline;
mod rules;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde::Serialize;

use self::baseline::Baseline;
pub use self::baseline::Cause;
pub use self::rules::Rules;
use super::diff::{self, Comparison, Snapshot};
use crate::error::{Located, Result, ensure};
use crate::files::{self, FileSet};
use crate::report::{FormatVersion, Guess};
use crate::scenario::Scenario;
use crate::simulator::Simulator;
use crate::units::Share;

#[derive(Debug, Clone, Default)]
pub struct Options {
    /// Write the baselines, and judge only the limits.
    pub update: bool,
    pub tolerance: Option<Share>,
    /// Flags and their values, laid over every file.
    pub overrides: Vec<(String, String)>,
}

#[derive(Debug, Clone, Serialize)]
pub struct CheckReport {
    pub format: FormatVersion,
    pub passed: bool,
    /// The baselines were written.
    pub updated: bool,
    pub scenarios: Vec<Checked>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Checked {
    /// The file's name without its ending, or its whole path where that is ambiguous.
    pub name: String,
    pub file: String,
    pub baseline: String,
    pub passed: bool,
    #[serde(flatten)]
    pub comparison: Comparison,
    /// Empty when nothing differs from the baseline.
    pub causes: Vec<Cause>,
    pub guesses: Vec<Guess>,
    pub warnings: Vec<String>,
    pub report: Snapshot,
}

struct Judged {
    checked: Checked,
    /// As it would be written now.
    baseline: Baseline,
    inputs: Vec<PathBuf>,
}

fn baseline_of(file: &Path) -> PathBuf {
    file.with_extension("baseline.json")
}

impl Simulator {
    /// No baseline is written until every scenario has been simulated.
    pub(crate) fn check(&self, paths: &[PathBuf], options: &Options) -> Result<CheckReport> {
        let outcomes: Vec<_> = paths
            .par_iter()
            .map(|path| self.check_one(path, paths, options))
            .collect();
        let outcomes = outcomes.into_iter().collect::<Result<Vec<_>>>()?;
        if options.update {
            let inputs: Vec<PathBuf> = outcomes.iter().flat_map(|judged| judged.inputs.clone()).collect();
            let mut baselines = FileSet::open(&inputs);
            // One file may be named in two ways.
            let mut written = BTreeSet::new();
            for (path, judged) in paths.iter().zip(&outcomes) {
                let path = baseline_of(path);
                if written.insert(files::resolve(&path)) {
                    judged.baseline.write(&path, &mut baselines)?;
                }
            }
            baselines.commit()?;
        }
        let scenarios: Vec<Checked> = outcomes.into_iter().map(|judged| judged.checked).collect();
        let passed = scenarios.iter().all(|checked| checked.passed);
        Ok(CheckReport {
            format: FormatVersion::default(),
            passed,
            updated: options.update,
            scenarios,
        })
    }

    fn check_one(&self, path: &Path, all: &[PathBuf], options: &Options) -> Result<Judged> {
        let (place, stored) = (|| path.display(), baseline_of(path));
        let ending = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_recipe = ["yaml", "yml"].contains(&ending.as_str());
        ensure!(
            is_recipe || ending == "toml",
            "{} is not a scenario file",
            place(),
            help("give a recipe.yaml, or write a .toml file with `model = \"net.onnx\"` and flags as keys")
        );
        // A recipe does not name its hardware, so flags have to.
        ensure!(
            !options.update || options.overrides.is_empty() || is_recipe,
            "a baseline that is written with other flags would hide regressions of the file's own scenario",
            help("put the flags in the scenario file, and then --update")
        );
        let document = if is_recipe {
            Default::default()
        } else {
            files::read_document(path)?
        };
        let mut scenario = match is_recipe {
            true => Scenario::new("").with("from", path.display())?,
            false => Scenario::from_document(&document, path.parent().unwrap_or(Path::new(""))).at(place)?,
        };
        options
            .overrides
            .iter()
            .try_for_each(|(flag, text)| scenario.settings.set(flag, text))?;
        let rules: Rules = document
            .get("check")
            .map(files::from_json)
            .transpose()
            .at(|| "[check]")
            .at(place)?
            .unwrap_or_default();
        let earlier = match options.update {
            true => Baseline::read(&stored).ok(),
            false if is_recipe && !stored.exists() => None,
            false => Some(Baseline::read(&stored)?),
        };

        let start = self.start(&scenario);
        let start = if is_recipe { start? } else { start.at(place)? };
        let (sized, simulation) = self.evaluate_sized(&start.scenario).at(place)?;
        let (job, mut report) = (self.job(&sized).at(place)?, simulation.report);
        start.finish(self, &sized.args(), &mut report);
        let now = Baseline::new(&start.scenario, &job, &report).at(place)?;
        if earlier.is_none() && !options.update {
            report
                .warnings
                .push("it has no baseline, so only its fit is checked; --update writes one".to_owned());
        }
        let tolerances = (!options.update).then(|| rules.tolerances(options.tolerance));
        let mut comparison = earlier
            .as_ref()
            .map(|earlier| diff::compare(&earlier.report, &now.report, tolerances))
            .unwrap_or_default();
        let causes = earlier
            .filter(|_| !comparison.changes.is_empty())
            .map(|earlier| earlier.causes(&now))
            .unwrap_or_default();
        if rules.must_fit() && !report.fits {
            comparison
                .failures
                .insert(0, format!("it does not fit: {}", report.need_line()));
        } else if rules.must_fit() && !report.launchable {
            comparison
                .failures
                .insert(0, "its runtime would not start it; a warning says why".to_owned());
        }
        comparison.failures.extend(
            report
                .failure
                .iter()
                .filter(|_| report.fits)
                .map(|failure| failure.line()),
        );
        comparison
            .failures
            .extend(rules.missed(&now.report).at(|| "[check]").at(place)?);

        let mut warnings = report.warnings;
        if job
            .resolved
            .cluster
            .as_deref()
            .is_some_and(|spec| spec.eq_ignore_ascii_case("host"))
        {
            warnings.push("the figures depend on the machine that runs the check; set `cluster`".to_owned());
        }
        let is_ambiguous = all
            .iter()
            .any(|other| other != path && other.file_stem() == path.file_stem());
        let name = path
            .file_stem()
            .filter(|_| !is_ambiguous)
            .unwrap_or(path.as_os_str())
            .to_string_lossy()
            .into_owned();
        let checked = Checked {
            name,
            file: place().to_string(),
            baseline: stored.display().to_string(),
            passed: comparison.failures.is_empty(),
            comparison,
            causes,
            guesses: report.guesses,
            warnings,
            report: now.report.clone(),
        };
        Ok(Judged {
            checked,
            baseline: now,
            inputs: start.scenario.files(),
        })
    }
}
