//! The backward kernels of each op, and what they read of the forward pass: what PyTorch's autograd saves.

use super::Backward;
use crate::graph::{
    Attention, Collective, CollectiveKind, Conv, ConvResult, DType, Func, Group, MemoryKind, Movement, Node, NodeId,
    NormKind, Op, Product, Recurrent, Reduction, Tensor, ValueId, Values,
};

/// Values kept for each output element of a recurrent layer: its gates and its cell.
const RECURRENT_SAVES: u64 = 5;

impl Backward<'_> {
    /// `incoming` has the gradients of those outputs of the node that have one.
    pub(super) fn differentiate(&mut self, id: NodeId, incoming: &[ValueId]) {
        let Node {
            op, inputs, outputs, ..
        } = self.origin.clone();
        let (x, y) = (inputs[0], outputs[0]);
        let and = |saved: &[ValueId]| -> Values { incoming.iter().chain(saved).copied().collect() };
        match op {
            Op::Forward => {
                for (&input, output) in inputs.iter().zip(&outputs) {
                    if let Some(&gradient) = self.gradients.get(output).filter(|_| self.needs[input]) {
                        self.give(input, gradient);
                    }
                }
            }
            Op::View | Op::Copy(Movement::Slice | Movement::Broadcast) => {
                let op = match (
                    self.graph[incoming[0]].elements().cmp(&self.graph[x].elements()),
                    incoming.len(),
                ) {
                    (std::cmp::Ordering::Equal, 1) => Op::View,
                    (std::cmp::Ordering::Greater, _) => Op::Reduce(Reduction::Sum),
                    _ => Op::Copy(Movement::Concat),
                };
                self.kernel("/gradient", op, incoming, &[x]);
            }
            Op::Copy(Movement::Concat) => self.kernel("/gradient", Op::View, incoming, &inputs),
            // Copying for contiguity is undone by strides alone.
            Op::Copy(Movement::Plain) if self.graph[x].shape == self.graph[y].shape => self.pass_on(x, incoming[0]),
            Op::Copy(_) | Op::Scan => self.kernel("/gradient", op, incoming, &[x]),
            Op::Map(func) => self.map(id, func, incoming),
            Op::Reduce(Reduction::Sum) => self.expand(x, incoming[0]),
            Op::Reduce(Reduction::Mean) => {
                let share = self.emit("/gradient_share", Op::Map(Func::Div), incoming, &[y])[0];
                self.expand(x, share);
            }
            Op::Reduce(_) => self.kernel("/gradient", Op::Map(Func::Gradient), &and(&[x, y]), &[x]),
            Op::Softmax { .. } => self.kernel("/gradient", op, &and(&[y]), &[x]),
            Op::Contract(product) => self.product(id, *product, incoming),
            Op::Conv(conv) => {
                let reversed = if conv.result == ConvResult::Output {
                    ConvResult::Input
                } else {
                    ConvResult::Output
                };
                let computing = |result| Op::Conv(Box::new(Conv { result, ..*conv }));
                self.kernel("/input_gradient", computing(reversed), &and(&inputs[1..2]), &[x]);
                self.kernel(
                    "/weight_gradient",
                    computing(ConvResult::Filter),
                    &and(&[x]),
                    &inputs[1..2],
                );
                self.kernel("/bias_gradient", Op::Reduce(Reduction::Sum), incoming, &inputs[2..]);
            }
            Op::Pool(pool) => {
                let indices = pool.is_max.then(|| {
                    outputs
                        .get(1)
                        .copied()
                        .unwrap_or_else(|| self.save_extra(id, self.graph[y].with_dtype(DType::Int64)))
                });
                self.kernel("/gradient", op, &[&and(&[x])[..], indices.as_slice()].concat(), &[x]);
            }
            Op::Norm(norm) => {
                let count =
                    self.graph[x].elements() / norm.columns.max(1) * if norm.kind == NormKind::Rms { 1 } else { 2 };
                let statistics = self.save_extra(id, Tensor::new(DType::Fp32, [count]));
                // One sweep over the gradient and the input finds the sums, and a second one the result.
                let sums = self.emit(
                    "/gradient_sums",
                    Op::Reduce(Reduction::Other),
                    &and(&[x]),
                    &[statistics],
                )[0];
                self.kernel(
                    "/gradient",
                    op,
                    &[&and(&[statistics, sums])[..], &inputs].concat(),
                    &inputs,
                );
            }
            Op::Attention(attention) => self.attention(id, *attention, incoming),
            Op::Recurrent(layer) => {
                let gates = self.save_extra(
                    id,
                    self.graph[y].with_shape([self.graph[y].elements(), RECURRENT_SAVES]),
                );
                let op = Op::recurrent(Recurrent {
                    weights: layer.weights.saturating_mul(2),
                    ..*layer
                });
                self.kernel("/gradient", op, &[&and(&[gates])[..], &inputs].concat(), &inputs);
            }
            Op::Recurrence(mut layer) => {
                layer.backward = true;
                self.kernel("/gradient", Op::Recurrence(layer), &and(&inputs), &inputs);
            }
            Op::Gather if self.origin.attributes().int("sparse") == Some(1) && inputs.len() > 1 => {
                // One row for each index.
                let rows = self.emit("/gradient", Op::Copy(Movement::Plain), &and(&inputs[1..]), &[x])[0];
                let count = self.graph[inputs[1]].elements();
                self.graph[rows]
                    .shape
                    .iter_mut()
                    .take(1)
                    .for_each(|all| *all = count.min(*all));
                self.give(x, rows);
            }
            Op::Gather => {
                self.kernel("/gradient", Op::Scatter, &and(&inputs[1..]), &[x]);
                // With an index for each element, as in `torch.gather`, autograd saves the data for its shape.
                let shape = &self.graph[y].shape;
                let is_by_element = matches!(inputs[..], [_, indices] if self.graph[indices].shape == *shape);
                if self.follows_autograd && is_by_element && shape.len() > 1 && shape.len() == self.graph[x].rank() {
                    self.emit("/release", Op::Control, &[x], &[]);
                }
            }
            Op::Sort => self.kernel("/gradient", Op::Scatter, &and(&outputs[1..]), &[x]),
            Op::Scatter => {
                let indices: Values = inputs
                    .iter()
                    .copied()
                    .filter(|&input| !self.graph[input].dtype.is_float())
                    .collect();
                self.kernel("/gradient", Op::Copy(Movement::Plain), &and(&indices), &inputs);
            }
            // Dealing tokens out saves only the choices; merging answers also saves them, for the router's gradient.
            Op::Route => self.kernel(
                "/gradient",
                op,
                &and(&inputs[usize::from(inputs.len() == 2 || self.weighs_activations)..]),
                &inputs,
            ),
            Op::Collective(collective) => self.collective(collective, x, incoming),
            _ => self.kernel("/gradient", Op::Opaque, &and(&inputs), &inputs),
        }
    }

    /// Gives `target` a gradient as it is, summed over any axes along which `target` was broadcast.
    fn pass_on(&mut self, target: ValueId, gradient: ValueId) {
        if self.graph[target].elements() != self.graph[gradient].elements() {
            self.kernel("/gradient", Op::Reduce(Reduction::Sum), &[gradient], &[target]);
        } else if self.needs[target] {
            self.shared.insert(gradient);
            self.give(target, gradient);
        }
    }

    /// Gives `target` a gradient that is repeated along the axes which it lacks, by strides alone.
    fn expand(&mut self, target: ValueId, gradient: ValueId) {
        if self.needs[target] {
            let repeated = self.emit("/gradient", Op::View, &[gradient], &[target])[0];
            self.graph[repeated].touched = Some(self.graph[gradient].touched_elements());
            self.give(target, repeated);
        }
    }

    fn map(&mut self, id: NodeId, func: Func, incoming: &[ValueId]) {
        use Func::*;
        let Node { inputs, outputs, .. } = self.origin.clone();
        let (x, y) = (inputs[0], outputs[0]);
        match func {
            Add | Sub => return inputs.iter().for_each(|&input| self.pass_on(input, incoming[0])),
            Cast if self.graph[y].dtype.is_narrow() => return self.pass_on(x, incoming[0]),
            Gate | Convolve | Mix => {
                return self.kernel("/gradient", Op::Map(func), &[incoming, &inputs].concat(), &inputs);
            }
            Rotary => return self.kernel("/gradient", Op::Map(Rotary), incoming, &inputs),
            _ => {}
        }
        let (mut held, mut found) = (Values::from_slice(incoming), Vec::new());
        for (index, &target) in inputs.iter().enumerate() {
            if !self.needs[target] {
                continue;
            }
            let saved: Values = match func {
                Mul => inputs
                    .iter()
                    .enumerate()
                    .filter(|&(other, _)| other != index)
                    .map(|(_, &other)| other)
                    .collect(),
                Div if index == 0 => inputs[1..].into(),
                Select => inputs[..1].into(),
                Relu | Tanh | Sigmoid | Exp | Sqrt | Rsqrt | Reciprocal => outputs[..1].into(),
                Neg | Cast | Rescale | Floor | Ceil | Round | Sign | Other => Values::new(),
                Dropout => [outputs
                    .get(1)
                    .copied()
                    .unwrap_or_else(|| self.save_extra(id, self.graph[y].with_dtype(DType::Bool)))][..]
                    .into(),
                _ => inputs.clone(),
            };
            // Working in place saves nothing where the input is needed: autograd copies it first.
            self.graph[id].in_place &= !saved.contains(&x);
            let mut reads = [incoming, &saved].concat();
            held.extend(saved);
            if self.follows_autograd && matches!(func, Pow | Square) && index == 0 {
                // `gradient * (n * x.pow(n - 1))` is three kernels.
                let power = self.emit("/gradient_power", Op::Map(func), &inputs, &[y])[0];
                reads = [incoming, &self.emit("/gradient_slope", Op::Map(Mul), &[power], &[y])].concat();
                held.push(power);
            }
            let gradient = if self.graph[target].elements() == self.graph[y].elements() {
                self.emit("/gradient", Op::Map(Gradient), &reads, &[target])
            } else {
                let full = self.emit("/gradient", Op::Map(Gradient), &reads, &[y]);
                self.emit("/gradient", Op::Reduce(Reduction::Sum), &full, &[target])
            };
            found.push((target, gradient[0]));
        }
        if self.follows_autograd && (found.len() > 1 || matches!(func, Pow | Square)) {
            self.emit("/release", Op::Control, &held, &[]);
        }
        found
            .into_iter()
            .for_each(|(target, gradient)| self.give(target, gradient));
    }

    /// Each gradient costs one product the size of the forward one.
    fn product(&mut self, id: NodeId, Product { batch, m, n, k }: Product, incoming: &[ValueId]) {
        let Node {
            inputs,
            outputs,
            compute_type,
            ..
        } = self.origin.clone();
        let (left, (right, biases)) = (inputs[0], inputs[1..].split_at(outputs.len().min(inputs.len() - 1)));
        let mut operands = Values::from_slice(incoming);
        if let Some(narrow) = compute_type.filter(|dtype| dtype.is_narrow()) {
            operands = self.emit("/quantize_gradient", Op::Map(Func::Cast), incoming, incoming);
            operands.iter().for_each(|&operand| self.graph[operand].dtype = narrow);
        }
        let saved_left = if right.iter().any(|&operand| self.needs[operand]) {
            self.saved(left)
        } else {
            left
        };
        let saved_right: Values = right
            .iter()
            .map(|&operand| if self.needs[left] { self.saved(operand) } else { operand })
            .collect();
        let wide = self.graph[incoming[0]].dtype;
        self.kernel(
            "/input_gradient",
            Op::contract(Product { batch, m, n: k, k: n }),
            &[&operands[..], &saved_right].concat(),
            &[left],
        );
        if let Some(&gradient) = self.gradients.get(&left).filter(|_| self.graph[left].dtype.is_narrow()) {
            self.graph[gradient].dtype = wide;
        }
        self.communicate_early(id, left);
        self.kernel(
            "/weight_gradient",
            Op::contract(Product { batch, m: k, n, k: m }),
            &[&operands[..], &[saved_left]].concat(),
            right,
        );
        self.kernel("/bias_gradient", Op::Reduce(Reduction::Sum), incoming, biases);
    }

    /// Starts the collective on an input's gradient before the weight's gradient, which then hides it.
    fn communicate_early(&mut self, reader: NodeId, input: ValueId) {
        let Some(producer) = self.producers[input].map(|id| self.graph[id].clone()) else {
            return;
        };
        let Op::Collective(collective) = producer.op else {
            return;
        };
        // Its first reader is the last to add to its gradient.
        let first_reader = self
            .graph
            .nodes
            .entries()
            .find(|(_, node)| node.inputs.contains(&input));
        let enters_split =
            collective.group == Group::Tensor && matches!(collective.forward, None | Some(CollectiveKind::AllGather));
        let is_due = enters_split && first_reader.is_some_and(|(first, _)| first == reader);
        if let Some(gradient) = is_due.then(|| self.gradients.remove(&input)).flatten() {
            let (x, origin) = (producer.inputs[0], self.turn_to(producer));
            self.collective(collective, x, &[gradient]);
            self.turn_to(origin);
        }
    }

    fn collective(&mut self, collective: Collective, x: ValueId, incoming: &[ValueId]) {
        let reversed = Collective {
            forward: collective.backward,
            backward: collective.forward,
            ..collective
        };
        self.kernel("/gradient", Op::Collective(reversed), incoming, &[x]);
    }

    fn attention(&mut self, id: NodeId, attention: Attention, incoming: &[ValueId]) {
        let Node { inputs, outputs, .. } = self.origin.clone();
        let rows: u64 = attention.batch.iter().map(|group| group.count * group.queries).sum();
        let mut reads = vec![
            incoming[0],
            outputs[0],
            self.save_extra(id, Tensor::new(DType::Fp32, [rows, attention.heads])),
        ];
        for &input in &inputs {
            reads.push(match self.graph[input].dtype {
                // A boolean mask is turned into numbers, anew for each call.
                DType::Bool => self.save_extra(id, self.graph[input].with_dtype(self.graph[inputs[0]].dtype)),
                _ if self.graph[input].kind == MemoryKind::Activations => self.saved(input),
                _ => input,
            });
        }
        self.kernel(
            "/gradient",
            Op::Attention(Box::new(Attention {
                backward: true,
                ..attention
            })),
            &reads,
            &inputs,
        );
        if let Some(projection) = self.producers[inputs[2]].filter(|_| self.keeps_projections) {
            self.emit("/release", Op::Control, &self.graph[projection].outputs.clone(), &[]);
        }
    }
}
