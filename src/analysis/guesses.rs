//! The guesses that show only once a step has run.

use super::interval::{Doubts, guess_calibration};
use super::{MemoryVerdict, Tally};
use crate::cluster::Device;
use crate::cost::KernelClass;
use crate::evidence::spread_of;
use crate::graph::{Figure, Guess, Guesses, Influence, Part};
use crate::program::StepOutput;
use crate::report::{TimeSplit, fullest_index};
use crate::runtime::{EstimatorKind, LossKind, Runtime};
use crate::scenario::Job;
use crate::units::show;

/// A runtime whose kernels are slower than this stands for older software than the devices were calibrated on.
const SLOW_KERNELS: f64 = 0.8;
/// Of the kernels' time.
const NOTABLE_SHARE: f64 = 0.1;

pub fn about_the_peak(job: &Job, memory: &MemoryVerdict, guesses: &mut Guesses) {
    let is_at_loss = fullest_index(&memory.devices).is_some_and(|index| memory.peak_parts[index] == Some(Part::Loss));
    if is_at_loss && job.model().architecture.is_some() && job.variant.loss == LossKind::Plain {
        guesses.add(
            "loss",
            "the peak is at a plain fp32 cross-entropy, which holds three copies of the logits; \
            --loss fused, chunked or fused-linear needs less",
        );
    }
}

pub fn about_the_target(
    job: &Job,
    output: &StepOutput,
    tally: &Tally,
    time: &TimeSplit,
    doubts: &Doubts,
    guesses: &mut Guesses,
) {
    let runtime = &job.target.runtime;
    let moves = |deviation: f64| Influence::on(Figure::Time, spread_of(deviation));
    if doubts.routing > 0.0 {
        guesses.quantify(Guess::ABOUT_ROUTING, moves(doubts.routing));
    }
    let devices = &output.compiled.site.placement.devices;
    guesses.extend(&job.target.cluster.guesses);
    for ((index, device), &(home, _)) in (0..).zip(devices).zip(&output.compiled.site.placement.homes) {
        about_device(device, home == index, guesses);
    }
    for &(device, dtype) in tally
        .product_types
        .iter()
        .filter(|_| runtime.estimator != EstimatorKind::Grappler)
    {
        devices[usize::from(device)].guess_type(dtype, guesses);
    }
    match runtime.estimator {
        _ if job.target.estimator.is_some() => {}
        EstimatorKind::Roofline => {
            guesses.add(
                "roofline",
                "every kernel is taken to run at the data sheet's limit, so real times are longer",
            );
        }
        // The NPU's times are Vela's, so only a CPU beside it is priced by constants.
        EstimatorKind::Calibrated if runtime.vela.is_some() => {
            devices
                .iter()
                .skip(1)
                .for_each(|cpu| guess_calibration(tally, time, cpu, guesses));
        }
        EstimatorKind::Calibrated => guesses.all_moving(Some(moves(doubts.borrowed)), |guesses| {
            guess_calibration(tally, time, job.device(), guesses);
        }),
        EstimatorKind::Grappler => {}
    }
    if runtime.persistent_arena {
        guesses.add(
            "interpreter",
            "its own part of the arena is sized as on x86-64; a 32-bit board needs somewhat less",
        );
    }
    about_attention(runtime, tally, guesses);
    if runtime.parity {
        guesses.add(
            "grappler",
            "as in Grappler, weights and unread outputs take no memory, transfers are free, \
            and calls and loops are not entered",
        );
    } else if time.communication_seconds > 0.0 {
        guesses.all_moving((doubts.links > 0.0).then(|| moves(doubts.links)), |guesses| {
            job.target.cluster.guess_links(tally.crosses_nodes, guesses);
        });
        job.target.mesh.guess_placement(guesses);
    }
    let mesh = &job.target.mesh;
    if job.training().is_some() && job.scenario.settings.runtime.is_none() && mesh.ranks() > mesh.data {
        let message = "the stack is plain PyTorch; most who split a model use --runtime megatron-core or torchtitan, which need less";
        guesses.add("runtime", message);
    }
    if runtime.streams > 1 {
        let message = "kernels on different streams are taken not to slow each other, which is true only of small ones";
        guesses.add("streams", message);
    }
}

fn about_device(device: &Device, has_own_memory: bool, guesses: &mut Guesses) {
    let name = &device.name;
    ["memory", "bandwidth"]
        .iter()
        .for_each(|key| device.guess_if_unconfirmed(key, guesses));
    if has_own_memory && device.memory.is_none() {
        guesses.add(
            format!("{name} capacity"),
            "unknown, so nothing is rejected; set it with --capacity",
        );
    }
    let ratings = device
        .entry
        .tensorflow
        .as_ref()
        .and_then(|properties| properties.ratings().ok());
    if ratings.is_some_and(|ratings| ratings.is_default) {
        let rating = format!(
            "Grappler's rules rate it at {}/s and {}",
            show::flops(device.vector_flops_per_second()),
            show::byte_rate(device.bandwidth)
        );
        guesses.add(
            name,
            format!("{rating}, which may be far off; give `peak` and `bandwidth`"),
        );
    }
}

fn about_attention(runtime: &Runtime, tally: &Tally, guesses: &mut Guesses) {
    let seconds = tally
        .seconds_by_class
        .get(&KernelClass::Attention)
        .copied()
        .unwrap_or(0.0);
    if runtime.attention_speed < SLOW_KERNELS && seconds > NOTABLE_SHARE * tally.kernel_seconds() {
        guesses.add(
            "attention speed",
            format!(
                "this runtime's kernels were fitted at {} of the speed of recent FlashAttention; if yours are \
                recent, set `attention_speed = 1` in a runtime file",
                show::percent(runtime.attention_speed)
            ),
        );
    }
}
