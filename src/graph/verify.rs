//! The invariants that importers and passes must keep. Debug builds check them after every pass.

use super::Graph;
use crate::error::{Located, Result, ensure};

impl Graph {
    pub fn verify(&self) -> Result<()> {
        let mut produced = self.marking([]);
        for node in self.nodes.iter() {
            let name = &node.name;
            ensure!(
                node.awaited().all(|value| produced[value]),
                "`{name}` reads a value that nothing before it produces"
            );
            for value in node.produced() {
                ensure!(
                    !std::mem::replace(&mut produced[value], true),
                    "`{name}` produces a value a second time"
                );
            }
            if let Some(repeat) = node.repeat() {
                let body = &repeat.body;
                ensure!(
                    body.inputs.len() == node.inputs.len(),
                    "`{name}` and its body differ in their inputs"
                );
                ensure!(
                    repeat.carried <= body.inputs.len().min(body.outputs.len()),
                    "`{name}` carries too many values"
                );
                body.verify().at(|| format!("the body of `{name}`"))?;
            }
        }
        ensure!(
            self.outputs.iter().all(|&value| produced[value]),
            "an output is never produced"
        );
        Ok(())
    }
}
