//! An Ethos-U as Arm's compiler, Vela, runs it: a pass from a TFLite graph to the jobs and buffers of the NPU.
//!
//! The decisions and the hardware's figures follow the source of `ethos-u-vela` 5.2.0, with feature maps in SRAM.

mod blocks;
mod buffering;
mod cascades;
mod compiled;
mod compound;
mod cycles;
mod emit;
mod job;
mod lower;
mod moves;
mod npu;
mod plan;
mod program;
mod support;
#[cfg(test)]
mod tests;
mod timing;
mod weights;

pub use compiled::{PlannedTimes, is_left_to_cpu, is_on_npu};
pub use npu::Npu;

use self::cascades::Cascader;
use self::lower::Tally;
use self::npu::Generation;
use self::plan::Plan;
use self::program::Program;
use self::support::Refusal;
use crate::graph::{Graph, Guesses};

/// Vela's `--optimise`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strategy {
    /// The fastest plan within this many bytes of SRAM, if there is a limit.
    Performance { limit: Option<u64> },
    /// The least SRAM.
    Size,
}

/// Rewrites `graph` into what Vela makes of it.
pub fn compile(graph: &mut Graph, npu: &Npu, strategy: Strategy, guesses: &mut Guesses) {
    let mut tally = Tally::default();
    graph.at_every_level(&mut |graph| {
        let program = lower::lower(graph, npu, &mut tally);
        emit::emit(&schedule(npu, &program, strategy, guesses), graph);
    });
    explain(&tally, npu, guesses);
}

fn schedule<'a>(npu: &'a Npu, program: &'a Program, strategy: Strategy, guesses: &mut Guesses) -> Plan<'a> {
    let plain = Plan::new(npu, program, |_| u64::MAX);
    let Some(last) = program.steps.len().checked_sub(1) else {
        return plain;
    };
    let mut fastest = plain.clone();
    fastest.buffer_weights(0..=last, u64::MAX);
    let most = fastest.usage().peak();
    let cascader = Cascader::new(plain);
    let (mut plan, limit) = match strategy {
        Strategy::Performance { limit: Some(limit) } if limit <= most => {
            if fastest.choices.iter().any(Option::is_some) {
                guesses.add(
                    "arena",
                    format!(
                        "the fastest plan takes {}, so Vela is taken to run with --arena-cache-size {limit}",
                        crate::units::show::bytes(most)
                    ),
                );
            }
            (cascader.thinnest(limit), limit)
        }
        Strategy::Performance { .. } => return fastest,
        Strategy::Size => {
            let plan = cascader.thinnest(0);
            let least = plan.usage().peak();
            (plan, least)
        }
    };
    if most < limit {
        return fastest;
    }
    for cascade in plan.groups().into_iter().filter(|group| group.start() < group.end()) {
        cascader.widen(&mut plan, cascade, limit);
    }
    plan.buffer_weights(0..=last, limit);
    plan
}

fn explain(tally: &Tally, npu: &Npu, guesses: &mut Guesses) {
    let total = tally.npu_ops + tally.cpu_ops.values().flat_map(|ops| ops.values()).sum::<u64>();
    for (&refusal, ops) in &tally.cpu_ops {
        let count: u64 = ops.values().sum();
        let names: Vec<&str> = ops.keys().map(|op| op.as_str()).collect();
        let message = format!(
            "{count} of {total} ops stay on the CPU ({}), because {}",
            names.join(", "),
            refusal.reason()
        );
        match refusal {
            Refusal::Float if tally.npu_ops == 0 => guesses.warn(format!(
                "nothing runs on the NPU: {message}; quantize the model to int8"
            )),
            Refusal::Float => guesses.warn(format!(
                "{message}; quantize the whole model to int8, with its inputs and outputs"
            )),
            _ => guesses.warn(message),
        }
    }
    if tally.npu_ops == 0 {
        return;
    }
    guesses.add(
        "vela",
        "the plan and the NPU's times follow Vela's own estimates, with all feature maps in SRAM; no chip was timed",
    );
    if tally.lacks_values {
        guesses.add(
            "compression",
            "some weights have no values in the file, and are taken to compress as trained ones do",
        );
    }
    if npu.generation == Generation::U85 {
        guesses.warn(
            "an Ethos-U85 is planned and timed as a U65 with as many multipliers; Vela's SRAM can be several times \
             more or less, so confirm with Vela itself"
                .to_owned(),
        );
    }
}
