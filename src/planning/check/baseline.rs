//! Baseline files: a report's figures, and what they were made from. Nothing in one depends on where it was written.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::cluster::{Cluster, split_count};
use crate::error::{Error, Located, Result, ensure};
use crate::files;
use crate::import::transformer::presets;
use crate::planning::diff::{self, Snapshot};
use crate::report::Report;
use crate::runtime::{self, Runtime};
use crate::scenario::{Job, Scenario};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Keys of a device or a runtime that no figure depends on.
const PROSE: [&str; 7] = [
    "description",
    "source",
    "caveat",
    "unconfirmed",
    "price_date",
    "reports_as",
    "format",
];
const LISTED_KEYS: usize = 4;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Baseline {
    format: u64,
    /// The version that wrote it.
    dryfit: String,
    /// The settings that the scenario gives.
    given: Map<String, Value>,
    /// The `model`; the user's `cluster`, `runtime`, `costs` and `inputs` files; and the `device` and the runtime's
    /// `profile`, as they are with dryfit's defaults filled in.
    inputs: BTreeMap<String, Input>,
    pub report: Snapshot,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Input {
    built_in: bool,
    /// The keys of a description, or the length and checksum of a file.
    values: Map<String, Value>,
}

/// Why figures may differ from their baseline.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Cause {
    /// It lies in dryfit, not in the user's files.
    pub is_dryfit: bool,
    pub message: String,
}

impl Input {
    fn file(path: &Path) -> Result<Self> {
        let (bytes, mut checksum) = (files::map(path)?, flate2::Crc::new());
        checksum.update(&bytes);
        let values = [
            ("bytes", bytes.len().into()),
            ("crc32", format!("{:08x}", checksum.sum()).into()),
        ];
        Ok(Self {
            built_in: false,
            values: values.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
        })
    }

    fn described(built_in: bool, description: impl Serialize) -> Result<Self> {
        fn flatten(path: &str, value: Value, values: &mut Map<String, Value>) {
            match value {
                Value::Object(pairs) => {
                    for (key, value) in pairs.into_iter().filter(|(key, _)| !PROSE.contains(&key.as_str())) {
                        flatten(
                            &if path.is_empty() { key } else { format!("{path}.{key}") },
                            value,
                            values,
                        );
                    }
                }
                Value::Array(items) if items.iter().all(Value::is_object) => {
                    for (index, item) in items.into_iter().enumerate() {
                        flatten(&format!("{path}[{index}]"), item, values);
                    }
                }
                value if diff::is_given(&value) => _ = values.insert(path.to_owned(), value),
                _ => {}
            }
        }
        let mut values = Map::new();
        flatten("", serde_json::to_value(description).map_err(Error::new)?, &mut values);
        Ok(Self { built_in, values })
    }
}

/// The settings that are set, with each path cut down to its file's name.
fn portable(mut settings: Map<String, Value>) -> Map<String, Value> {
    let name_of = |path: &str| {
        Path::new(path)
            .file_name()
            .map_or_else(|| path.to_owned(), |name| name.to_string_lossy().into_owned())
    };
    for key in ["model", "cluster", "runtime", "costs", "inputs"] {
        if let Some(Value::String(text)) = settings.get_mut(key) {
            *text = match split_count(text) {
                Ok((Some(count), path)) if key == "cluster" => format!("{count}x{}", name_of(path)),
                _ => name_of(text),
            };
        }
    }
    settings.remove("from");
    for path in settings
        .get_mut("family")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        *path = name_of(path.as_str().unwrap_or_default()).into();
    }
    settings.retain(|_, value| diff::is_given(value));
    settings
}

impl Baseline {
    /// `scenario` is as the user gave it, and `job` has a number for any `max`.
    pub fn new(scenario: &Scenario, job: &Job, report: &Report) -> Result<Self> {
        let settings = &job.resolved;
        let [cluster, runtime] = [&settings.cluster, &settings.runtime].map(|spec| spec.as_deref().unwrap_or_default());
        let model = match &job.model().path {
            Some(path) => Input::file(path)?,
            None => Input::described(true, presets::find(&scenario.model))?,
        };
        let devices: BTreeMap<_, _> = job
            .target
            .cluster
            .members
            .iter()
            .map(|member| (&member.device.name, &member.device.entry))
            .collect();
        let is_host = cluster.eq_ignore_ascii_case("host");
        let mut inputs = BTreeMap::from([
            ("model", model),
            ("device", Input::described(!is_host, devices)?),
            ("profile", Input::described(true, Runtime::from_spec(runtime)?)?),
        ]);
        for (role, path) in [
            ("cluster", Cluster::file_in(cluster)),
            ("runtime", runtime::file_in(runtime)),
        ] {
            if let Some(path) = path {
                inputs.insert(role, Input::described(false, files::read_document(path)?)?);
            }
        }
        for (role, path) in [("costs", &settings.costs), ("inputs", &settings.inputs)] {
            inputs.extend(
                path.as_ref()
                    .map(|path| Input::file(Path::new(path)))
                    .transpose()?
                    .map(|input| (role, input)),
            );
        }
        let mut given = Map::from_iter([("model".to_owned(), scenario.model.clone().into())]);
        given.extend(scenario.settings.json());
        let mut report = Snapshot::of(report)?;
        report.scenario = portable(report.scenario);
        let inputs = inputs
            .into_iter()
            .map(|(role, input)| (role.to_owned(), input))
            .collect();
        Ok(Self {
            format: files::FORMAT,
            dryfit: VERSION.to_owned(),
            given: portable(given),
            inputs,
            report,
        })
    }

