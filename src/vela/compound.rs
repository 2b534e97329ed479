//! Ops that the NPU runs as several jobs.

use super::job::{Extent, Job, Kind, Port, Reach};
use super::lower::Lowering;
use super::weights::Weights;
use crate::graph::{DType, Func, Movement, Node, Op, Product, Recurrent, Reduction, Tensor, ValueId};

/// The element-wise jobs that turn a row's sum into its reciprocal, by three Newton steps.
const RECIPROCAL_JOBS: u64 = 22;

impl Lowering<'_> {
    /// A tensor between two jobs of one op.
    fn temporary(&mut self, dtype: DType, extent: Extent) -> Port {
        let value = self
            .graph
            .add_value(Tensor::new(dtype, [extent.height, extent.width, extent.depth]));
        self.port(value)
    }

    /// Adds a job that does a part of `node`, before the last. Returns its result.
    fn part(&mut self, node: &Node, suffix: &str, op: Op, job: Job) -> Port {
        let weights = job.weights.and_then(|weights| weights.value);
        let inputs: Vec<ValueId> = job.inputs().map(|port| port.value).chain(weights).collect();
        let output = job.output;
        self.push(
            node.derive(suffix, &node.op_name, op, &inputs, &[output.value]),
            Some(job),
        );
        output
    }

    /// Adds the last job, which keeps the node's name and gives its result.
    fn finish(&mut self, node: Node, op: Op, job: Job) {
        let inputs = job.inputs().map(|port| port.value).collect();
        self.push(Node { op, inputs, ..node }, Some(job));
    }

    pub(super) fn softmax(&mut self, node: Node) {
        let x = self.port(node.inputs[0]);
        let (all, dtype) = (x.extent, self.graph[x.value].dtype);
        let rows = Extent { depth: 1, ..all };
        // The channels of each row become the width of an image that is one channel deep.
        let flat = Port {
            extent: Extent::new(all.area(), all.depth, 1),
            ..x
        };
        let largest = self.temporary(dtype, rows);
        let column = Port {
            extent: Extent::new(all.area(), 1, 1),
            ..largest
        };
        self.part(
            &node,
            "/max",
            Op::Reduce(Reduction::Max),
            Job {
                across: Reach::of(all.depth),
                ..Job::new(Kind::MaxPool, flat, column)
            },
        );
        let powers = self.temporary(DType::Int32, all);
        self.part(
            &node,
            "/exp",
            Op::Map(Func::Exp),
            Job {
                has_table: true,
                ..binary(Kind::Add, x, largest, powers)
            },
        );
        let scaled = self.temporary(DType::Int32, all);
        self.part(
            &node,
            "/scale",
            Op::Map(Func::Mul),
            binary(Kind::Multiply, powers, powers, scaled),
        );
        let sums = self.temporary(DType::Int32, rows);
        self.part(
            &node,
            "/sum",
            Op::Reduce(Reduction::Sum),
            Job::new(Kind::ReduceSum, scaled, sums),
        );
        // Four such vectors are alive at once.
        let working = self.temporary(DType::Int32, rows);
        let mut reciprocal = node.derive(
            "/reciprocal",
            &node.op_name,
            Op::Map(Func::Div),
            &[sums.value],
            &[working.value],
        );
        for _ in 0..2 {
            reciprocal.outputs.push(self.temporary(DType::Int32, rows).value);
        }
        self.push(
            reciprocal,
            Some(Job {
                repeats: RECIPROCAL_JOBS,
                ..binary(Kind::Multiply, sums, sums, working)
            }),
        );
        let shares = self.temporary(DType::Int32, all);
        self.part(
            &node,
            "/divide",
            Op::Map(Func::Mul),
            Job {
                repeats: 2,
                ..binary(Kind::Multiply, powers, working, shares)
            },
        );
        let job = binary(Kind::OtherElementwise, shares, working, self.port(node.outputs[0]));
        self.finish(node, Op::Map(Func::Mul), job);
    }

    /// A window over the reduced axes of a node's input, which gives `dtype`.
    fn reduction(&mut self, node: &Node, kind: Kind, dtype: DType) -> Job {
        let mut x = self.port(node.inputs[0]);
        let result = &self.graph[node.outputs[0]];
        let (kept, taps) = (result.elements(), (x.extent.elements() / result.elements()).max(1));
        if !kept.is_multiple_of(x.extent.depth) {
            x.extent = Extent::new(kept, taps, 1);
        }
        let across = if taps.is_multiple_of(x.extent.width) {
            x.extent.width
        } else {
            1
        };
        let (down, across) = (Reach::of(taps / across), Reach::of(across));
        let width = x.extent.width / across.size;
        let output = self.temporary(
            dtype,
            Extent::new((kept / x.extent.depth / width).max(1), width, x.extent.depth),
        );
        Job {
            down,
            across,
            ..Job::new(kind, x, output)
        }
    }

    /// A depthwise convolution with weights of 1, and then a product.
    pub(super) fn mean(&mut self, node: Node) {
        let mut job = self.reduction(&node, Kind::Depthwise, DType::Int32);
        job.weights = Some(Weights::encode(&job, self.npu, None, Some(&[0, 1])));
        let sums = self.part(&node, "/sum", Op::Reduce(Reduction::Sum), job);
        let job = Job::new(Kind::Multiply, sums, self.port_as(node.outputs[0], sums.extent));
        self.finish(node, Op::Map(Func::Mul), job);
    }

    pub(super) fn reduce(&mut self, node: Node) {
        let mut job = self.reduction(&node, Kind::MaxPool, DType::Int8);
        job.output = self.port_as(node.outputs[0], job.output.extent);
        self.push(node, Some(job));
    }

    /// Each job doubles the image.
    pub(super) fn resize(&mut self, node: Node) {
        let (mut from, to) = (self.port(node.inputs[0]), self.port(node.outputs[0]));
        let reach = Reach::of(if node.op == Op::Copy(Movement::Resize { taps: 1 }) {
            1
        } else {
            2
        });
        let doubling = |from, to| Job {
            down: reach,
            across: reach,
            upscale: 2,
            ..Job::new(Kind::AveragePool, from, to)
        };
        for suffix in ["/2x", "/4x"] {
            let doubled = Extent::new(2 * from.extent.height, 2 * from.extent.width, from.extent.depth);
            if from.extent.area() > 1 && doubled.area() < to.extent.area() {
                let larger = self.temporary(self.graph[to.value].dtype, doubled);
                from = self.part(&node, suffix, node.op.clone(), doubling(from, larger));
            }
        }
        let op = node.op.clone();
        self.finish(node, op, doubling(from, to));
    }

    /// With no constant weights, each column of the result is a product of elements and a sum.
    pub(super) fn matrix_product(&mut self, node: Node, product: Product) {
        let Product { batch, m, n, k } = product;
        let left = self.port_as(node.inputs[0], Extent::new(1, m, k));
        let column = self.port_as(node.inputs[1], Extent::new(1, 1, k));
        let terms = self.temporary(DType::Int32, left.extent);
        let repeats = batch * n;
        self.part(
            &node,
            "/terms",
            node.op.clone(),
            Job {
                repeats,
                ..binary(Kind::Multiply, left, column, terms)
            },
        );
        let job = Job {
            repeats,
            ..Job::new(
                Kind::ReduceSum,
                terms,
                self.port_as(node.outputs[0], Extent::new(1, m, 1)),
            )
        };
        // The jobs take turns, so the operands are needed to the end.
        let inputs = [terms.value, left.value, column.value][..].into();
        self.push(
            Node {
                op: Op::Reduce(Reduction::Sum),
                inputs,
                ..node
            },
            Some(job),
        );
    }

    /// One step of the sequence, whose jobs repeat for every step and sample.
    pub(super) fn lstm(&mut self, node: Node, layer: Recurrent) {
        let [sequence, result] = [node.inputs[0], node.outputs[0]];
        let cells = Extent::new(1, 1, self.graph[result].last_dim());
        let features = Extent::new(1, 1, self.graph[sequence].last_dim());
        let [hidden, cell] = [13, 14].map(|place| self.port_as(node.inputs[place], cells));
        let first_step = self.steps.len();
        let slice = self.temporary(self.graph[sequence].dtype, features);
        self.part(
            &node,
            "/input",
            Op::Copy(Movement::Slice),
            Job::new(Kind::Copy, self.port_as(sequence, features), slice),
        );
        let map = |this: &mut Self, suffix: &str, job: &dyn Fn(Port) -> Job| {
            let output = this.temporary(DType::Int16, cells);
            this.part(&node, suffix, Op::Map(Func::Mul), job(output))
        };
        let gate = |this: &mut Self, name: &str, place: usize| {
            let [direct, recurrent] =
                [(slice, "input", place), (hidden, "state", place + 4)].map(|(input, source, place)| {
                    let job = Job::new(Kind::Dense, input, this.temporary(DType::Int16, cells));
                    let job = this.with_weights(job, node.inputs[place]);
                    let product = Product {
                        batch: layer.steps,
                        m: layer.batch,
                        n: cells.depth,
                        k: input.extent.depth,
                    };
                    this.part(&node, &format!("/{name}_from_{source}"), Op::contract(product), job)
                });
            map(this, &format!("/{name}"), &|output| Job {
                has_table: true,
                keeps_inputs: true,
                ..binary(Kind::Add, direct, recurrent, output)
            })
        };
        let input_gate = gate(self, "input_gate", 1);
        let forget_gate = gate(self, "forget_gate", 2);
        let cell_gate = gate(self, "cell_gate", 3);
        let fresh = map(self, "/fresh", &|output| {
            binary(Kind::Multiply, cell_gate, input_gate, output)
        });
        let output_gate = gate(self, "output_gate", 4);
        let kept = map(self, "/kept", &|output| {
            binary(Kind::Multiply, cell, forget_gate, output)
        });
        let sum = map(self, "/cell", &|output| binary(Kind::Add, kept, fresh, output));
        let squashed = map(self, "/tanh", &|output| Job {
            has_table: true,
            ..Job::new(Kind::Copy, sum, output)
        });
        let job = binary(Kind::Multiply, squashed, output_gate, self.port_as(result, cells));
        self.finish(node.clone(), Op::Map(Func::Mul), job);

        let repeats = layer.steps * layer.batch;
        for job in self.steps[first_step..].iter_mut().filter_map(|step| step.job.as_mut()) {
            job.repeats = repeats;
        }
        // From the second step on, the sequence and the result are both alive beside the gates.
        if let Some(last) = self.steps.last_mut().filter(|_| repeats > 1) {
            let whole = self.graph.add_value_like(result);
            last.node.inputs.insert(0, whole);
            last.node.inputs.push(sequence);
            last.node.in_place = true;
            self.steps[first_step]
                .before
                .push(node.derive("/buffer", "BUFFER", Op::Control, &[], &[whole]));
        }
    }
}

fn binary(kind: Kind, input: Port, second: Port, output: Port) -> Job {
    Job {
        second_input: Some(second),
        ..Job::new(kind, input, output)
    }
}
