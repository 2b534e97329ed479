//! The data sheet's limit: no kernel is faster.

use super::{Cost, Estimator, Kernel};
use crate::cluster::Device;
use crate::units::Picos;

#[derive(Debug, Clone, Copy)]
pub struct Roofline;

impl Estimator for Roofline {
    fn estimate(&self, kernel: &Kernel<'_>, device: &Device) -> Cost {
        let compute = Picos::from_seconds(kernel.ideal_compute_seconds(device));
        Cost::overlapped(compute, Picos::from_seconds(kernel.ideal_memory_seconds(device)))
    }
}
