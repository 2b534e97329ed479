//! A report's first lines in words, for the terminal and the page alike.

use serde_json::Value;

use super::Report;
use crate::import::transformer::presets;
use crate::units::show;

/// Settings that move the verdict, with the value at which each is not worth naming.
const TELLING: &[(&str, &str)] = &[
    ("runtime", ""),
    ("batch", ""),
    ("seq", ""),
    ("prompt", ""),
    ("output", ""),
    ("precision", ""),
    ("weight-precision", ""),
    ("kv-precision", ""),
    ("optimizer", ""),
    ("master-weights", ""),
    ("lora", ""),
    ("global-batch", ""),
    ("tp", "1"),
    ("pp", "1"),
    ("cp", "1"),
    ("ep", "1"),
    ("virtual-stages", "1"),
    ("sequence-parallel", "false"),
    ("gpu-layers", ""),
    ("cpu-experts", ""),
    ("zero", ""),
    ("recompute", ""),
    ("attention", "flash"),
    ("allocator", ""),
];

/// A resolved setting as text, unless it does not apply.
pub(super) fn setting_text(value: Option<&Value>) -> Option<String> {
    match value? {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        other => Some(other.to_string()),
    }
}

impl Report {
    pub(crate) fn setting(&self, flag: &str) -> Option<String> {
        setting_text(self.scenario.get(flag))
    }

    /// The size of a kind of parallelism.
    pub(crate) fn size(&self, flag: &str) -> u64 {
        self.scenario.get(flag).and_then(Value::as_u64).unwrap_or(1)
    }

    /// The size of its data parallelism.
    pub(crate) fn replicas(&self) -> u64 {
        self.devices.first().map_or(1, |device| device.count) / (self.size("tp") * self.size("cp"))
    }

    pub(crate) fn title(&self) -> String {
        let verb = if self.is_training { "Training " } else { "" };
        let name = self.setting("model").unwrap_or_default();
        // A name that spells out a config fills several lines.
        let model = match presets::spelled_out(&name).and_then(|config| setting_text(config.get("model_type"))) {
            Some(family) => format!("a {family} model of {} parameters", show::count(self.parameters as f64)),
            None => name,
        };
        format!("{verb}{model} on {}", self.setting("cluster").unwrap_or_default())
    }

    pub(crate) fn verdict_line(&self) -> String {
        let word = match self.fullest_device().map(|device| device.need_and_room().1) {
            None => return String::new(),
            Some(None) => "Capacity unknown",
            Some(_) if self.fits => "Fits",
            Some(_) => "Does not fit",
        };
        format!("{word}: {}", self.need_line())
    }

    /// What the verdict rests on, and whether it could go either way.
    pub(crate) fn need_line(&self) -> String {
        let Some(device) = self.fullest_device() else {
            return String::new();
        };
        let place = match (device.overfull_area(), device.stage) {
            _ if self.hosts.contains(device) => "the host ".to_owned(),
            (Some(area), _) => format!("{} ", area.name),
            (_, Some(stage)) => format!("stage {stage} "),
            _ if self.devices.len() > 1 => format!("{} ", device.name),
            _ if device.count > 1 => "each device ".to_owned(),
            _ => String::new(),
        };
        let (needed, room) = device.need_and_room();
        let against = match room.map(|room| (show::bytes(room), show::bytes(room.abs_diff(needed)))) {
            None => String::new(),
            Some((room, spare)) if self.fits => format!(" of {room}, with {spare} to spare"),
            Some((room, excess)) => format!(" of {room}, which is {excess} too much"),
        };
        let caution = self.close_call_line().map(|line| format!(". {line}"));
        format!(
            "{place}needs {}{against}{}",
            show::bytes(needed),
            caution.unwrap_or_default()
        )
    }

    pub(crate) fn settings_line(&self) -> String {
        let telling = TELLING.iter().filter_map(|&(flag, usual)| {
            let value = self.setting(flag).filter(|value| value != usual)?;
            Some(if value == "true" {
                flag.to_owned()
            } else {
                format!("{flag}={value}")
            })
        });
        let dims = self
            .scenario
            .get("dim")
            .and_then(Value::as_object)
            .into_iter()
            .flatten();
        let is_other = |name: &str| !["batch", "seq"].iter().any(|flag| name.starts_with(flag));
        telling
            .chain(
                dims.filter(|(name, _)| is_other(name))
                    .map(|(name, size)| format!("{name}={size}")),
            )
            .collect::<Vec<_>>()
            .join(" ")
    }
}
