//! What a recipe states, in dryfit's terms, and the reading of the files and the command line that make it up.

use std::path::{Path, PathBuf};

use super::keys::{Entry, Keys, redacted};
use super::tools::{self, Tool, accelerate};
use super::{document, models, words};
use crate::cache::Shared;
use crate::cluster::Cluster;
use crate::error::{ErrorKind, Located, Result, bail, ensure, error};
use crate::graph::Guesses;
use crate::import::transformer::{Architecture, presets};
use crate::import::{Model, hub};
use crate::scenario::{Scenario, Settings, Sources};
use crate::serving::Options;

const MOST_LISTED: usize = 12;

/// Every setting that is `None` is left to the runtime's profile.
#[derive(Debug, Clone, Default)]
pub struct Stated {
    /// The name under which dryfit found the model.
    pub model: Option<String>,
    /// The recipe's own name for it.
    pub checkpoint: Option<String>,
    pub settings: Settings,
    pub options: Options,
    /// How many it would be started on.
    pub devices: Option<u64>,
    /// Optimizer steps in the whole run.
    pub steps: Option<u64>,
    /// The engine shortens its context to what its cache holds.
    pub fits_context: bool,
    pub guesses: Guesses,
}

#[derive(Debug, Clone)]
pub struct Recipe {
    pub stated: Stated,
    /// The first is that of the tool which starts it.
    pub parts: Vec<Part>,
}

/// The settings that a recipe has for one tool.
#[derive(Debug, Clone)]
pub struct Part {
    pub tool: &'static Tool,
    /// If they have one to themselves.
    pub file: Option<String>,
    /// The names of the keys that have a value.
    pub keys: Vec<String>,
    /// Those among them that a command line lays over the file.
    pub overrides: Vec<String>,
}

pub struct Reading<'a> {
    sources: &'a Sources,
    /// The user's own model and flags.
    pub given: &'a Scenario,
    /// Files, by name, that exist only as text.
    pub drafts: &'a [(String, String)],
    pub cluster: Shared<Cluster>,
    /// The question is about a server under load.
    pub serves: bool,
    pub stated: Stated,
    configs: Vec<(&'static Tool, Keys)>,
}

impl<'a> Reading<'a> {
    pub fn new(sources: &'a Sources, given: &'a Scenario, serves: bool) -> Result<Self> {
        Ok(Self {
            sources,
            given,
            drafts: &[],
            cluster: sources.cluster(&mut given.settings.clone())?,
            serves,
            stated: Stated::default(),
            configs: Vec::new(),
        })
    }

    pub fn read(mut self, files: &[String], command: Option<&str>) -> Result<Recipe> {
        for file in files {
            let keys = self.open(Path::new(file))?;
            let tool = tools::of_keys(&keys).ok_or_else(|| {
                error!(
                    "this is not a config that dryfit knows",
                    help(
                        "give one of axolotl (it has `base_model`), LLaMA-Factory (`model_name_or_path`), DeepSpeed, \
                        accelerate, torchtitan, vLLM or SGLang; a model or a scenario file goes without --from"
                    )
                )
                .at(file)
            })?;
            self.add(tool, keys);
        }
        if let Some(line) = command {
            self.add_command(line)?;
        }
        let tools = || self.configs.iter().map(|(tool, _)| *tool);
        let starter = tools().find(|tool| !tool.programs.is_empty());
        let excludes = |one: &Tool, other: &Tool| one != other && !(one.trains && other.programs.is_empty());
        if let Some((one, other)) = starter.and_then(|one| Some((one, tools().find(|other| excludes(one, other))?))) {
            bail!(
                "there are settings for both {} and {}",
                one.name,
                other.name,
                help("give those of one run")
            );
        }
        let mut parts: Vec<Part> = Vec::new();
        // A tool's files name only those of later tools, whose settings win.
        for &tool in tools::ALL {
            let Some(index) = self.configs.iter().position(|(own, _)| *own == tool) else {
                continue;
            };
            let (_, keys) = self.configs.remove(index);
            (tool.read)(&mut self, &keys)?;
            let origin = keys.origin().map(|origin| origin.name.clone());
            self.list_unread(tool, &keys, origin.as_deref().unwrap_or(tool.name));
            let is_own =
                |name: &String| name != words::PLACE && parts.iter().all(|part| part.file.as_ref() != Some(name));
            let (file, overrides, keys) = (origin.filter(is_own), keys.options(), keys.names());
            parts.push(Part {
                tool,
                file,
                keys,
                overrides,
            });
        }
        Ok(Recipe {
            stated: self.stated,
            parts,
        })
    }

