//! The feed-forward block of a layer: dense, or a mixture of experts.

use smallvec::smallvec;

use super::emitter::{Emitter, Target};
use super::family::Bias;
use crate::error::Result;
use crate::graph::{Axis, DType, Func, Op, ValueId, Values};

impl Emitter<'_> {
    /// `prefix` tells a shared expert from the block itself.
    pub fn dense_block(&mut self, prefix: &str, x: ValueId, inner: u64) -> Result<ValueId> {
        let (has_bias, names) = (
            self.has_bias(Bias::Mlp),
            ["gate", "up", "down"].map(|name| format!("{prefix}{name}")),
        );
        let targets = [
            (names[0].as_str(), inner, Axis::Width),
            (names[1].as_str(), inner, Axis::Width),
        ];
        let wide = self.project(x, &targets[usize::from(!self.architecture.family.gated)..], has_bias)?;
        let activated = self.activate(prefix, &wide)?;
        self.linear(activated, (&names[2], self.architecture.hidden, Axis::Whole), has_bias)
    }

    fn activate(&mut self, prefix: &str, wide: &[ValueId]) -> Result<ValueId> {
        let name = format!("{prefix}activation");
        if wide.len() == 2 && self.build.fused && !self.build.spells_gates {
            return self.map(&name, "GatedActivation", Func::Gate, wide);
        }
        let activated = self.map(&name, "Activation", self.architecture.activation, &wide[..1])?;
        wide.get(1).map_or(Ok(activated), |&up| {
            self.map(&format!("{prefix}gating"), "Mul", Func::Mul, &[activated, up])
        })
    }

    pub fn expert_block(&mut self, x: ValueId) -> Result<ValueId> {
        let (model, labels) = (self.architecture, self.architecture.labels);
        self.builder.guesses.add(
            "routing",
            "tokens are taken to choose experts evenly; uneven routing makes the busiest rank slower and fuller",
        );
        let scores = self.linear(x, ("router", labels.experts, Axis::Whole), false)?;
        let chosen = self.widened(x, labels.experts_per_token, Axis::Whole);
        let choice = self.add(
            "top_k",
            "TopK",
            Op::Sort,
            &[scores],
            &[(model.dtype, chosen.clone()), (DType::Int32, chosen)],
        )?;
        let rows = (self.builder.tensor(x).elements() / model.hidden).saturating_mul(labels.experts_per_token);
        let routed = self.op(
            "dispatch",
            "Dispatch",
            Op::Route,
            &[x, choice[1]],
            smallvec![(rows, Axis::Routed), (model.hidden, Axis::Whole)],
        )?;
        let wide = self.project_experts(
            routed,
            &["experts_gate", "experts_up"].map(|name| (name, model.expert_inner, Axis::ExpertWidth)),
        )?;
        let activated = self.activate("experts_", &wide)?;
        let answers = self.project_experts(activated, &[("experts_down", model.hidden, Axis::Whole)])?[0];
        let mixed = self.op(
            "combine",
            "Combine",
            Op::Route,
            &[answers, choice[0], choice[1]],
            self.dims(x),
        )?;
        let Some(inner) = model.shared_inner else {
            return Ok(mixed);
        };
        let mut shared = self.dense_block("shared_", x, inner)?;
        if model.family.shared_expert_gate {
            let gate = self.linear(x, ("shared_switch", 1, Axis::Whole), false)?;
            shared = self.map("shared_scale", "Mul", Func::Mul, &[shared, gate])?;
        }
        self.map("add_shared", "Add", Func::Add, &[mixed, shared])
    }

    fn project_experts(&mut self, x: ValueId, targets: &[Target<'_>]) -> Result<Values> {
        let (labels, dims) = (self.architecture.labels, self.dims(x));
        let mut inputs = Values::from_slice(&[x]);
        for &(name, size, axis) in targets {
            inputs.push(self.weight(
                &format!("{name}.weight"),
                &[(labels.experts, Axis::Experts), dims[1], (size, axis)],
            )?);
        }
        let outputs = self.contract(&inputs, targets)?;
        if let Some(id) = self.builder.last() {
            self.builder.graph.fit_product(id, &labels);
        }
        Ok(outputs)
    }
}
