//! The parts of a report in words, for the terminal, the page and traces alike.

use super::{AreaReport, Bound, DeviceReport, Failure, FailureCause, Fix, Report};
use crate::units::show;

/// Each figure with its unit.
pub(super) type Figures = Vec<(String, &'static str)>;

pub(super) fn known_figures<const N: usize>(figures: [(Option<String>, &'static str); N]) -> Figures {
    figures
        .into_iter()
        .filter_map(|(value, unit)| Some((value?, unit)))
        .collect()
}

impl Report {
    pub(crate) fn interval_line(&self) -> String {
        format!(
            "90% within {} to {}",
            show::seconds(self.step_low_seconds),
            show::seconds(self.step_high_seconds)
        )
    }

    /// What follows "bound by".
    pub(crate) fn bound_line(&self) -> String {
        let stages = self.devices.iter().filter(|device| device.stage.is_some());
        let what = if stages.clone().all(|stage| stage.count == 1) {
            "devices"
        } else {
            "pipeline stages"
        };
        match self.bound {
            // A generated batch passes through a pipeline as one.
            Bound::Bubble if self.first_token_seconds.is_some() => {
                format!(
                    "idle time (bubble): the {} {what} take turns, each with its own layers",
                    stages.count()
                )
            }
            Bound::Bubble => "the pipeline bubble".to_owned(),
            bound => bound.to_string(),
        }
    }

    /// The intervals on the figures besides the step.
    pub(crate) fn ranges_line(&self) -> String {
        let range = |low: Option<f64>, high: Option<f64>, show: fn(f64) -> String, what: &str| {
            Some(format!("{} to {} {what}", show(low?), show(high?)))
        };
        let in_seconds = |days: f64| days * 86_400.0;
        let cost = match &self.budget {
            Some(budget) => [
                range(
                    Some(in_seconds(budget.low_days)),
                    Some(in_seconds(budget.high_days)),
                    show::seconds,
                    "in all",
                ),
                range(budget.low_dollars, budget.high_dollars, show::dollars, "total cost"),
            ],
            None => {
                let (rate, unit) = self.rate();
                let per_million = |dollars: Option<f64>| Some(dollars? / (rate * self.step_seconds) * 1e6);
                let [low, high] = [self.low_dollars_per_step, self.high_dollars_per_step].map(per_million);
                [
                    None,
                    range(
                        low.filter(|_| unit != "steps"),
                        high,
                        show::dollars,
                        &format!("a million {unit}"),
                    ),
                ]
            }
        };
        let tokens = [
            range(
                self.first_token_low_seconds,
                self.first_token_high_seconds,
                show::seconds,
                "TTFT",
            ),
            range(
                self.per_token_low_seconds,
                self.per_token_high_seconds,
                show::seconds,
                "TPOT",
            ),
        ];
        tokens.into_iter().chain(cost).flatten().collect::<Vec<_>>().join(", ")
    }

    /// The headline figures besides the step, by subject.
    pub(crate) fn figures(&self) -> [(&'static str, Figures); 4] {
        let tokens = known_figures([
            (self.first_token_seconds.map(show::seconds), "to the first (TTFT)"),
            (self.per_token_seconds.map(show::seconds), "for each further one (TPOT)"),
            (
                self.per_token_seconds.map(|seconds| show::count(1.0 / seconds)),
                "tokens/s in decoding, for each request",
            ),
        ]);
        let rate = known_figures([
            (self.tokens_per_second.map(show::count), "tokens/s"),
            (self.samples_per_second.map(show::count), "samples/s"),
            (self.utilization.map(show::percent), "MFU"),
        ]);
        let unit = self.rate().1;
        let (per_million, million) = (
            self.dollars_per_million().filter(|_| unit != "steps"),
            if unit == "tokens" {
                "a million tokens"
            } else {
                "a million samples"
            },
        );
        let cost = known_figures([
            (self.dollars_per_hour.map(show::dollars), "an hour"),
            (
                self.dollars_per_step
                    .filter(|&dollars| dollars >= 1e-4)
                    .map(show::dollars),
                "a step",
            ),
            (per_million.map(show::dollars), million),
        ]);
        let whole = self.budget.as_ref().map_or_else(Vec::new, |budget| {
            known_figures([
                (Some(show::seconds(budget.days * 86_400.0)), "in all"),
                (Some(show::count(budget.tokens as f64)), "tokens"),
                (Some(show::count(budget.device_hours)), "device-hours"),
                (budget.dollars.map(show::dollars), "total cost"),
                (budget.goodput.map(show::percent), "goodput"),
            ])
        });
        [("Tokens", tokens), ("Rate", rate), ("Cost", cost), ("Whole run", whole)]
    }

    pub(crate) fn iterations_line(&self) -> Option<String> {
        let seconds = self.iterations.as_ref()?.iter().map(|iteration| iteration.seconds);
        let first: Vec<String> = seconds.clone().take(6).map(show::seconds).collect();
        let start = if first.is_empty() {
            String::new()
        } else {
            format!(", starting with {}", first.join(", "))
        };
        let end = if self.end_of_input {
            ", then the input ran out"
        } else {
            ""
        };
        Some(format!(
            "{} completed in {}{start}{end}",
            seconds.len(),
            show::seconds(seconds.sum())
        ))
    }
}

impl DeviceReport {
    /// What tells it from the report's other devices.
    pub(crate) fn short_name(&self) -> String {
        self.stage
            .map_or_else(|| self.name.clone(), |stage| format!("stage {stage}"))
    }

    pub(crate) fn long_name(&self) -> String {
        let stage = self.stage.map(|stage| format!("stage {stage}, ")).unwrap_or_default();
        let count = if self.count > 1 {
            format!("each of {} ", show::grouped(self.count))
        } else {
            String::new()
        };
        format!("{stage}{count}{}", self.name)
    }

    pub(crate) fn peak_line(&self) -> String {
        let at = self
            .peak_node
            .as_ref()
            .map(|node| format!(", at {node}"))
            .unwrap_or_default();
        format!("{} of tensors at the peak{at}", show::bytes(self.peak_bytes))
    }

    /// The parts of `required_bytes`, each with a key and its name.
    pub(crate) fn needs(&self) -> Vec<(&'static str, String, u64)> {
        let tensors = self
            .memory
            .parts()
            .map(|(kind, bytes)| (kind.name(), kind.name().replace("kv_", "KV "), bytes));
        let overheads = [
            (
                "allocator",
                "allocator".to_owned(),
                self.reserved_bytes.saturating_sub(self.peak_bytes),
            ),
            (
                "driver",
                "driver and runtime".to_owned(),
                self.required_bytes - self.reserved_bytes - self.engine_bytes,
            ),
            ("engine", "largest step and margin".to_owned(), self.engine_bytes),
        ];
        tensors.chain(overheads).collect()
    }
}

impl AreaReport {
    pub(crate) fn line(&self) -> String {
        let room = self
            .capacity_bytes
            .map_or_else(|| "an unknown size".to_owned(), show::bytes);
        format!("{} holds {} of {room}", self.name, show::bytes(self.required_bytes))
    }
}

impl Failure {
    /// Where what stays in memory is already too much, the node that happens to run explains nothing.
    fn lasting_line(&self) -> Option<String> {
        let (room, live) = (self.room_bytes?, &self.live);
        let kinds = [
            ("weights", live.weights_bytes),
            ("KV cache", live.kv_cache_bytes),
            ("optimizer state", live.optimizer_bytes),
            ("gradients", live.gradients_bytes),
        ];
        let (mut names, mut sum) = (Vec::new(), 0u64);
        for (name, bytes) in kinds.into_iter().filter(|&(_, bytes)| bytes > 0) {
            sum = sum.saturating_add(bytes);
            if sum > room {
                let [sum, room] = [sum, room].map(show::bytes);
                let others = if names.is_empty() {
                    String::new()
                } else {
                    names.join(", ") + " and "
                };
                return Some(format!(
                    "the {others}{name} alone do not fit: they take {sum}, and the driver and runtime leave {room}"
                ));
            }
            names.push(name);
        }
        None
    }

    pub(crate) fn line(&self) -> String {
        let (node, failed) = (&self.node, show::seconds(self.failed_seconds));
        let iteration = (self.iteration > 0).then(|| format!(" in iteration {}", self.iteration));
        let moment = format!("at {node}{}, after {failed}", iteration.unwrap_or_default());
        match self.cause {
            FailureCause::Injected => format!(
                "the injected fault hits {node} ({} stream, iteration {}) after {failed}; the work that was already \
                launched ends by {}",
                self.stream,
                self.iteration,
                show::seconds(self.ended_seconds)
            ),
            FailureCause::Fragmentation => {
                format!("the tensors would fit, but fragmentation exhausts the allocator {moment}")
            }
            FailureCause::OutOfMemory => self.lasting_line().unwrap_or_else(|| match self.failed_seconds == 0.0 {
                true => "memory runs out before the first kernel".to_owned(),
                false => format!("memory runs out {moment}"),
            }),
        }
    }
}

impl Fix {
    /// What it does to the figures of the rejected plan.
    pub(crate) fn effect(&self, rejected: &Report) -> String {
        let (old, unit) = rejected.rate();
        let gain = self
            .tokens_per_second
            .or(self.samples_per_second)
            .map(|new| ((new / old - 1.0) * 100.0).round() as i64);
        // A fix may spend on one replica the devices that would have run several.
        let given = match rejected.replicas() {
            count @ 2.. if !rejected.is_training && rejected.size("ep") == 1 => format!("{count} replicas that do"),
            _ => "plan that does".to_owned(),
        };
        let rate = gain
            .map(|percent| format!(", {unit}/s {percent:+}% against the {given} not fit"))
            .unwrap_or_default();
        let room = self
            .capacity_bytes
            .map(|bytes| format!(" of {}", show::bytes(bytes)))
            .unwrap_or_default();
        let rent = self
            .dollars_per_hour
            .filter(|&new| Some(new) != rejected.dollars_per_hour);
        let rent = rent
            .map(|new| format!(", {} an hour", show::dollars(new)))
            .unwrap_or_default();
        let caution = if self.close_call { " (a close call)" } else { "" };
        format!(
            "needs {}{room}{caution}, step {}{rent}{rate}",
            show::bytes(self.required_bytes),
            show::seconds(self.step_seconds)
        )
    }
}