    fn add(&mut self, tool: &'static Tool, keys: Keys) {
        match self.configs.iter_mut().find(|(own, _)| *own == tool) {
            Some((_, earlier)) => earlier.extend(keys),
            None => self.configs.push((tool, keys)),
        }
    }

    fn add_command(&mut self, line: &str) -> Result<()> {
        let line = words::parse(line).at(|| words::PLACE)?;
        let (launcher, mut keys) = (&line.launcher, line.keys);
        for name in &line.variables {
            let warning = format!("`${name}` is not expanded, so any options in it are missed");
            self.stated.guesses.warn(warning);
        }
        if line.may_be_cut {
            let warning = "the next line of the script is read as another command, so any options in it are missed; \
                if it belongs to this one, end the line before it with `\\`";
            self.stated.guesses.warn(warning.to_owned());
        }
        for other in &line.further {
            self.stated.guesses.warn(format!(
                "only one command of the script is simulated, the first for {}; give the other for {} on its own",
                line.tool.name, other.name
            ));
        }
        // What a launcher is told may be a word, such as `gpu`, or a variable.
        let count = |names| launcher.count(names).ok().flatten();
        let per_node = count("nproc_per_node|num_gpus|NGPU|NPROC_PER_NODE");
        let nodes = launcher
            .count("nnodes|num_nodes|NNODES")
            .ok()
            .map(|nodes| nodes.unwrap_or(1));
        self.stated.devices = per_node.zip(nodes).map(|(each, nodes)| each.saturating_mul(nodes));
        let visible = launcher.text("CUDA_VISIBLE_DEVICES").filter(|list| !list.contains('$'));
        if let Some(count) = visible.map(|list| list.split(',').count() as u64) {
            self.stated.devices.get_or_insert(count);
            let devices = self.cluster.main().count;
            if count < devices.min(self.cluster.per_host()) {
                self.stated.guesses.warn(format!(
                    "CUDA_VISIBLE_DEVICES leaves it {count} of the cluster's {devices} devices, and all are simulated; \
                    give --cluster that count"
                ));
            }
        }
        for (variable, key) in [
            ("CONFIG_FILE", "job.config_file"),
            ("MODULE", "module"),
            ("CONFIG", "config"),
        ] {
            if let Some(entry) = launcher.get(variable).filter(|_| *line.tool == tools::torchtitan::TOOL) {
                keys.add(&entry.origin, key, entry.value.clone());
            }
        }
        self.add_with_file(line.tool, keys)?;
        if line.is_accelerate {
            self.add_with_file(&accelerate::TOOL, line.launcher)?;
        }
        Ok(())
    }

    /// Options, over the config file that one of them names.
    fn add_with_file(&mut self, tool: &'static Tool, options: Keys) -> Result<()> {
        if let Some(entry) = options.get(tool.file_option) {
            let file = self.open_named(entry)?;
            self.add(tool, file);
        }
        self.add(tool, options);
        Ok(())
    }

    /// Takes in the config of `tool` that `key` holds or names, unless `--from` gave another. Returns whether there is one.
    pub fn include(&mut self, tool: &'static Tool, keys: &Keys, key: &str) -> Result<bool> {
        let (inline, named) = (keys.section(key), keys.get(key));
        if self.will_read(tool) {
            return Ok(true);
        }
        let named = named.filter(|entry| entry.value.is_string());
        let config = inline.map(Ok).or_else(|| Some(self.open_named(named?))).transpose()?;
        Ok(config.map(|config| self.add(tool, config)).is_some())
    }

    pub fn will_read(&self, tool: &Tool) -> bool {
        self.configs.iter().any(|(own, _)| *own == tool)
    }

    fn open(&self, path: &Path) -> Result<Keys> {
        let name = path.to_string_lossy();
        match self.drafts.iter().find(|(own, _)| *own == name) {
            Some((_, text)) => document::keys(&name, text),
            None => document::keys(&name, &self.sources.text(path)?),
        }
    }

    fn is_in_memory(&self, path: &Path) -> bool {
        let name = path.to_string_lossy();
        self.sources.given.files.contains_key(&*name) || self.drafts.iter().any(|(own, _)| *own == name)
    }

    /// The path that a key names: beside its file, in that file's parent folders, or in the current one.
    fn find(&self, entry: &Entry) -> Option<PathBuf> {
        let (name, folder) = (PathBuf::from(entry.text()), entry.origin.folder());
        let absolute = std::path::absolute(folder.join(".")).unwrap_or_default();
        let parents = absolute.ancestors().filter(|_| entry.origin.text.is_some());
        let nearby = folder
            .ancestors()
            .take_while(|folder| !folder.as_os_str().is_empty() && !folder.ends_with(".."));
        let beside = std::iter::once(folder)
            .chain(nearby)
            .chain(parents)
            .map(|folder| folder.join(&name));
        let found = beside
            .chain([name.clone()])
            .find(|path| self.is_in_memory(path) || path.exists());
        // Files that are dropped on a page have no folders.
        found.or_else(|| Some(PathBuf::from(name.file_name()?)).filter(|bare| self.is_in_memory(bare)))
    }

