//! `dryfit refit`

use std::path::{Path, PathBuf};

use super::Command;
use super::calibrate::moved_table;
use crate::api::view::{Align, Page, Table};
use crate::api::{Call, Parameter, Response, Role};
use crate::error::{Result, ensure};
use crate::files::{FORMAT, Sink};
use crate::planning::calibration::refit::{Refit, Score, Verdicts, refit};
use crate::scenario::FlagValue;
use crate::units::show;

const DEFAULT_ROUNDS: u64 = 2;

pub const COMMAND: Command = Command {
    name: "refit",
    about: "Refit dryfit's built-in constants to published runs, with cross-validation",
    examples: "This is for those who work on dryfit. To fit a profile to your own runs, use `calibrate`.\n\n\
        Example:\n  dryfit refit published.csv --into datasets/evidence",
    parameters,
    act,
};

fn parameters() -> Vec<Parameter> {
    vec![
        Parameter::operand(
            "files",
            "FILE",
            "Tables of whole runs, each row with its `runtime` and `source`",
        )
        .repeated(),
        Parameter::option(
            "rounds",
            "N",
            "Rounds of simulating the runs and fitting the values [default: 2]",
        )
        .under("Runtime"),
        Parameter {
            role: Role::Output,
            ..Parameter::option(
                "into",
                "FOLDER",
                "Write values.toml and record.json there, for the next build",
            )
            .under("Output")
        },
    ]
}

#[derive(serde::Serialize)]
struct RefitReport<'a> {
    format: u64,
    #[serde(flatten)]
    found: &'a Refit,
}

fn act(call: Call<'_>) -> Result<Response> {
    call.refuse_files_in_memory()?;
    let Call { arguments, outputs, .. } = call;
    let paths: Vec<PathBuf> = arguments.paths("files").map(Path::to_owned).collect();
    let rounds = arguments
        .texts("rounds")
        .next()
        .map(|text| u64::parse(&text).map_err(|error| error.at("--rounds")));
    let folder = arguments.paths("into").next();
    let targets: Vec<PathBuf> = folder
        .iter()
        .flat_map(|folder| Refit::FILES.map(|name| folder.join(name)))
        .collect();
    outputs.check(&targets)?;
    let found = refit(&paths, rounds.transpose()?.unwrap_or(DEFAULT_ROUNDS))?;
    let uninformed = found.uninformed();
    ensure!(
        uninformed.is_empty() || !targets.iter().any(|path| path.exists()),
        "no run moves `{}`, so writing would lose what earlier runs have taught",
        uninformed.join("`, `"),
        help("give the tables of all sources, remove those values, or write into an empty folder")
    );
    for (path, text) in targets.iter().zip(found.texts()?) {
        outputs.write(path, &mut |out| out.write_all(text.as_bytes()))?;
    }
    let report = RefitReport {
        format: FORMAT,
        found: &found,
    };
    Ok(Response::ready(&report, draw(&found))?.with_warnings(&found.warnings))
}

fn draw(found: &Refit) -> String {
    let mut page = Page::of(moved_table(&found.moved));
    page.table(score_table("Source left out", &found.sources));
    page.table(score_table("Device left out", &found.devices));
    let Verdicts {
        runs,
        wrong,
        sure,
        sure_and_wrong,
    } = found.verdicts;
    page.note(&format!(
        "Of {runs} verdicts, {wrong} are wrong. Of the {sure} that are no close call, {sure_and_wrong} are."
    ));
    page.finish()
}

fn score_table(title: &str, scores: &[Score]) -> Table {
    let figures = ["Runs", "Median", "p90", "Inside"].map(|title| (title, Align::Right));
    let mut table = Table::new(&[&[(title, Align::Left), ("Of", Align::Left)][..], &figures].concat());
    for score in scores {
        let shares = [score.errors.median_error, score.errors.p90_error, score.inside].map(show::percent);
        let kind = format!("{} {}", score.workload, score.quantity);
        table.row(
            [score.name.clone(), kind, score.errors.rows.to_string()]
                .into_iter()
                .chain(shares),
        );
    }
    table
}