    pub fn read(path: &Path) -> Result<Self> {
        let parse = |document: Value| {
            files::check_format(&document).at(|| path.display())?;
            files::from_json(&document).at(|| path.display())
        };
        let read = || {
            ensure!(
                path.exists(),
                "{} does not exist",
                path.display(),
                help("write this baseline with --update, and commit it")
            );
            parse(files::read_document(path)?)
        };
        read().map_err(|error| error.or_help("restore the baseline, or write a new one with --update"))
    }

    pub fn write(&self, path: &Path, sink: &mut dyn files::Sink) -> Result<()> {
        sink.write(path, &mut |out| {
            serde_json::to_writer_pretty(&mut *out, self)
                .map_err(Into::into)
                .and_then(|()| writeln!(out))
        })
    }

    /// What has changed on the way to `now`, the user's own files first.
    pub fn causes(&self, now: &Self) -> Vec<Cause> {
        let edited = diff::settings(&self.given, &now.given);
        let is_edited = |flags: &[&str]| edited.iter().any(|change| flags.contains(&change.name.as_str()));
        let differences = |role: &str| {
            let (old, new) = self.inputs.get(role).zip(now.inputs.get(role))?;
            Some((old.built_in && new.built_in, diff::settings(&old.values, &new.values)))
                .filter(|(_, keys)| !keys.is_empty())
        };
        let mut causes = Vec::new();
        if !edited.is_empty() {
            causes.push(Cause {
                is_dryfit: false,
                message: format!("the scenario changed: {}", listed(&edited)),
            });
        }
        for role in now.inputs.keys().map(String::as_str) {
            // A description also changes when the user picks or edits another.
            let is_explained = match role {
                "device" => {
                    is_edited(&["cluster", "capacity", "host-memory", "price"]) || differences("cluster").is_some()
                }
                "profile" => {
                    self.report.scenario.get("runtime") != now.report.scenario.get("runtime") && !edited.is_empty()
                        || differences("runtime").is_some()
                }
                _ => is_edited(&[role]),
            };
            let Some((is_dryfit, keys)) = differences(role).filter(|_| !is_explained) else {
                continue;
            };
            let message = match (is_dryfit, role) {
                (true, "profile") => format!("dryfit's catalogue changed this runtime: {}", listed(&keys)),
                (true, _) => format!("dryfit's catalogue changed this {role}: {}", listed(&keys)),
                (false, "device") => format!("this machine differs: {}", listed(&keys)),
                (false, "cluster" | "runtime") => format!("the {role} file changed: {}", listed(&keys)),
                (false, _) => format!("the {role} file changed"),
            };
            causes.push(Cause { is_dryfit, message });
        }
        if self.dryfit != now.dryfit {
            causes.push(Cause {
                is_dryfit: true,
                message: format!("dryfit's version changed from {} to {}", self.dryfit, now.dryfit),
            });
        }
        if causes.is_empty() {
            causes.push(Cause {
                is_dryfit: true,
                message:
                    "every input is the same, so this build of dryfit computes differently, or the baseline was edited"
                        .to_owned(),
            });
        }
        causes.sort_by_key(|cause| cause.is_dryfit);
        causes
    }
}

/// Keys whose value changed come before those that were added.
fn listed(changes: &[diff::Change]) -> String {
    let mut changes: Vec<&diff::Change> = changes.iter().collect();
    changes.sort_by_key(|change| change.before.is_none());
    let text = |amount: &Option<diff::Amount>| amount.as_ref().map_or_else(|| "unset".to_owned(), ToString::to_string);
    let each = changes.iter().take(LISTED_KEYS).map(|change| {
        format!(
            "{} from {} to {}",
            change.name,
            text(&change.before),
            text(&change.after)
        )
    });
    let more = (changes.len() > LISTED_KEYS).then(|| format!("and {} more", changes.len() - LISTED_KEYS));
    each.chain(more).collect::<Vec<_>>().join(", ")
}
