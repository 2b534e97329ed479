//! Operators that run other subgraphs. Calls and branches are inlined, and a loop becomes a `Repeat`.

use super::lower::Scope;
use super::model::Options;
use super::stored::Stored;
use crate::error::{Result, bail, ensure};
use crate::graph::{Builder, Loop, Lowered, Node, Op, Trip, ValueId, Values};

impl Scope<'_> {
    pub fn call(&mut self, builder: &mut Builder, node: Node, subgraph: i64, arguments: &[ValueId]) -> Result<Values> {
        let (subgraph, prefix) = (self.context.model.subgraph(subgraph)?, format!("{}/", node.name));
        let results = Scope::run(builder, self.context, self.stored, subgraph, &prefix, arguments)?;
        let outputs = Lowered::many(
            Op::Forward,
            results.iter().map(|&result| builder.tensor(result).clone()),
        );
        builder.add(node, &results, outputs)
    }

    pub fn branch(
        &mut self,
        builder: &mut Builder,
        mut node: Node,
        options: Options<'_>,
        inputs: &[ValueId],
    ) -> Result<Values> {
        let Some((&condition, arguments)) = inputs.split_first() else {
            bail!("it has no condition")
        };
        let (context, arms) = (self.context, [options.int(0)?, options.int(1)?]);
        let subgraphs = [context.model.subgraph(arms[0])?, context.model.subgraph(arms[1])?];
        let taken = match builder.decided(&node.name, condition) {
            Some(holds) => usize::from(holds == 0.0),
            None => builder.costliest_arm(&node.name, arms.len(), arguments, |trial, arm, arguments| {
                Scope::run(trial, context, &mut Stored::default(), subgraphs[arm], "", arguments).map(drop)
            })?,
        };
        node.after.push(condition);
        self.call(builder, node, arms[taken], arguments)
    }

    pub fn while_loop(
        &self,
        builder: &mut Builder,
        node: Node,
        options: Options<'_>,
        inputs: &[ValueId],
    ) -> Result<Values> {
        let context = self.context;
        let (condition, body) = (
            context.model.subgraph(options.int(0)?)?,
            context.model.subgraph(options.int(1)?)?,
        );
        let (test_prefix, prefix) = (format!("{}/cond/", node.name), format!("{}/", node.name));
        builder.repeat(
            node,
            &Loop {
                carried: inputs,
                captured: &[],
                count: None,
                bound: None,
            },
            |builder, state| {
                let mut stored = Stored::default();
                let verdict = Scope::run(builder, context, &mut stored, condition, &test_prefix, state)?;
                ensure!(verdict.len() == 1, "the loop's condition must return one value");
                match builder.tensor(verdict[0]).number().map(|holds| holds != 0.0) {
                    Some(false) => Ok(Trip::stopped(state)),
                    runs => Ok(Trip {
                        runs,
                        outputs: Scope::run(builder, context, &mut stored, body, &prefix, state)?.to_vec(),
                    }),
                }
            },
        )
    }
}
