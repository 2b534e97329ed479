//! Products with weights, as an inference engine's own kernels run them: for few rows, and in narrow types.

use super::{Cost, Kernel};
use crate::cluster::Constant::{ByteFraction, ByteOperandFraction, HalfFraction, OperandFraction, VectorFraction};
use crate::cluster::{Constant, Device, DeviceKind};
use crate::graph::{Axis, DType, MemoryKind, Op};
use crate::runtime::Runtime;
use crate::units::Picos;

/// A tile of this many rows unpacks each weight once: on matrix units, and on ordinary lanes.
const MATRIX_TILE_ROWS: f64 = 128.0;
const LANE_TILE_ROWS: f64 = 32.0;
/// A whole byte needs no shift and no mask, which are two of five operations.
const BYTE_UNPACKING: f64 = 0.6;

/// Changes the arithmetic and the traffic of a calibrated `cost`, and keeps its floor.
pub fn as_runtime_multiplies(cost: Cost, kernel: &Kernel<'_>, device: &Device, runtime: &Runtime) -> Cost {
    let has_own_kernels = runtime.tunes_narrow_products || runtime.vector_rows > 0 || runtime.dequantize_flops > 0.0;
    let (Op::Contract(product), true) = (&kernel.node.op, has_own_kernels) else {
        return cost;
    };
    let inputs = kernel.node.inputs.iter().map(|&input| &kernel.graph[input]);
    let matrices = || {
        inputs
            .clone()
            .filter(|value| value.kind == MemoryKind::Weights && value.rank() > 1)
    };
    let Some(weight) = matrices().next() else { return cost };
    let get = |constant: Constant| device.constants.get(constant);
    let (mut compute, mut memory) = (cost.compute.seconds(), cost.memory.seconds());
    let floor = cost.total - Picos::from_seconds(compute.hypot(memory));

    // The grouped kernels of experts have no faster library to choose.
    if runtime.tunes_narrow_products && kernel.dtype().is_narrow() && weight.axes[0] != Axis::Experts {
        memory *= (get(ByteOperandFraction) / get(OperandFraction)).min(1.0);
        compute *= (get(ByteFraction) / get(HalfFraction)).min(1.0);
        let limits = (
            kernel.ideal_compute_seconds(device),
            kernel.ideal_memory_seconds(device),
        );
        compute = compute.max(limits.0.min(cost.compute.seconds()));
        memory = memory.max(limits.1.min(cost.memory.seconds()));
    }

    // Each expert has only its own rows.
    let read = matrices().map(|matrix| matrix.touched_elements()).sum::<u64>().max(1) as f64;
    let rows = (product.flops() / 2.0 / read).max(1.0);
    // A processor unpacks and multiplies in bytes, of which a register holds four for each float.
    let in_bytes = device.kind == DeviceKind::Cpu && weight.dtype.is_narrow();
    let lanes = device.vector_flops_per_second() * get(VectorFraction) * if in_bytes { 4.0 } else { 1.0 };
    let unpacking = unpacking_flops(weight.dtype, kernel, device, runtime);
    if rows <= runtime.vector_rows as f64 {
        compute = read * rows * unpacking.max(2.0) / lanes;
    } else {
        let has_matrix_units = device.flops_per_second(kernel.dtype()) > 1.5 * device.vector_flops_per_second();
        let tile = if has_matrix_units {
            MATRIX_TILE_ROWS
        } else {
            LANE_TILE_ROWS
        };
        compute += read * (rows / tile).ceil() * unpacking / lanes;
    }
    let [compute, memory, both] = [compute, memory, compute.hypot(memory)].map(Picos::from_seconds);
    Cost::overlapped(compute, memory).with_total(floor + both)
}

/// For one weight that is narrower than the arithmetic. Matrix units that have 4-bit floats read those as they are.
fn unpacking_flops(stored: DType, kernel: &Kernel<'_>, device: &Device, runtime: &Runtime) -> f64 {
    let is_native = runtime.tunes_narrow_products
        && stored.unscaled() == DType::Fp4
        && device.nearest_type(DType::Fp4) == DType::Fp4;
    match stored.width() {
        _ if is_native || kernel.dtype().is_narrow() => 0.0,
        2.0.. => 0.0,
        1.0.. => runtime.dequantize_flops * BYTE_UNPACKING,
        _ => runtime.dequantize_flops,
    }
}
