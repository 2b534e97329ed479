//! Function calls, branches and loops. Calls and branches are inlined, and a loop becomes a `Repeat`.

use super::body::TfNode;
use super::frames::LOOP;
use super::lower::{Context, Scope};
use crate::error::{Result, bail, ensure};
use crate::graph::{Attributes, Builder, Loop, Lowered, Node, Op, Tensor, Trip, ValueId, Values};

const CALLS: [&str; 2] = ["PartitionedCall", "StatefulPartitionedCall"];
const BRANCHES: [&str; 4] = ["If", "StatelessIf", "Case", "StatelessCase"];
const LOOPS: [&str; 2] = ["While", "StatelessWhile"];

/// Control edges belong to the graph around a body, so the body's nodes must not inherit them.
fn detached(node: &Node) -> Node {
    Node {
        after: Default::default(),
        ..node.clone()
    }
}

impl Context<'_> {
    pub fn is_call(&self, source: &TfNode) -> bool {
        let op = source.op.as_str();
        CALLS.iter().chain(&BRANCHES).chain(&LOOPS).any(|&known| known == op)
            || op == LOOP
            || self.program.functions.contains_key(op)
    }

    /// Adds nodes, the last of which bears the call's name and gives its results.
    pub fn lower_call(self, builder: &mut Builder, source: &TfNode, node: Node, inputs: &[ValueId]) -> Result<Values> {
        if self.parity {
            // Grappler infers the results' shapes, and prices the call as one op that it does not know.
            let entered = Self { parity: false, ..self };
            let (graph, results) = builder.trial(inputs, |trial, inputs| {
                entered.lower_call(trial, source, detached(&node), inputs)
            })?;
            let outputs = results.iter().map(|&result| Tensor {
                literal: None,
                ..graph[result].tensor.clone()
            });
            return builder.add(node, inputs, Lowered::many(Op::Opaque, outputs));
        }
        let (op, attributes) = (source.op.as_str(), &*source.attributes);
        if op == LOOP {
            self.frame_loop(
                builder,
                Node {
                    op_name: "WhileLoop".into(),
                    ..node
                },
                attributes,
                inputs,
            )
        } else if LOOPS.contains(&op) {
            self.while_loop(builder, node, attributes, inputs)
        } else if BRANCHES.contains(&op) {
            self.branch(builder, node, attributes, inputs)
        } else {
            self.call(
                builder,
                if CALLS.contains(&op) {
                    attributes.need("f", Attributes::text)?
                } else {
                    op
                },
                node,
                inputs,
            )
        }
    }

    /// Lowers a function's body. Returns its results, and the tokens of its effects.
    fn inline(
        self,
        builder: &mut Builder,
        name: &str,
        caller: &Node,
        arguments: &[ValueId],
    ) -> Result<(Values, Values)> {
        let function = self.program.function(name)?;
        builder
            .nested(|builder| Scope::of_call(self, function, caller, arguments)?.evaluate(builder, &function.results))
    }

    fn call(self, builder: &mut Builder, name: &str, mut node: Node, arguments: &[ValueId]) -> Result<Values> {
        let (results, effects) = self.inline(builder, name, &node, arguments)?;
        node.after.extend(effects);
        let outputs = Lowered::many(
            Op::Forward,
            results.iter().map(|&result| builder.tensor(result).clone()),
        );
        builder.add(node, &results, outputs)
    }

    fn branch(
        self,
        builder: &mut Builder,
        mut node: Node,
        attributes: &Attributes,
        inputs: &[ValueId],
    ) -> Result<Values> {
        let Some((&selector, arguments)) = inputs.split_first() else {
            bail!("it has no condition")
        };
        let known = builder.decided(&node.name, selector);
        let (arms, taken) = match attributes.texts("branches") {
            // An index that is out of range picks the last arm.
            Some(arms) => (
                arms.iter().map(String::as_str).collect(),
                known.map(|index| (index as i64 as usize).min(arms.len() - 1)),
            ),
            None => {
                let arms = vec![
                    attributes.need("then_branch", Attributes::text)?,
                    attributes.need("else_branch", Attributes::text)?,
                ];
                (arms, known.map(|holds| usize::from(holds == 0.0)))
            }
        };
        let taken = match taken {
            Some(arm) => arm,
            None => builder.costliest_arm(&node.name, arms.len(), arguments, |trial, arm, arguments| {
                self.inline(trial, arms[arm], &detached(&node), arguments).map(drop)
            })?,
        };
        node.after.push(selector);
        self.call(builder, arms[taken], node, arguments)
    }

    fn while_loop(
        self,
        builder: &mut Builder,
        node: Node,
        attributes: &Attributes,
        inputs: &[ValueId],
    ) -> Result<Values> {
        let (condition, body) = (
            attributes.need("cond", Attributes::text)?,
            attributes.need("body", Attributes::text)?,
        );
        let caller = detached(&node);
        let condition_caller = Node {
            name: compact_str::format_compact!("{}/cond", node.name),
            ..caller.clone()
        };
        // `tf.while_loop` passes its counter first, and then `maximum_iterations`, or -1.
        let is_counted = inputs
            .first()
            .is_some_and(|&counter| builder.tensor(counter).number() == Some(0.0));
        let limit = inputs
            .get(1)
            .and_then(|&limit| builder.tensor(limit).number())
            .filter(|&limit| is_counted && limit > 0.0);
        let spec = Loop {
            carried: inputs,
            captured: &[],
            count: None,
            bound: limit.map(|limit| limit as u64),
        };
        builder.repeat(node, &spec, |builder, state| {
            let verdict = self.inline(builder, condition, &condition_caller, state)?.0;
            ensure!(verdict.len() == 1, "the loop's condition must return one value");
            match builder.tensor(verdict[0]).number().map(|holds| holds != 0.0) {
                Some(false) => Ok(Trip::stopped(state)),
                runs => Ok(Trip {
                    runs,
                    outputs: self.inline(builder, body, &caller, state)?.0.to_vec(),
                }),
            }
        })
    }

    fn frame_loop(
        self,
        builder: &mut Builder,
        node: Node,
        attributes: &Attributes,
        inputs: &[ValueId],
    ) -> Result<Values> {
        let frame = attributes
            .int("loop")
            .and_then(|index| self.loops.get(index as usize))
            .filter(|frame| frame.carried <= inputs.len());
        let Some(frame) = frame else {
            bail!("this op is reserved")
        };
        let ((carried, captured), caller) = (inputs.split_at(frame.carried), detached(&node));
        builder.repeat(
            node,
            &Loop {
                carried,
                captured,
                count: None,
                bound: None,
            },
            |builder, state| {
                let mut scope = Scope::of_call(self, &frame.function, &caller, state)?;
                let verdict = scope.evaluate(builder, &[frame.condition])?.0[0];
                match builder.tensor(verdict).number().map(|holds| holds != 0.0) {
                    Some(false) => Ok(Trip::stopped(&state[..frame.carried])),
                    runs => Ok(Trip {
                        runs,
                        outputs: scope.evaluate(builder, &frame.function.results)?.0.to_vec(),
                    }),
                }
            },
        )
    }
}
