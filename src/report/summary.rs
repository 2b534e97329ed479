//! A report's first lines in words, for the terminal and the page alike.

use serde_json::Value;

use super::Report;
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

    pub(crate) fn title(&self) -> String {
        let verb = if self.is_training { "Training " } else { "" };
        format!(
            "{verb}{} on {}",
            self.setting("model").unwrap_or_default(),
            self.setting("cluster").unwrap_or_default()
        )
    }

    pub(crate) fn verdict_line(&self) -> String {
        match self.close_call_line() {
            Some(caution) => format!("{}. {caution}", self.bare_verdict()),
            None => self.bare_verdict(),
        }
    }

    fn bare_verdict(&self) -> String {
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
        match room.map(|room| (show::bytes(room), show::bytes(room.abs_diff(needed)))) {
            None => format!("Capacity unknown: {place}needs {}", show::bytes(needed)),
            Some((room, spare)) if self.fits => {
                format!(
                    "Fits: {place}needs {} of {room}, with {spare} to spare",
                    show::bytes(needed)
                )
            }
            Some((room, excess)) => {
                format!(
                    "Does not fit: {place}needs {} of {room}, which is {excess} too much",
                    show::bytes(needed)
                )
            }
        }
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
