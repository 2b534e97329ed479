//! `dryfit devices`, `dryfit models` and `dryfit runtimes`

use serde_json::{Value, json};

use super::Command;
use crate::api::view::{Align, Page, Table};
use crate::api::{Call, Parameter, Response};
use crate::cluster::{Cluster, ClusterFile, DeviceEntry, catalogue, instances, unknown_hardware};
use crate::error::Result;
use crate::files::FORMAT;
use crate::graph::DType;
use crate::import::transformer::Architecture;
use crate::import::transformer::presets::{self, PRESETS};
use crate::runtime::{self, Runtime};
use crate::units::show;

pub const DEVICES: Command = Command {
    name: "devices",
    about: "List the built-in devices and cloud instances, or print one as a file to edit",
    examples: "Examples:\n  dryfit devices\n  dryfit devices h100-sxm > mine.toml",
    parameters,
    act: devices,
};

pub const MODELS: Command = Command {
    name: "models",
    about: "List the built-in models, or print one as a config to edit",
    examples: "Examples:\n  dryfit models\n  dryfit models llama-3-8b > config.json",
    parameters,
    act: models,
};

pub const RUNTIMES: Command = Command {
    name: "runtimes",
    about: "List the built-in runtimes, or print one as a file to edit",
    examples: "Examples:\n  dryfit runtimes\n  dryfit runtimes eager > mine.toml",
    parameters,
    act: runtimes,
};

fn parameters() -> Vec<Parameter> {
    vec![Parameter {
        is_required: false,
        ..Parameter::operand("name", "NAME", "Print this one as a file to edit")
    }]
}

fn devices(call: Call<'_>) -> Result<Response> {
    let name = call.arguments.texts("name").next();
    let entries: Vec<DeviceEntry> = match name.as_deref() {
        None => catalogue::entries().cloned().collect(),
        Some(host) if host.eq_ignore_ascii_case("host") => {
            let members = Cluster::from_spec(host)?.members;
            members
                .iter()
                .map(|member| DeviceEntry {
                    count: Some(member.count),
                    ..member.device.entry.clone()
                })
                .collect()
        }
        Some(name) => match instances::find(name) {
            Some(instance) => vec![instance.entry()?],
            None => vec![catalogue::entry(name).map_err(|error| unknown_hardware(name, error))?],
        },
    };
    let listed = entries.iter().map(device_json).collect::<Result<Vec<_>>>()?;
    let text = match name.as_deref() {
        Some(_) => ClusterFile {
            device: entries,
            ..ClusterFile::of(DeviceEntry::default())
        }
        .to_toml()?,
        None => device_table(&entries),
    };
    let instances: Vec<Value> = instances::all().filter(|_| name.is_none()).map(instance_json).collect();
    Response::ready(
        &json!({ "format": FORMAT, "devices": listed, "instances": instances }),
        text,
    )
}

fn instance_json(instance: &instances::Instance) -> Value {
    json!({
        "name": instance.name,
        "device": instance.device,
        "count": instance.count,
        "host_capacity_bytes": instance.memory.0,
        "network_bytes_per_second": instance.network.0,
        "dollars_per_hour": instance.price,
    })
}

fn instance_table() -> Table {
    let numbers = ["Host memory", "Gbit/s", "$/hour"].map(|title| (title, Align::Right));
    let mut table = Table::new(&[&[("Instance", Align::Left), ("Devices", Align::Left)], &numbers[..]].concat());
    for instance in instances::all() {
        table.row([
            instance.name.clone(),
            format!("{}x{}", instance.count, instance.device),
            show::bytes(instance.memory.0),
            (instance.network.0 / 125e6).to_string(),
            instance
                .price
                .map_or_else(|| "-".to_owned(), |price| format!("{price:.2}")),
        ]);
    }
    table
}

fn device_json(entry: &DeviceEntry) -> Result<Value> {
    let device = entry.clone().into_device()?;
    Ok(json!({
        "name": device.name,
        "kind": device.kind,
        "capacity_bytes": device.memory,
        "bandwidth_bytes_per_second": device.bandwidth,
        "peak_flops_per_second": device.peaks,
        "link_bytes_per_second": device.link,
        "dollars_per_hour": device.price_per_hour,
        "price_date": entry.price_date,
        "source": entry.source,
        "unconfirmed": entry.unconfirmed.clone().unwrap_or_default(),
    }))
}

