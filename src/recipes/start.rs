//! A scenario with its recipe read in, and what that adds to the answer.

use serde_json::{Map, Value};

use super::launch::Launcher;
use super::reading::{Reading, Recipe, Stated, no_model};
use crate::cluster::{Cluster, split_count};
use crate::error::{Result, ensure};
use crate::graph::Guess;
use crate::report::{Launch, Report, ServingReport};
use crate::scenario::{Extent, Scenario, Settings, flag_texts};
use crate::serving::{Options, Service};
use crate::simulator::Simulator;

/// What a scenario is wanted for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Aim {
    Run,
    Serve,
    /// A search, to which the recipe's own layout is only one candidate.
    BestPlan,
    CheapestService,
    /// One combination of a sweep, which sets or unsets these flags.
    Sweep {
        varied: Vec<String>,
        serves: bool,
    },
}

impl Aim {
    fn serves(&self) -> bool {
        matches!(
            self,
            Self::Serve | Self::CheapestService | Self::Sweep { serves: true, .. }
        )
    }

    /// The recipe's settings that are left open.
    fn open_flags(&self) -> String {
        let flags = match self {
            Self::Sweep { varied, .. } => &varied.join(" "),
            Self::Run | Self::Serve => "",
            Self::BestPlan => {
                "batch accumulate tp pp cp ep expert-tp zero shard-group schedule virtual-stages sequence-parallel \
                 recompute recompute-layers"
            }
            Self::CheapestService => "tp pp ep attention-dp",
        };
        flags.to_owned()
    }
}

/// A flag that changes a recipe's setting also drops those of the recipe that go with it.
const DEPENDENTS: &[(&str, &str)] = &[
    ("global-batch", "accumulate"),
    ("accumulate", "global-batch"),
    ("pp", "schedule virtual-stages"),
    ("schedule", "virtual-stages"),
    ("virtual-stages", "schedule"),
    ("tp", "expert-tp"),
    ("zero", "shard-group"),
    ("recompute", "recompute-layers"),
    ("method", "rollouts prompt"),
    ("seq", "prompt"),
    ("output", "prompt"),
    ("max-model-len", "prompt"),
    ("tokens", "samples"),
    ("lora", "master-weights"),
];

/// What is left of the `stated` settings beside the `given` ones, as flags and their texts.
fn remaining(stated: &Map<String, Value>, given: &Map<String, Value>, open: &str) -> Result<Vec<(String, String)>> {
    let unset = both((&Settings::default(), &Options::default()));
    let is_changed = |flag: &str| given[flag] != unset[flag] && given[flag] != stated[flag];
    let changed = DEPENDENTS.iter().filter(|(flag, _)| is_changed(flag));
    let dropped = changed.map(|&(_, dependents)| dependents).chain([open]);
    let mut dropped: Vec<&str> = dropped.flat_map(str::split_whitespace).collect();
    let has_no_adapter = dropped.contains(&"lora") && given["lora"].is_null();
    dropped.extend(["lora-targets", "lora-dropout"].into_iter().filter(|_| has_no_adapter));
    let mut flags = Vec::new();
    for (flag, value) in stated {
        if *value != unset[flag] && given[flag] == unset[flag] && !dropped.contains(&flag.as_str()) {
            flags.extend(flag_texts(value, false)?.into_iter().map(|text| (flag.clone(), text)));
        }
    }
    Ok(flags)
}

pub struct Start {
    /// It names no recipe, and asks for no launch.
    pub scenario: Scenario,
    pub options: Options,
    aim: Aim,
    recipe: Option<Recipe>,
    /// How many the recipe starts.
    devices: Option<u64>,
    files: Vec<String>,
    launches: bool,
}

impl Start {
    /// The settings that are its own.
    pub const FLAGS: &[&str] = &["from", "from-command", "launch"];

