//! The models, clusters, profiles and tables that scenarios name. Each is read once, from memory or else from a file.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::{Scenario, Settings};
use crate::cache::{Cache, Shared};
use crate::cluster::{Cluster, Overrides, Prices, split_count};
use crate::cost::{Estimator, KnownCosts};
use crate::error::{Located, Result, ensure};
use crate::evidence::FittedValues;
use crate::files::{self, Table};
use crate::import::transformer::Families;
use crate::import::{Model, hub};
use crate::runtime::{Allocator, EstimatorKind, Executor, Order, Runtime};
use crate::schedule::ReadyOrder;
use crate::units::{ByteRate, ByteSize, Duration, Picos};

const DEFAULT_CLUSTER: &str = "host";

/// What a library user gives in place of files and built-in parts.
#[derive(Clone, Default)]
pub struct Given {
    /// By the name that scenarios use.
    pub files: FxHashMap<String, Bytes>,
    pub clusters: FxHashMap<String, Cluster>,
    pub estimator: Option<Shared<dyn Estimator>>,
    pub order: Option<Shared<dyn ReadyOrder>>,
}

#[derive(Default)]
pub struct Sources {
    pub given: Given,
    /// In place of the built-in ones.
    values: Option<FittedValues>,
    models: Arc<Cache<ModelKey, Model>>,
    downloads: Cache<String, ()>,
    described_clusters: Arc<Cache<String, Cluster>>,
    clusters: Cache<ClusterKey, Cluster>,
    profiles: Cache<String, Runtime>,
    runtimes: Cache<RuntimeKey, Runtime>,
    costs: Cache<Option<String>, KnownCosts>,
}

/// A model with the files of `--family`.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ModelKey {
    name: String,
    families: Vec<String>,
}

/// A cluster with the flags that change it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ClusterKey {
    spec: String,
    overrides: Overrides,
}

/// A profile with the flags that change it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct RuntimeKey {
    spec: String,
    estimator: Option<EstimatorKind>,
    order: Option<Order>,
    allocator: Option<Allocator>,
    in_place: Option<bool>,
    streams: Option<u64>,
    workers: Option<u64>,
    launch_time: Option<Picos>,
    communicates: bool,
    is_native: bool,
}

impl Sources {
    pub fn new(given: Given) -> Self {
        Self {
            given,
            ..Self::default()
        }
    }

    /// Sources that share these models and clusters.
    fn sibling(&self) -> Self {
        Self {
            models: self.models.clone(),
            described_clusters: self.described_clusters.clone(),
            ..Self::new(self.given.clone())
        }
    }

    /// Such sources, with other fitted values.
    pub fn with_values(&self, values: FittedValues) -> Self {
        Self {
            values: Some(values),
            ..self.sibling()
        }
    }

    /// Such sources, for which `spec` names `profile`.
    pub fn with_profile(&self, spec: &str, profile: Runtime) -> Result<Self> {
        let sources = self.sibling();
        sources.profiles.get(&spec.to_owned(), |_| Ok(profile))?;
        Ok(sources)
    }

    #[cfg(test)]
    pub fn add_model(&self, model: Model) -> Result<()> {
        let key = ModelKey {
            name: model.name.clone(),
            families: Vec::new(),
        };
        self.models.get(&key, |_| Ok(model)).map(drop)
    }

    /// A scenario's model, which is fetched first if the scenario says so.
    pub fn model_of(&self, scenario: &Scenario) -> Result<Shared<Model>> {
        let name = &scenario.model;
        if scenario.settings.download && !self.given.files.contains_key(name) {
            self.downloads.get(name, |name| hub::fetch_unless_local(name))?;
        }
        let key = ModelKey {
            name: scenario.model.clone(),
            families: scenario.settings.families.clone(),
        };
        self.models.get(&key, |key| self.read_model(key)).map(Shared)
    }

    fn read_model(&self, key: &ModelKey) -> Result<Model> {
        let mut families = Families::default();
        for path in &key.families {
            families.add(&self.text(Path::new(path))?).at(|| path)?;
        }
        match self.given.files.contains_key(&key.name) {
            true => Model::among(&self.given.files, &key.name, &families),
            false => Model::open_with(&key.name, &families),
        }
    }

    pub fn text(&self, path: &Path) -> Result<String> {
        match self.given.files.get(&*path.to_string_lossy()) {
            Some(bytes) => files::decode(bytes).map(String::from).at(|| path.display()),
            None => files::read_text(path),
        }
    }

    /// A TOML or JSON file.
    pub fn document(&self, path: &Path) -> Result<serde_json::Value> {
        files::parse_document(&self.text(path)?).at(|| path.display())
    }

    /// A table with at least one of the `expected` columns.
    pub fn table(&self, path: impl AsRef<Path>, expected: &[&str]) -> Result<Table> {
        let path = path.as_ref();
        Table::parse(&self.text(path)?, &path.to_string_lossy(), expected)
    }

