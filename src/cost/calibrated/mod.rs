//! Kernels as libraries really run them: floors, sustained fractions, tiles and waves, from each device's constants.

mod attention;
mod conv;
mod product;
mod recurrence;
mod stream;
#[cfg(test)]
mod tests;

use super::{Cost, Estimator, Kernel};
use crate::cluster::{Constant, Device, DeviceKind};
use crate::graph::Op;
use crate::units::Picos;

#[derive(Debug, Clone, Copy)]
pub struct Calibrated;

impl Estimator for Calibrated {
    fn estimate(&self, kernel: &Kernel<'_>, device: &Device) -> Cost {
        // No kernel is launched for an empty tensor.
        if kernel.work.bytes == 0 && kernel.work.flops == 0.0 {
            return Cost::default();
        }
        let job = Job {
            kernel,
            device,
            ideal_memory: kernel.ideal_memory_seconds(device),
        };
        let parts = match &kernel.node.op {
            _ if kernel.work.flops == 0.0 => job.stream(),
            Op::Contract(sizes) => job.product(sizes),
            Op::Recurrent(layer) => job.recurrent(layer),
            Op::Conv(conv) => job.conv(conv),
            Op::Attention(attention) => job.attention(attention),
            Op::Recurrence(recurrence) => job.recurrence(recurrence),
            _ => job.stream(),
        };
        let (compute, memory) = (Picos::from_seconds(parts.compute), Picos::from_seconds(parts.memory));
        Cost::overlapped(compute, memory).with_total(Picos::from_seconds(parts.total))
    }
}

/// A [`Cost`] in seconds.
#[derive(Debug, Clone, Copy)]
struct Parts {
    compute: f64,
    memory: f64,
    total: f64,
}

impl Parts {
    /// Arithmetic and traffic overlap only in part: where they are equal, the kernel takes 1.41 times either.
    fn new(floor: f64, compute: f64, memory: f64) -> Self {
        Self {
            compute,
            memory,
            total: floor + blend(compute, memory),
        }
    }
}

/// `f64::hypot`, without its slow care for overflow.
fn blend(a: f64, b: f64) -> f64 {
    (a * a + b * b).sqrt()
}

/// `size` rounded up to a multiple of `step`.
fn padded(size: f64, step: f64) -> f64 {
    (size / step).ceil() * step
}

/// One kernel on one device.
struct Job<'a> {
    kernel: &'a Kernel<'a>,
    device: &'a Device,
    /// Seconds for its traffic at the data sheet's bandwidth.
    ideal_memory: f64,
}

impl Job<'_> {
    #[inline]
    fn get(&self, constant: Constant) -> f64 {
        self.device.constants.get(constant)
    }

    fn is_gpu(&self) -> bool {
        self.device.kind == DeviceKind::Gpu
    }

    /// The bytes of one element of an input.
    fn width_of(&self, input: usize) -> f64 {
        let value = self.kernel.node.inputs.get(input);
        value
            .map_or(self.kernel.work.dtype, |&value| self.kernel.graph[value].dtype)
            .width()
    }

    /// Seconds for element-wise arithmetic.
    fn vector_seconds(&self, flops: f64) -> f64 {
        if flops == 0.0 {
            0.0
        } else {
            flops / (self.device.vector_flops_per_second() * self.get(Constant::VectorFraction))
        }
    }

    /// Seconds for the arithmetic of the ops that were fused into it.
    fn absorbed_seconds(&self) -> f64 {
        self.vector_seconds(
            self.kernel
                .node
                .details
                .absorbed
                .as_ref()
                .map_or(0.0, |absorbed| absorbed.flops),
        )
    }
}
