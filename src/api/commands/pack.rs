//! `dryfit pack`

use super::Command;
use crate::api::{Call, Parameter, Response};
use crate::error::Result;
use crate::files::{Table, csv_line};
use crate::planning::pack::{COLUMNS, Options, Plan, pack};
use crate::runtime::Allocator;
use crate::units::{ByteSize, show};

pub const COMMAND: Command = Command {
    name: "pack",
    about: "Plan static memory: give each buffer in a table an offset in one arena",
    examples: EXAMPLES,
    parameters,
    act,
};

const EXAMPLES: &str = "The table has the columns id,lower,upper,size. A buffer is alive from `lower` up to, \
    but not at, `upper`. With a `device` column, each device has an arena of its own.

Example:
  dryfit pack buffers.csv --capacity 1MiB > offsets.csv";

fn parameters() -> Vec<Parameter> {
    vec![
        Parameter::operand("table", "BUFFERS.csv", "A table of buffers"),
        Parameter::option(
            "allocator",
            "greedy|best",
            "greedy (TensorFlow Lite Micro's), or best (a search; the default)",
        ),
        Parameter::option("capacity", "SIZE", "Exit with 1 if the arena is larger than this"),
        Parameter::option(
            "alignment",
            "SIZE",
            "Round sizes, and so offsets, up to a multiple of this",
        ),
    ]
}

fn act(
    Call {
        simulator, arguments, ..
    }: Call<'_>,
) -> Result<Response> {
    let bytes = |name| arguments.parse(name, |text| text.parse().map(|ByteSize(bytes)| bytes));
    let options = Options {
        allocator: arguments.parse("allocator", str::parse)?.unwrap_or(Allocator::Best),
        // As everywhere, a capacity of 0 is an unknown one.
        capacity_bytes: bytes("capacity")?.filter(|&bytes| bytes > 0),
        alignment: bytes("alignment")?.unwrap_or(1).max(1),
    };
    let table = simulator.sources.table(arguments.path("table"), &COLUMNS)?;
    let plan = pack(&table, options)?;
    Ok(Response::ready(&plan, with_offsets(&table, &plan))?
        .with_summary(Some(summary(&plan)))
        .against_if(!plan.fits))
}

fn summary(plan: &Plan<'_>) -> String {
    let [height, bound] = [plan.height_bytes, plan.lower_bound_bytes].map(show::grouped);
    let heights = match height == bound {
        true => format!("The plan takes {height} bytes, and none takes less."),
        false => format!("The plan takes {height} bytes; {bound} are alive at once."),
    };
    let Some(capacity) = plan.capacity_bytes else {
        return heights;
    };
    let margin = show::grouped(capacity.abs_diff(plan.height_bytes));
    match plan.allocator {
        _ if plan.fits => format!("{heights} It fits, with {margin} to spare."),
        Allocator::Greedy if plan.lower_bound_bytes <= capacity => {
            format!("{heights} It is {margin} over capacity; try --allocator best.")
        }
        _ => format!("{heights} It is {margin} over capacity."),
    }
}

/// The table, with plain numbers where they were read. Any earlier offsets are replaced.
fn with_offsets(table: &Table, plan: &Plan<'_>) -> String {
    let kept = || {
        table
            .columns()
            .iter()
            .zip(table.titles())
            .enumerate()
            .filter(|(_, (column, _))| *column != "offset")
    };
    let titles = kept().map(|(_, (column, title))| {
        if COLUMNS.contains(&column.as_str()) {
            column
        } else {
            title
        }
    });
    let mut text = csv_line(titles.map(String::as_str).chain(["offset"]));
    for (row, buffer) in table.rows().zip(&plan.buffers) {
        let cells: Vec<&str> = row.cells().collect();
        let cells = kept().map(|(index, (column, _))| match column.as_str() {
            "lower" => buffer.lower.to_string(),
            "upper" => buffer.upper.to_string(),
            "size" => buffer.size_bytes.to_string(),
            _ => cells[index].to_owned(),
        });
        text += &csv_line(cells.chain([buffer.offset_bytes.to_string()]));
    }
    text
}