fn device_table(entries: &[DeviceEntry]) -> String {
    let numbers = ["Memory", "Bandwidth", "fp32", "16-bit", "8-bit", "$/hour"].map(|title| (title, Align::Right));
    let mut table = Table::new(&[&[("Device", Align::Left)], &numbers[..]].concat());
    for entry in entries {
        let cell = |key: &str, text: Option<String>| {
            let mark = if entry.unconfirmed.iter().flatten().any(|unconfirmed| unconfirmed == key) {
                "?"
            } else {
                ""
            };
            text.map_or_else(|| "-".to_owned(), |text| format!("{mark}{text}"))
        };
        let peak = |dtypes: &[DType]| {
            let found = dtypes
                .iter()
                .find_map(|dtype| entry.peak.as_ref()?.get_key_value(dtype));
            found.map_or_else(
                || "-".to_owned(),
                |(dtype, rate)| cell(&format!("peak.{dtype}"), Some(show::rounded(rate.0 / 1e12))),
            )
        };
        table.row([
            entry.name.clone().unwrap_or_default(),
            cell("memory", entry.memory.map(|size| show::bytes(size.0))),
            cell("bandwidth", entry.bandwidth.map(|rate| show::byte_rate(rate.0))),
            peak(&[DType::Fp32]),
            peak(&[DType::Bf16, DType::Fp16]),
            peak(&[DType::Fp8, DType::Int8]),
            cell(
                "price_per_hour",
                entry.price_per_hour.map(|price| format!("{price:.2}")),
            ),
        ]);
    }
    let mut page = Page::default();
    page.table(table);
    page.note(
        "Peaks are dense TFLOP/s, memory is what the device reports, and ? marks an unconfirmed value. \
        `dryfit devices NAME` gives the sources and the price's date.",
    );
    page.table(instance_table());
    page.finish()
}

fn models(call: Call<'_>) -> Result<Response> {
    let name = call.arguments.texts("name").next();
    let unknown = |name| {
        crate::names::unknown("model", name, PRESETS.keys().map(String::as_str)).or_help("`dryfit models` lists them")
    };
    let chosen = name
        .as_deref()
        .map(|name| presets::find(name).ok_or_else(|| unknown(name)))
        .transpose()?;
    let numbers = ["Layers", "Parameters", "Active", "Weights"].map(|title| (title, Align::Right));
    let (mut listed, mut table) = (
        Vec::new(),
        Table::new(&[&[("Model", Align::Left), ("Family", Align::Left)], &numbers[..]].concat()),
    );
    for (name, config) in PRESETS
        .iter()
        .filter(|(_, config)| chosen.is_none_or(|chosen| std::ptr::eq(chosen, *config)))
    {
        let (model, layers) = (
            crate::Simulator::new().inspect(&crate::Scenario::new(name))?,
            Architecture::read(config)?.layer_count(),
        );
        let family = Architecture::family_name(config).unwrap_or_default();
        let [all, active] = [model.parameters, model.active_parameters].map(|count| show::count(count as f64));
        table.row([
            name.clone(),
            family.to_owned(),
            layers.to_string(),
            all,
            active,
            show::bytes(model.weight_bytes),
        ]);
        listed.push(json!({ "name": name, "family": family, "parameters": model.parameters,
            "active_parameters": model.active_parameters, "weight_bytes": model.weight_bytes, "config": config }));
    }
    Response::ready(
        &json!({ "format": FORMAT, "models": listed }),
        match chosen {
            Some(config) => format!("{config:#}\n"),
            None => Page::of(table).finish(),
        },
    )
}

fn runtimes(call: Call<'_>) -> Result<Response> {
    let name = call.arguments.texts("name").next();
    let chosen = name.as_deref().map(runtime::built_in).transpose()?;
    let (mut listed, mut table) = (
        Vec::new(),
        Table::new(&[("Runtime", Align::Left), ("Stands for", Align::Left)]),
    );
    for &(name, _) in runtime::BUILT_IN
        .iter()
        .filter(|(_, text)| chosen.is_none_or(|chosen| chosen == *text))
    {
        let profile = Runtime::from_spec(name)?;
        table.row([name.to_owned(), profile.description.clone()]);
        listed.push(json!({ "name": name, "description": profile.description, "profile": profile }));
    }
    Response::ready(
        &json!({ "format": FORMAT, "runtimes": listed }),
        match &name {
            Some(name) => runtime::listing(name)?,
            None => Page::of(table).finish(),
        },
    )
}
