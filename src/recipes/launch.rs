//! From the arguments of a run to what starts it.
//!
//! Every draft is read back by its tool's own reader. Whatever then differs from the plan is something that the tool
//! cannot be told, and becomes a note.

use serde_json::{Map, Value};

use super::draft::{Draft, Plan, Pool};
use super::reading::{Part, Reading, Recipe};
use super::start::both;
use super::tools::{self, Tool};
use super::{edits, models};
use crate::error::{Result, bail, error};
use crate::graph::DType;
use crate::report::{Edit, Launch};
use crate::scenario::{Arity, Extent, Flag, Optimizer, Recompute, Scenario, Settings, defaults};
use crate::serving::{Options, Service};
use crate::simulator::Simulator;

/// The settings that are a tool's to decide.
const DECIDED: &str = "batch seq precision weight-precision kv-precision attention fused-kernels step-tokens \
    step-sequences memory-fraction max-model-len gpu-layers cpu-experts optimizer lora lora-targets lora-dropout \
    loss multi-token \
    master-weights recompute recompute-layers gradient-precision offload method global-batch tp pp cp ep expert-tp zero \
    shard-group overlap schedule virtual-stages sequence-parallel prefix-caching attention-dp speculate";

pub struct Launcher<'a> {
    pub simulator: &'a Simulator,
    pub recipe: Option<&'a Recipe>,
    /// The scenario as it was asked, of which fixes and plans are variants.
    pub base: &'a Scenario,
    pub serves: bool,
}

/// The inverse of [`Service::args`].
fn parse_args(args: &[String]) -> Result<(Scenario, Options)> {
    let mut words = args.iter().map(String::as_str);
    let (mut scenario, mut options) = (Scenario::new(words.next().unwrap_or_default()), Options::default());
    while let Some(word) = words.next() {
        let (name, attached) = word
            .split_once('=')
            .map_or((word, None), |(name, text)| (name, Some(text)));
        let is_named = |flag: &&Flag| flag.name == name.trim_start_matches('-');
        let option = Service::FLAGS.iter().find(is_named);
        let flag = option.or(Scenario::FLAGS.iter().find(is_named));
        let switch = flag.filter(|flag| flag.arity == Arity::Switch).map(|_| "true");
        let text = attached.or(switch).or_else(|| words.next()).unwrap_or_default();
        match option {
            Some(_) => options.set(name, text)?,
            None => scenario.settings.set(name, text)?,
        }
    }
    Ok((scenario, options))
}

