//! Ops that move data, which Vela spares wherever a job can read or write the right place by itself.

use super::job::{Extent, Job, Kind};
use super::lower::Lowering;
use super::support;
use crate::graph::{ConvResult, Movement, Node, Op, ValueId};

impl Lowering<'_> {
    fn is_read_only_by(&self, value: ValueId, suits: impl Fn(&Node) -> bool) -> bool {
        let suits = |&reader| self.verdicts[reader].is_ok() && suits(&self.nodes[reader]);
        !self.is_output[value] && self.readers[value].iter().all(suits)
    }

    /// A reshape is a copy between two tensors that the CPU sees, or where its input has other readers.
    pub(super) fn reshape(&mut self, mut node: Node) {
        let (input, output) = (node.inputs[0], node.outputs[0]);
        let is_from_outside =
            self.producers[input].is_none_or(|producer| self.verdicts[producer].is_err()) || self.is_output[input];
        let is_shared = self.readers[input].len() > 1 && self.graph[input].shape != self.graph[output].shape;
        if is_shared || (is_from_outside && !self.is_read_only_by(output, |_| true)) {
            node.op = Op::Copy(Movement::Plain);
            let source = self.port(input);
            let job = Job::new(Kind::Copy, source, self.port_as(output, source.extent));
            self.push(node, Some(job));
        } else {
            self.waiting.push(node);
        }
    }

    /// A convolution pads its own input, by less than its window.
    pub(super) fn pad(&mut self, mut node: Node) {
        let (input, output) = (node.inputs[0], node.outputs[0]);
        let amounts = node
            .inputs
            .get(1)
            .and_then(|&amounts| self.graph[amounts].ints())
            .unwrap_or_default();
        let pads_itself = |reader: &Node| {
            let [down, across] = support::window(reader);
            matches!(&reader.op, Op::Conv(conv) if conv.result == ConvResult::Output)
                && reader.attributes().flag("valid")
                && matches!(amounts[..], [0, 0, top, bottom, left, right, 0, 0]
                    if (top.max(bottom) as u64) < down.span() && (left.max(right) as u64) < across.span())
        };
        if !self.is_constant(input) && self.is_read_only_by(output, pads_itself) {
            node.op = Op::View;
            self.unpadded.insert(output, input);
            self.waiting.push(node);
        } else {
            self.copy(node);
        }
    }

    /// Jobs read a part of a feature map where it lies.
    pub(super) fn slice(&mut self, mut node: Node) {
        let source = self.data_input(&node);
        let reads_parts = |reader: &Node| !matches!(reader.op, Op::View | Op::Copy(Movement::Transpose { .. }));
        if !self.is_constant(source) && node.outputs.iter().all(|&part| self.is_read_only_by(part, reads_parts)) {
            node.op = Op::View;
            node.inputs = [source][..].into();
            self.waiting.push(node);
        } else {
            self.copy(node);
        }
    }

    /// The job that makes a part writes it into the whole, and any other part is copied there.
    pub(super) fn concatenate(&mut self, mut node: Node) {
        let whole = self.graph.add_value_like(node.outputs[0]);
        self.graph[whole].name = self.graph[node.outputs[0]].name.clone();
        let mut writers = Vec::new();
        for (place, part) in node.inputs.iter_mut().enumerate() {
            let writes_directly = |&step: &usize| {
                let step = &self.steps[step];
                let is_single = |job: &Job| job.kind != Kind::Transpose && job.repeats == 1;
                step.job.as_ref().is_some_and(is_single) && step.node.outputs.len() == 1 && !step.node.in_place
            };
            let writer = self
                .writers
                .get(part)
                .copied()
                .filter(writes_directly)
                .filter(|_| self.has_one_reader(*part));
            writers.push(writer.unwrap_or_else(|| {
                let copied = self.graph.add_value_like(*part);
                let extent = Extent::of(&self.graph[copied]);
                let job = Job::new(Kind::Copy, self.port(*part), self.port_as(copied, extent));
                let name = compact_str::format_compact!("{}/{place}", node.name);
                let copy = Node {
                    op: Op::Copy(Movement::Plain),
                    inputs: [*part][..].into(),
                    outputs: [copied][..].into(),
                    ..Node::named(name, node.op_name.clone())
                };
                self.push(copy, Some(job));
                *part = copied;
                self.steps.len() - 1
            }));
        }
        for &step in &writers {
            let writer = &mut self.steps[step].node;
            writer.inputs.insert(0, whole);
            writer.in_place = true;
        }
        if let Some(&first) = writers.iter().min() {
            self.steps[first]
                .before
                .push(node.derive("/buffer", "BUFFER", Op::Control, &[], &[whole]));
        }
        node.op = Op::View;
        self.waiting.push(node);
    }
}
