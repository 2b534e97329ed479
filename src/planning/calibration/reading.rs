//! A measured peak of memory, and the figure of a report that it is to be compared with.

use crate::error::Result;
use crate::files::Row;
use crate::names::choice;
use crate::report::{DeviceReport, Report};

choice! {
    pub enum Counter as "counter" {
        Allocated = "allocated",
        Reserved = "reserved",
        Required = "required",
    }
}

choice! {
    pub enum Scope as "stage" {
        First = "first",
        Last = "last",
        Fullest = "fullest",
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Reading {
    pub bytes: f64,
    counter: Counter,
    scope: Scope,
}

impl Reading {
    pub const COLUMNS: [&str; 3] = ["memory_bytes", "memory_counter", "memory_stage"];

    pub fn of(row: Row<'_>) -> Result<Option<Self>> {
        let [bytes, counter, scope] = Self::COLUMNS;
        let read = |_| {
            Ok(Self {
                bytes: row.number(bytes)?,
                counter: row.parse(counter, str::parse)?,
                scope: row.parse(scope, str::parse)?,
            })
        };
        row.get(bytes).map(read).transpose()
    }

    /// The device that it was taken on, and the prediction.
    pub fn in_report(self, report: &Report) -> Option<(&DeviceReport, u64)> {
        let mut readings = report.devices.iter().map(|device| match self.counter {
            Counter::Allocated => (device, device.allocated_bytes),
            Counter::Reserved => (device, device.reserved_bytes),
            Counter::Required => (device, device.required_bytes),
        });
        match self.scope {
            Scope::First => readings.next(),
            Scope::Last => readings.next_back(),
            Scope::Fullest => readings.max_by_key(|&(_, bytes)| bytes),
        }
    }
}