impl Launcher<'_> {
    pub fn launch(&self, args: &[String]) -> Result<Launch> {
        let (scenario, options) = parse_args(args)?;
        let sources = &self.simulator.sources;
        let (model, cluster) = (
            sources.model_of(&scenario)?,
            sources.cluster(&mut scenario.settings.clone())?,
        );
        let Some(architecture) = model.architecture.as_ref().filter(|own| own.is_decoder()) else {
            bail!("--launch has no effect, since it is for a language model's config");
        };
        let (mut settings, layers_by_chunk) = self.settle(&scenario)?;
        let fits_context = self.must_fit_context(&scenario, &settings, architecture.position_limit);
        settings.max_model_len.take_if(|_| fits_context);
        let own_name = self
            .recipe
            .map(|recipe| &recipe.stated)
            .filter(|stated| stated.model.as_ref() == Some(&scenario.model));
        let checkpoint = own_name.and_then(|stated| stated.checkpoint.as_deref());
        let plan = Plan {
            model: &model,
            architecture,
            checkpoint: checkpoint.unwrap_or(models::checkpoint_name(&scenario.model)),
            settings: &settings,
            options: &options,
            devices: cluster.main().count,
            per_node: cluster.per_host(),
            fits_context,
            layers_by_chunk: &layers_by_chunk,
            pool: options.splits_pools().then_some(Pool::Decode),
            parts: self.recipe.map_or(&[], |recipe| &recipe.parts),
        };
        let mut drafts = Vec::new();
        for tool in self.tools(&settings)? {
            let draft = (tool.write)(&plan);
            drafts.push((tool, self.shortfalls(tool, &draft, &scenario, &plan), draft));
        }
        let best = drafts.into_iter().min_by_key(|(_, shortfalls, _)| shortfalls.len());
        let (tool, shortfalls, draft) = best.ok_or_else(|| no_launcher(&settings))?;
        let new_files = draft.files.iter().filter(|file| plan.user_file(file.tool).is_none());
        let mut launch = Launch {
            tool: tool.name.to_owned(),
            command: draft.command(),
            prefill_command: None,
            files: new_files.map(|file| (file.name.clone(), file.text())).collect(),
            edits: self.edits(tool, &draft, &plan),
            differences: shortfalls,
            notes: draft.notes,
        };
        let has_overrides = |part: &Part| part.file.is_some() && part.overrides.len() > 1 && part.tool == tool;
        if !draft.files.is_empty() && plan.parts.iter().any(has_overrides) && settings.train {
            launch.notes.push("keep any other overrides of your command".to_owned());
        }
        if !settings.train {
            self.add_fleet(tool, &plan, &mut launch)?;
        }
        Ok(launch)
    }

    /// The settings that a writer gets, and the layers of each chunk of a pipeline.
    fn settle(&self, scenario: &Scenario) -> Result<(Settings, Vec<u64>)> {
        let mut settings = scenario.settings.clone();
        if settings.train {
            let (_, simulation) = self.simulator.evaluate_sized(scenario)?;
            return Ok((
                simulation.resolved,
                simulation.report.layers_by_chunk.unwrap_or_default(),
            ));
        }
        let sources = &self.simulator.sources;
        let model = sources.model_of(scenario)?;
        let cluster = sources.cluster(&mut settings.clone())?;
        let usual = defaults::generating_runtime(&settings, &model, &cluster.main().device);
        settings.runtime.get_or_insert_with(|| usual.to_owned());
        if !self.serves {
            let resolved = self.simulator.evaluate_sized(scenario)?.1.resolved;
            (settings.batch, settings.prompt, settings.output) = (resolved.batch, resolved.prompt, resolved.output);
            settings.gpu_layers = resolved.gpu_layers;
        }
        Ok((settings, Vec::new()))
    }

    /// Whether the recipe asks for that, or the engine would not start with the model's whole context, `limit`.
    fn must_fit_context(&self, scenario: &Scenario, settings: &Settings, limit: Option<u64>) -> bool {
        let profile = self
            .simulator
            .sources
            .profile(settings.runtime.as_deref().unwrap_or_default());
        if settings.train || !profile.is_ok_and(|profile| profile.needs_whole_context) {
            return false;
        }
        let mut whole = scenario.clone();
        let length = *whole.settings.max_model_len.get_or_insert(limit.unwrap_or(1));
        let is_refused = || self.simulator.evaluate(&whole).is_ok_and(|run| !run.report.launchable);
        self.recipe.is_some_and(|recipe| recipe.stated.fits_context) || (Some(length) == limit && is_refused())
    }

    /// The recipe's own tool if it has this runtime, and otherwise all that do.
    fn tools(&self, settings: &Settings) -> Result<Vec<&'static Tool>> {
        let spec = settings.runtime.as_deref().unwrap_or_default();
        let name = match crate::runtime::built_in(crate::runtime::without_version(spec)) {
            Ok(_) => spec.to_owned(),
            Err(_) => {
                let file = self
                    .simulator
                    .sources
                    .document(crate::runtime::without_version(spec).as_ref())?;
                file["base"].as_str().unwrap_or_default().to_owned()
            }
        };
        let name = crate::names::fold(crate::runtime::without_version(&name));
        let starts = |tool: &&Tool| tool.trains == settings.train && tool.runtimes.contains(&name.as_str());
        let own = self.recipe.map(|recipe| recipe.parts[0].tool).filter(starts);
        Ok(own.map_or_else(
            || tools::ALL.iter().copied().filter(starts).collect(),
            |tool| vec![tool],
        ))
    }

    /// A note for each setting that the tool would not take from the draft.
    fn shortfalls(&self, tool: &Tool, draft: &Draft, scenario: &Scenario, plan: &Plan<'_>) -> Vec<String> {
        let read_back = || {
            let files = draft.texts();
            let mut reading = Reading::new(&self.simulator.sources, scenario, true)?;
            reading.drafts = &files;
            let stated = reading
                .read(&[], Some(&crate::files::shell_line(&draft.command())))?
                .stated;
            if !plan.settings.train {
                return Ok(comparable(&stated.settings, &stated.options, plan));
            }
            let settings = Settings {
                runtime: plan.settings.runtime.clone(),
                epochs: None,
                ..stated.settings.on_model_and_cluster_of(&scenario.settings)
            };
            let refuses = (tool.refuses)(&settings);
            let job = self
                .simulator
                .job(&Scenario {
                    settings,
                    refuses,
                    ..scenario.clone()
                })?
                .launchable()?;
            Ok(comparable(&job.resolved, &stated.options, plan))
        };
        let got: Map<String, Value> = match read_back() {
            Ok(got) => got,
            Err::<_, crate::Error>(error) => {
                return vec![format!("{} cannot run this plan: {}", tool.name, error.cause())];
            }
        };
        let wanted = comparable(plan.settings, plan.options, plan);
        let differs = |flag: &&str| !wanted[*flag].is_null() && wanted[*flag] != got[*flag];
        let note = |flag: &str| {
            let [wanted, got] = [&wanted[flag], &got[flag]].map(|value| value.to_string().replace('"', ""));
            let instead = if got == "null" {
                String::new()
            } else {
                format!(", and would run with {got}")
            };
            format!(
                "{} cannot be told {flag}={wanted}{instead}; the figures are not for that",
                tool.name
            )
        };
        DECIDED.split_whitespace().filter(differs).map(note).collect()
    }

    /// What turns the user's own recipe into the draft: the keys in which the drafts of the two differ.
    fn edits(&self, tool: &Tool, draft: &Draft, plan: &Plan<'_>) -> Vec<Edit> {
        let Some(Recipe { stated, parts }) = self.recipe else {
            return Vec::new();
        };
        let mut settings = stated.settings.clone();
        // What the recipe leaves to the profile is no change, unless a flag or a fix names it.
        if let Ok(job) = self.simulator.job(self.base).map(|job| job.resolved) {
            let given = &self.base.settings;
            settings.overlap = settings.overlap.or(job.overlap.filter(|_| given.overlap.is_none()));
            settings.loss = settings.loss.or(job.loss.filter(|_| given.loss.is_none()));
            settings.fused_kernels = settings
                .fused_kernels
                .or(job.fused_kernels.filter(|_| given.fused_kernels.is_none()));
        }
        let before = (tool.write)(&Plan {
            checkpoint: stated.checkpoint.as_deref().unwrap_or(plan.checkpoint),
            settings: &settings,
            options: &stated.options,
            layers_by_chunk: &[],
            fits_context: stated.fits_context,
            ..*plan
        });
        edits::between(&before, draft, parts, parts[0].tool == tool)
    }

    /// Says how many servers to start, and adds the command of those that read prompts.
    fn add_fleet(&self, tool: &Tool, plan: &Plan<'_>, launch: &mut Launch) -> Result<()> {
        let (options, mut devices) = (plan.options, plan.devices);
        let copies = |count: u64, plan: &Plan<'_>| match (count, plan.replica_devices()) {
            (1, 1) => "1 server on 1 device".to_owned(),
            (1, each) => format!("1 server on {each} devices"),
            (_, 1) => format!("{count} servers, each on a device of its own"),
            (_, each) => format!("{count} servers, each on {each} devices of its own"),
        };
        if options.splits_pools() {
            let settings = Settings {
                tp: options.prefill_tp.or(plan.settings.tp),
                ep: options.prefill_ep,
                cluster: options.prefill_cluster.clone(),
                ..plan.settings.clone()
            };
            let own_options = Options {
                attention_dp: options.prefill_attention_dp,
                ..options.clone()
            };
            let prefill = Plan {
                settings: &settings,
                options: &own_options,
                pool: Some(Pool::Prefill),
                ..*plan
            };
            let count = match options.prefill_replicas {
                Some(count) => count,
                None => self.simulator.cluster(&mut settings.clone())?.main().count / prefill.replica_devices(),
            };
            if options.prefill_cluster.is_none() {
                devices = devices.saturating_sub(count.saturating_mul(prefill.replica_devices()));
            }
            let mut draft = (tool.write)(&prefill);
            for file in &draft.files {
                let name = format!("prefill-{}", models::short_name(&file.name));
                launch.files.insert(name.clone(), file.text());
                let values = draft.options.0.values_mut().filter(|value| **value == *file.name);
                values.for_each(|value| *value = name.clone().into());
            }
            launch.prefill_command = Some(draft.command());
            launch.notes.push(format!(
                "the first command reads prompts: start {}",
                copies(count, &prefill)
            ));
        }
        let count = devices / plan.replica_devices();
        let is_split = self
            .simulator
            .sources
            .profile(plan.settings.runtime.as_deref().unwrap_or_default())?
            .splits_layers;
        if options.splits_pools() {
            let router = "behind a router that hands each request from one pool to the other";
            launch
                .notes
                .push(format!("the second decodes: start {}, {router}", copies(count, plan)));
        } else if count > 1 && !(is_split && plan.settings.tp.or(plan.settings.pp).is_none()) {
            launch
                .notes
                .push(format!("start {}, behind a load balancer", copies(count, plan)));
        }
        Ok(())
    }
}

