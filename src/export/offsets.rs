//! A static allocator's plan, in the columns that `dryfit pack` reads.

use std::path::Path;

use crate::error::{Result, error};
use crate::files::{Sink, csv_line};
use crate::simulator::Simulation;

pub fn write(simulation: &Simulation, path: &Path, sink: &mut dyn Sink) -> Result<()> {
    let buffers = simulation.replay.offsets().ok_or_else(|| {
        error!(
            "only a static allocator gives offsets, and only for one pass",
            help("add --allocator greedy or --allocator best")
        )
        .at(path.display())
    })?;
    sink.write(path, &mut |out| {
        out.write_all(b"id,lower,upper,size,offset,device\n")?;
        buffers.iter().try_for_each(|buffer| {
            let numbers = [buffer.lower, buffer.upper, buffer.size, buffer.offset].map(|number| number.to_string());
            out.write_all(csv_line([&buffer.name].into_iter().chain(&numbers).chain([&buffer.device])).as_bytes())
        })
    })
}
