//! `dryfit pack`

use std::path::PathBuf;

use clap::{Arg, ArgMatches, Command, value_parser};

use super::{Answer, flags, view};
use crate::error::{Error, Located, Result, bail};
use crate::files::{Table, csv_line};
use crate::planning::pack::{COLUMNS, Options, Plan, pack};
use crate::runtime::Allocator;
use crate::units::{ByteSize, show};

const HELP: &str = "The table has the columns id,lower,upper,size. A buffer is alive from `lower` up to, \
    but not at, `upper`. With a `device` column, each device has an arena of its own.

Example:
  dryfit pack buffers.csv --capacity 1MiB > offsets.csv";

pub fn define(command: Command) -> Command {
    let option = |name: &'static str, value, help| Arg::new(name).long(name).value_name(value).help(help);
    command
        .args_override_self(true)
        .arg(
            Arg::new("table")
                .value_name("BUFFERS.csv")
                .required(true)
                .value_parser(value_parser!(PathBuf))
                .help("A table of buffers"),
        )
        .arg(option(
            "allocator",
            "greedy|best",
            "greedy (TensorFlow Lite Micro's), or best (a search; the default)",
        ))
        .arg(option(
            "capacity",
            "SIZE",
            "Exit with 1 if the plan is higher than this",
        ))
        .arg(option(
            "alignment",
            "SIZE",
            "Round sizes, and so offsets, up to a multiple of this",
        ))
        .arg(flags::json())
        .after_help(HELP)
}

fn given<T: std::str::FromStr<Err = Error>>(matches: &ArgMatches, flag: &str) -> Result<Option<T>> {
    matches
        .get_one::<String>(flag)
        .map(|text| text.parse())
        .transpose()
        .at(|| format!("--{flag}"))
}

pub fn act(matches: &ArgMatches) -> Result<Answer> {
    let allocator = given(matches, "allocator")?.unwrap_or(Allocator::Best);
    // As everywhere, a capacity of 0 is an unknown one.
    let capacity_bytes = given::<ByteSize>(matches, "capacity")?
        .map(|size| size.0)
        .filter(|&bytes| bytes > 0);
    let alignment = given::<ByteSize>(matches, "alignment")?.map_or(1, |size| size.0.max(1));
    let Some(path) = matches.get_one::<PathBuf>("table") else {
        bail!("name a table of buffers")
    };
    let table = Table::read(path, &COLUMNS)?;
    let plan = pack(
        &table,
        Options {
            allocator,
            capacity_bytes,
            alignment,
        },
    )?;
    view::note(&summary(&plan));
    Ok(Answer::of(matches, &plan, |plan| with_offsets(&table, plan))?.against_if(!plan.fits))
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
