//! The verdict on a plan, as a type.

use std::fmt;

use super::{AreaReport, DeviceReport, LiveTensor, Report};
use crate::units::show;

/// Whether a plan fits. Either way it has the whole report.
///
/// It is closed, so a `match` needs only these two arms. Finer verdicts are fields of the report.
#[derive(Debug, Clone, PartialEq)]
pub enum Verdict {
    /// Every device has room, or an unknown capacity.
    Fits(Report),
    /// Some device lacks room.
    Rejected(Rejection),
}

/// A plan that needs more memory than a device has.
#[derive(Debug, Clone, PartialEq)]
pub struct Rejection {
    report: Report,
    device: Box<DeviceReport>,
}

impl From<Report> for Verdict {
    fn from(report: Report) -> Self {
        match report
            .fullest_device()
            .filter(|device| !device.fits)
            .cloned()
            .map(Box::new)
        {
            Some(device) => Self::Rejected(Rejection { report, device }),
            None => Self::Fits(report),
        }
    }
}

impl Verdict {
    /// The report, whatever the verdict.
    pub fn report(&self) -> &Report {
        match self {
            Self::Fits(report) | Self::Rejected(Rejection { report, .. }) => report,
        }
    }

    /// The report, whatever the verdict.
    pub fn into_report(self) -> Report {
        match self {
            Self::Fits(report) | Self::Rejected(Rejection { report, .. }) => report,
        }
    }
}

impl DeviceReport {
    /// The area beside the working memory that lacks room, if any does.
    pub(crate) fn overfull_area(&self) -> Option<&AreaReport> {
        self.areas.iter().find(|area| {
            area.capacity_bytes
                .is_some_and(|capacity| area.required_bytes > capacity)
        })
    }

    /// What is needed and what is there, in the memory that decides the verdict.
    pub(crate) fn need_and_room(&self) -> (u64, Option<u64>) {
        self.overfull_area()
            .map_or((self.required_bytes, self.capacity_bytes), |area| {
                (area.required_bytes, area.capacity_bytes)
            })
    }
}

impl Report {
    /// The device that is shortest of room, or else a host that lacks it, or else the device that needs the most.
    pub fn fullest_device(&self) -> Option<&DeviceReport> {
        let [device, host] = [&self.devices, &self.hosts].map(|all| fullest_index(all).map(|index| &all[index]));
        host.filter(|host| !host.fits && device.is_some_and(|device| device.fits))
            .or(device)
    }
}

pub(crate) fn fullest_index(devices: &[DeviceReport]) -> Option<usize> {
    let need = |device: &DeviceReport| (!device.fits, device.excess_bytes, device.required_bytes);
    (0..devices.len()).rev().max_by_key(|&index| need(&devices[index]))
}

impl Rejection {
    /// The whole report, step time included.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The device that is shortest of room.
    pub fn device(&self) -> &DeviceReport {
        &self.device
    }

    /// What the plan needs of the memory that is too small.
    pub fn needed_bytes(&self) -> u64 {
        self.device().need_and_room().0
    }

    /// The size of that memory.
    pub fn available_bytes(&self) -> u64 {
        self.device().need_and_room().1.unwrap_or_default()
    }

    /// The difference.
    pub fn excess_bytes(&self) -> u64 {
        self.needed_bytes().saturating_sub(self.available_bytes())
    }

    /// The node that is running at the peak.
    pub fn node(&self) -> Option<&str> {
        self.device().peak_node.as_deref()
    }

    /// The largest tensors in that memory at the peak.
    pub fn tensors(&self) -> &[LiveTensor] {
        self.device()
            .overfull_area()
            .map_or(&self.device().peak_tensors, |area| &area.tensors)
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [needed, available, excess] =
            [self.needed_bytes(), self.available_bytes(), self.excess_bytes()].map(show::bytes);
        write!(
            f,
            "{} needs {needed} and has {available}: {excess} too much",
            self.device().name
        )
    }
}

impl std::error::Error for Rejection {}