    /// Reads the recipe that `given` names, if any, and lays the given flags over it.
    pub fn new(simulator: &Simulator, given: &Scenario, options: &Options, aim: Aim) -> Result<Self> {
        let mut scenario = given.clone();
        let files = std::mem::take(&mut scenario.settings.from);
        let command = scenario.settings.from_command.take();
        let launches = std::mem::take(&mut scenario.settings.launch);
        let mut start = Self {
            scenario,
            options: options.clone(),
            aim,
            recipe: None,
            devices: None,
            files,
            launches,
        };
        if !start.files.is_empty() || command.is_some() {
            let reading = Reading::new(&simulator.sources, &start.scenario, start.aim.serves())?;
            let mut recipe = reading.read(&start.files, command.as_deref())?;
            start.take_in(simulator, &mut recipe)?;
            start.recipe = Some(recipe);
        }
        if start.scenario.model.is_empty() {
            return Err(no_model());
        }
        Ok(start)
    }

    pub fn service(&self) -> Service {
        Service {
            scenario: self.scenario.clone(),
            options: self.options.clone(),
        }
    }

    fn take_in(&mut self, simulator: &Simulator, recipe: &mut Recipe) -> Result<()> {
        let (tool, stated) = (recipe.parts[0].tool, &mut recipe.stated);
        ensure!(
            !(stated.settings.train && self.aim.serves()),
            "these are the settings of a training run, for {}",
            tool.name,
            help("give them to `dryfit run` or `dryfit plan`")
        );
        if self.scenario.model.is_empty() {
            self.scenario.model = stated.model.clone().unwrap_or_default();
        }
        let devices = self.count_devices(simulator, stated)?;
        let mut settings = stated.settings.clone();
        let has_data = self
            .scenario
            .settings
            .tokens
            .or(self.scenario.settings.samples)
            .is_some();
        settings.epochs = settings.epochs.filter(|_| has_data);
        if self.aim == Aim::BestPlan {
            settings.global_batch = global_batch(&settings, devices);
        }
        let [own, given] = [(&settings, &stated.options), (&self.scenario.settings, &self.options)].map(both);
        let mut foreign = Vec::new();
        for (flag, text) in remaining(&own, &given, &self.aim.open_flags())? {
            let is_option = Service::FLAGS.iter().any(|option| option.name == flag);
            let suits_server = Service::SCENARIO_FLAGS.contains(&flag.as_str());
            match (is_option, self.aim.serves()) {
                (true, true) => self.options.set(&flag, &text)?,
                (true, false) if flag == "prefix-caching" => {}
                (false, serves) if !serves || suits_server => self.scenario.settings.set(&flag, &text)?,
                _ => foreign.push(format!("--{flag} {text}")),
            }
        }
        if !foreign.is_empty() {
            let other = if self.aim.serves() { "run" } else { "serving" };
            let message = format!("left out, since only `dryfit {other}` has it: {}", foreign.join(", "));
            stated.guesses.add("recipe", message);
        }
        let merged = &mut self.scenario.settings;
        if merged.tokens.or(merged.samples).is_none() {
            let samples = stated.steps.zip(global_batch(merged, devices));
            merged.samples = samples.and_then(|(steps, batch)| steps.checked_mul(batch));
        }
        if merged.runtime == settings.runtime {
            self.scenario.refuses = (tool.refuses)(&settings);
        }
        if stated.fits_context && self.aim.serves() {
            // Its cache then has only to hold the load's longest request.
            let load = simulator.load(&self.service())?;
            let longest = load.longest();
            self.scenario.settings.max_model_len = load.generates.then_some(longest.prompt + longest.output);
        }
        Ok(())
    }

