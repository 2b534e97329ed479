//! `dryfit diff`

use std::sync::Arc;

use serde::Serialize;

use super::Command;
use super::check::MARKDOWN;
use crate::api::view::{self, Markdown, Page};
use crate::api::{Call, Parameter, Response};
use crate::error::Result;
use crate::planning::diff::{Comparison, Snapshot, Tolerances, compare};
use crate::report::FormatVersion;
use crate::units::Share;

pub const COMMAND: Command = Command {
    name: "diff",
    about: "Compare two saved reports",
    examples: EXAMPLES,
    parameters,
    act,
};

const EXAMPLES: &str = "Example:
  dryfit run model.onnx --cluster l4 --json > before.json
  dryfit run model.onnx --cluster l4 --precision fp16 --json > after.json
  dryfit diff before.json after.json";

#[derive(Serialize)]
struct Document {
    format: FormatVersion,
    #[serde(flatten)]
    comparison: Comparison,
}

fn parameters() -> Vec<Parameter> {
    let file = |name| Parameter::operand(name, name, "What `dryfit run --json` printed, or a baseline");
    vec![
        file("BEFORE"),
        file("AFTER"),
        Parameter::option(
            "tolerance",
            "SHARE",
            "Exit with 1 if time or memory is worse by more than this, as in 5%",
        ),
        MARKDOWN,
    ]
}

fn act(
    Call {
        simulator, arguments, ..
    }: Call<'_>,
) -> Result<Response> {
    let tolerances = arguments
        .parse("tolerance", str::parse)?
        .map(|Share(share)| Tolerances {
            time: share,
            memory: share,
        });
    let [first, second] = ["BEFORE", "AFTER"].map(|name| arguments.path(name));
    let before = Snapshot::read(first, &simulator.sources)?;
    let after = Snapshot::read(second, &simulator.sources)?;
    let mut comparison = compare(&before, &after, tolerances);
    if tolerances.is_some() && before.fits && !after.fits {
        comparison.failures.insert(0, "it no longer fits".to_owned());
    }
    let draw = if arguments.has("markdown") {
        view::diff::<Markdown>
    } else {
        view::diff::<Page>
    };
    let title = format!("From {} to {}", first.display(), second.display());
    let document = Arc::new(Document {
        format: FormatVersion::default(),
        comparison,
    });
    Ok(
        Response::of(&document, move |document| draw(&title, &document.comparison))
            .against_if(!document.comparison.failures.is_empty()),
    )
}