    pub fn known_costs(&self, table: &Option<String>) -> Result<Shared<KnownCosts>> {
        let read = |table: &Option<String>| match table {
            Some(name) => KnownCosts::from_table(&self.table(name, &KnownCosts::COLUMNS)?),
            None => Ok(KnownCosts::default()),
        };
        self.costs.get(table, read).map(Shared)
    }

    /// The cluster with the user's overrides. Fills in the settings that it decides.
    pub fn cluster(&self, settings: &mut Settings) -> Result<Shared<Cluster>> {
        let key = ClusterKey {
            spec: settings
                .cluster
                .get_or_insert_with(|| DEFAULT_CLUSTER.to_owned())
                .clone(),
            overrides: Overrides {
                per_node: settings.per_node,
                network: settings.network.map(|rate| rate.0.round() as u64),
                capacity: settings.capacity.map(|size| size.0),
                host_memory: settings.host_memory.map(|size| size.0),
                prices: settings.prices.clone(),
            },
        };
        let cluster = self.clusters.get(&key, |key| self.make_cluster(key))?;
        settings.per_node = Some(cluster.per_node());
        settings.network = Some(ByteRate(cluster.inter_node()));
        settings.capacity = cluster.main().device.memory.map(ByteSize);
        settings.host_memory = cluster.host_memory().map(ByteSize);
        settings.prices = Prices::for_all(cluster.main().device.price_per_hour);
        Ok(Shared(cluster))
    }

    fn describe_cluster(&self, spec: &str) -> Result<Cluster> {
        let built = split_count(spec.trim())
            .ok()
            .and_then(|(_, name)| self.given.clusters.get(name));
        match built {
            Some(cluster) => cluster.clone().with_count_of(spec),
            None => Cluster::from_spec_with(spec, |path| self.document(path)),
        }
    }

    fn make_cluster(&self, key: &ClusterKey) -> Result<Cluster> {
        let described = self
            .described_clusters
            .get(&key.spec, |spec| self.describe_cluster(spec))?;
        let mut cluster = described.with(&key.overrides)?;
        self.values.iter().for_each(|values| cluster.use_values(values));
        Ok(cluster)
    }

    /// A profile as it is written.
    pub fn profile(&self, spec: &str) -> Result<Arc<Runtime>> {
        self.profiles.get(&spec.to_owned(), |spec| {
            match self.given.files.get(crate::runtime::without_version(spec)) {
                Some(bytes) => Runtime::from_bytes(spec, bytes),
                None => Runtime::with_values(spec, self.values.as_ref().unwrap_or(FittedValues::built_in())),
            }
        })
    }

    /// The runtime with the user's overrides, for a plan that `communicates` or not. Fills in the settings that it
    /// decides.
    pub fn runtime(&self, settings: &mut Settings, default: &str, communicates: bool) -> Result<Shared<Runtime>> {
        let spec = settings.runtime.get_or_insert_with(|| default.to_owned()).clone();
        let vendors = &self.profile(&spec)?.native_to;
        let cluster = (!vendors.is_empty())
            .then(|| self.cluster(&mut settings.clone()))
            .transpose()?;
        let key = RuntimeKey {
            spec,
            is_native: cluster.is_some_and(|cluster| {
                vendors
                    .iter()
                    .any(|vendor| vendor == cluster.main().device.entry.vendor())
            }),
            estimator: settings.estimator,
            order: settings.order,
            allocator: settings.allocator,
            in_place: settings.in_place,
            streams: settings.streams,
            workers: settings.workers,
            launch_time: settings.launch_time.map(|time| time.0),
            communicates,
        };
        let runtime = self.runtimes.get(&key, |key| self.make_runtime(key))?;
        macro_rules! decided {
            ($($key:ident),+) => { $(settings.$key = Some(runtime.$key);)+ };
        }
        decided!(estimator, order, allocator, in_place, streams, workers, launch_time);
        ensure!(
            settings.priorities.is_empty() || runtime.order == Order::Priority || self.given.order.is_some(),
            "--priority has no effect under the order `{}`",
            runtime.order,
            help("add --order priority")
        );
        Ok(Shared(runtime))
    }

    fn make_runtime(&self, key: &RuntimeKey) -> Result<Runtime> {
        let mut runtime = Runtime::clone(&*self.profile(&key.spec)?);
        ensure!(
            runtime.executor == Executor::Direct || key.order.is_none_or(|order| order == runtime.order),
            "the runtime `{}` launches nodes in an order of its own",
            key.spec,
            help("drop --order, or use --runtime graph")
        );
        macro_rules! overridable {
            ($($key:ident),+) => { $(runtime.$key = key.$key.unwrap_or(runtime.$key);)+ };
        }
        overridable!(estimator, order, allocator, in_place, streams, workers);
        if let Some(time) = key.launch_time {
            // A launch time that is asked for holds in every step.
            runtime.launch_time = Duration(time);
            runtime.captures_decode = false;
        }
        if key.communicates {
            runtime.reserve.0 += runtime.network_reserve.0;
        }
        if runtime.estimator != EstimatorKind::Calibrated || self.given.estimator.is_some() {
            runtime = runtime.without_kernel_factors();
        } else if key.is_native {
            runtime = runtime.on_native_device();
        }
        runtime.checked()
    }
}