    /// Settles the cluster, and returns its count of devices.
    fn count_devices(&mut self, simulator: &Simulator, stated: &mut Stated) -> Result<u64> {
        // An engine's count follows from its layout, which a flag or a search may change.
        let has_own_layout = self.scenario.settings.tp.or(self.scenario.settings.pp).is_none();
        let is_kept = stated.settings.train || (has_own_layout && self.aim != Aim::CheapestService);
        self.devices = stated.devices.filter(|_| is_kept);
        let spec = self.scenario.settings.cluster.as_deref();
        self.scenario.settings.cluster = spec.map(|spec| self.cluster(simulator, spec)).transpose()?;
        let devices = simulator
            .sources
            .cluster(&mut self.scenario.settings.clone())?
            .main()
            .count;
        if let Some(own) = self.devices.filter(|&own| stated.settings.train && own != devices) {
            let message = format!("the recipe starts {own} processes, and all {devices} of the cluster are simulated");
            stated.guesses.add("devices", message);
        }
        Ok(devices)
    }

    /// The value of `--cluster` for `spec`. One device with no count gets the recipe's own.
    pub fn cluster(&self, simulator: &Simulator, spec: &str) -> Result<String> {
        let mut settings = Settings {
            cluster: Some(spec.to_owned()),
            ..Settings::default()
        };
        let is_bare = split_count(spec.trim())?.0.is_none() && spec != "host";
        let is_device = |cluster: &Cluster| cluster.main().count == 1 && cluster.instance.is_none();
        match self.devices.filter(|&own| own > 1 && is_bare) {
            Some(own) if is_device(&*simulator.sources.cluster(&mut settings)?) => settings.cluster_of(own),
            _ => Ok(spec.to_owned()),
        }
    }

    fn launcher<'a>(&'a self, simulator: &'a Simulator) -> Launcher<'a> {
        Launcher {
            simulator,
            recipe: self.recipe.as_ref(),
            base: &self.scenario,
            serves: self.aim.serves(),
        }
    }

    fn remark(&self, echo: &mut Map<String, Value>, guesses: &mut Vec<Guess>, warnings: &mut Vec<String>) {
        echo.insert("from".to_owned(), self.files.clone().into());
        echo.insert("from-command".to_owned(), Value::Null);
        echo.insert("launch".to_owned(), self.launches.into());
        if let Some(recipe) = &self.recipe {
            warnings.extend_from_slice(recipe.stated.guesses.warnings());
            guesses.splice(..0, recipe.stated.guesses.clone().into_vec());
        }
    }

    /// That nothing can be launched is a warning, beside an answer that still holds.
    fn launch(&self, simulator: &Simulator, args: &[String], warnings: &mut Vec<String>) -> Option<Launch> {
        let launch = self.launches.then(|| self.launcher(simulator).launch(args))?;
        let warn = |error: crate::Error| warnings.push(error.one_line());
        launch.map_err(warn).ok()
    }

    /// Adds the recipe's guesses and the launch lines to the report of the run that has these arguments.
    pub fn finish(&self, simulator: &Simulator, args: &[String], report: &mut Report) {
        self.remark(&mut report.scenario, &mut report.guesses, &mut report.warnings);
        report.launch = self.launch(simulator, args, &mut report.warnings);
        for fix in report
            .fixes
            .iter_mut()
            .filter(|_| self.launches || self.recipe.is_some())
        {
            fix.launch = self.launcher(simulator).launch(&fix.args).ok();
        }
    }

    /// Likewise for a server.
    pub fn finish_serving(&self, simulator: &Simulator, args: &[String], report: &mut ServingReport) {
        self.remark(&mut report.scenario, &mut report.guesses, &mut report.warnings);
        report.launch = self.launch(simulator, args, &mut report.warnings);
    }
}

/// The samples in one step on so many devices.
fn global_batch(settings: &Settings, devices: u64) -> Option<u64> {
    let split = [settings.tp, settings.pp, settings.cp].into_iter().flatten();
    let replicas = split.fold(devices, |left, size| left / size.max(1)).max(1);
    let batch = settings.batch.and_then(Extent::exact);
    let passes = || batch?.checked_mul(settings.accumulate?)?.checked_mul(replicas);
    settings.global_batch.or_else(passes)
}

/// Every flag of a run and of a server, by its name.
pub fn both((settings, options): (&Settings, &Options)) -> Map<String, Value> {
    settings.json().into_iter().chain(options.json()).collect()
}
