//! Runs Vela's pass for a runtime that has it.

use crate::graph::{Graph, Guesses};
use crate::memory::{interpreter_bytes, overhead};
use crate::runtime::VelaStrategy;
use crate::scenario::Target;
use crate::vela::{self, Npu, Strategy};

pub fn compile(graph: &mut Graph, target: &Target, guesses: &mut Guesses) {
    let (runtime, device) = (&target.runtime, &target.cluster.main().device);
    let (Some(strategy), Some(npu)) = (runtime.vela, Npu::of(device)) else {
        return;
    };
    // The interpreter takes the same under every plan, and Vela gets the rest.
    let room = |capacity: u64| {
        let mut trial = graph.clone();
        vela::compile(
            &mut trial,
            &npu,
            Strategy::Performance { limit: None },
            &mut Guesses::default(),
        );
        capacity.saturating_sub(overhead(device, runtime).saturating_add(interpreter_bytes(&trial, runtime)))
    };
    let strategy = match strategy {
        VelaStrategy::Performance => Strategy::Performance {
            limit: device.memory.map(room),
        },
        VelaStrategy::Size => Strategy::Size,
    };
    vela::compile(graph, &npu, strategy, guesses);
}