    fn open_named(&self, entry: &Entry) -> Result<Keys> {
        let name = path_in(entry)?;
        let Some(path) = self.find(entry) else {
            let help = match entry.origin.text {
                Some(_) => "put it beside that file or in one of its parent folders, or give it with --from",
                None => "run this in the folder where the command runs",
            };
            let error = error!("there is no file {name}", help("{help}"));
            return Err(error.with_kind(ErrorKind::NotFound).at(entry.place()));
        };
        self.open(&path)
    }

    fn list_unread(&mut self, tool: &Tool, keys: &Keys, subject: &str) {
        keys.allow_all(&[tools::HARMLESS, tool.harmless]);
        let unread = keys.unread();
        let listed: Vec<String> = unread.iter().take(MOST_LISTED).map(|key| format!("`{key}`")).collect();
        let more = match unread.len() - listed.len() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        if !listed.is_empty() {
            let subject = if subject == words::PLACE { tool.name } else { subject };
            let message = format!("not modelled, and may change the cost: {}{more}", listed.join(", "));
            self.guess(subject, message);
        }
    }

    pub fn guess(&mut self, subject: &str, message: impl Into<String>) {
        self.stated.guesses.add(subject, redacted(&message.into()));
    }

    pub fn has_own_model(&self) -> bool {
        !self.given.model.is_empty()
    }

    /// Notes the model that one of these keys names.
    pub fn name_model(&mut self, keys: &Keys, names: &str) -> Result<()> {
        let Some(entry) = keys.get(names) else { return Ok(()) };
        if self.has_own_model() {
            self.stated.checkpoint = path_in(entry).ok();
            return Ok(());
        }
        let name = path_in(entry)?;
        let local = self.find(entry).map(|path| path.to_string_lossy().into_owned());
        self.stated.model = local.or_else(|| self.find_model(&name)).or(Some(name.clone()));
        self.stated.checkpoint = Some(name);
        let help = "name the model before --from: its config.json, or one from `dryfit models`";
        self.model()
            .map(drop)
            .map_err(|error| error.or_help(help).at(entry.place()))
    }

    /// The name under which dryfit can open a model: its own, or that of the preset which it seems to be a copy of.
    pub fn find_model(&mut self, name: &str) -> Option<String> {
        let is_here = self.is_in_memory(Path::new(name)) || Path::new(name).exists() || hub::cached(name).is_some();
        if is_here || presets::find(name).is_some() || (self.given.settings.download && hub::is_id(name)) {
            return Some(name.to_owned());
        }
        let preset = models::namesake(name).filter(|_| !name.contains("://"))?;
        self.guess(
            name,
            format!("it is not here, and is taken to have the sizes of {preset}"),
        );
        Some(preset.to_owned())
    }

    /// The one that is simulated: the user's own, or else the recipe's.
    pub fn model(&self) -> Result<Shared<Model>> {
        let mut scenario = self.given.clone();
        if !self.has_own_model() {
            scenario.model = self.stated.model.clone().ok_or_else(no_model)?;
        }
        self.sources.model_of(&scenario)
    }

    pub fn architecture(&self) -> Result<Architecture> {
        let model = self.model()?;
        let missing = || {
            error!(
                "{} is not a language model's config",
                model.name,
                help("pass its config.json")
            )
        };
        model.architecture.clone().ok_or_else(missing)
    }

    /// The devices that the run is taken to have.
    pub fn devices(&self) -> u64 {
        match self.cluster.main().count {
            1 => self.stated.devices.unwrap_or(1),
            count => count,
        }
    }
}

pub fn no_model() -> crate::Error {
    error!(
        "no model is named",
        help("give one first: a file, a folder, a name from `dryfit models`, or a recipe that names one")
    )
    .with_kind(ErrorKind::Usage)
}

/// A path or an id. A URL is never shown, since it may hold a password.
fn path_in(entry: &Entry) -> Result<String> {
    let name = entry.text();
    let has_token = name
        .split_whitespace()
        .any(|word| !word.contains(['/', '.']) && redacted(word) != word);
    if name.contains('$') || has_token || !entry.value.is_string() {
        return Err(entry.unfit("a path"));
    }
    let check = || {
        ensure!(
            !name.contains("://"),
            "it is a URL",
            help("download it, and give its path")
        );
        Ok(name)
    };
    check().at(|| entry.place())
}