fn no_launcher(settings: &Settings) -> crate::Error {
    let known = tools::ALL
        .iter()
        .filter(|tool| tool.trains == settings.train)
        .flat_map(|tool| tool.runtimes);
    error!(
        "--launch has no effect, since no tool that dryfit writes for starts `{}`",
        settings.runtime.as_deref().unwrap_or_default(),
        help("--runtime can be {}", crate::names::distinct(known.copied()).join(", "))
    )
}

/// The settings, with one spelling for those that mean the same.
fn comparable(settings: &Settings, options: &Options, plan: &Plan<'_>) -> Map<String, Value> {
    let own = Plan {
        settings,
        options,
        ..*plan
    };
    let (mut settings, mut options) = (settings.clone(), options.clone());
    (settings.tp, settings.pp, settings.ep) = (Some(own.tp()), Some(own.pp()), Some(own.ep()));
    settings.precision = settings.precision.or(Some(plan.architecture.dtype));
    if !settings.train {
        options.attention_dp = Some(own.attention_dp());
        let is_wide = |dtype: &DType| !dtype.is_narrow();
        settings.kv_precision = settings.kv_precision.filter(|dtype| !is_wide(dtype));
        settings.weight_precision = settings
            .weight_precision
            .filter(|&dtype| Some(dtype) != settings.precision);
        settings
            .max_model_len
            .take_if(|length| Some(*length) == plan.architecture.position_limit);
        let layers = plan.architecture.layer_count();
        settings.gpu_layers = settings.gpu_layers.filter(|kept| kept.exact() <= Some(layers));
        (settings.batch, settings.seq) = (None, None);
        return both((&settings, &options));
    }
    let rollouts = settings.rollouts.unwrap_or(1);
    settings.batch = Some(Extent::Exactly(own.batch().saturating_mul(rollouts)));
    settings.global_batch = Some(own.global_batch().saturating_mul(rollouts));
    settings.master_weights = settings.master_weights.filter(|_| settings.lora.is_none());
    settings.shard_group = own.shard_groups().map(|(size, _)| size);
    settings.zero = settings.zero.filter(|_| own.replicas() * own.cp() > 1);
    settings.recompute_layers = settings
        .recompute_layers
        .filter(|_| settings.recompute != Some(Recompute::None));
    settings.sequence_parallel &= own.tp() > 1;
    settings.overlap = settings
        .overlap
        .map(|list| list.iter().filter(|&item| own.overlaps(item)).collect());
    if settings.optimizer == Some(Optimizer::Adam) {
        settings.optimizer = Some(Optimizer::AdamW);
    }
    both((&settings, &options))
}
