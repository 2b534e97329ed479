//! `dryfit pack`

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use clap::{Arg, ArgMatches, Command, value_parser};
use serde::Serialize;

use super::{Answer, flags, view};
use crate::error::{Error, Located, Result, bail, ensure, error};
use crate::files::{FORMAT, Row, Table, csv_line};
use crate::memory::packing::{self, Interval, Strategy};
use crate::runtime::Allocator;
use crate::units::{ByteSize, show};

const COLUMNS: [&str; 4] = ["id", "lower", "upper", "size"];
const MOST_BYTES: u64 = 1 << 62;

const HELP: &str = "The table has the columns id,lower,upper,size. A buffer is alive from `lower` up to,
but not at, `upper`. With a `device` column, each device has an arena of its own.

Example:
  dryfit pack buffers.csv --capacity 1MiB > offsets.csv";

#[derive(Serialize)]
struct Plan<'a> {
    format: u64,
    allocator: Allocator,
    fits: bool,
    capacity_bytes: Option<u64>,
    /// Of the highest arena.
    height_bytes: u64,
    lower_bound_bytes: u64,
    buffers: Vec<Placed<'a>>,
}

#[derive(Serialize)]
struct Placed<'a> {
    id: &'a str,
    device: Option<&'a str>,
    lower: u64,
    upper: u64,
    /// Rounded up to the alignment.
    size_bytes: u64,
    offset_bytes: u64,
}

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
        .arg(option("allocator", "NAME", "greedy (TensorFlow Lite Micro's), or best (a search; the default)"))
        .arg(option("capacity", "SIZE", "Exit with 1 if the plan is higher than this"))
        .arg(option("alignment", "SIZE", "Round sizes, and so offsets, up to a multiple of this"))
        .arg(flags::json())
        .after_help(HELP)
}

fn given<T: std::str::FromStr<Err = Error>>(matches: &ArgMatches, flag: &str) -> Result<Option<T>> {
    matches.get_one::<String>(flag).map(|text| text.parse()).transpose().at(|| format!("--{flag}"))
}

pub fn act(matches: &ArgMatches) -> Result<Answer> {
    let allocator = given(matches, "allocator")?.unwrap_or(Allocator::Best);
    let strategy = Strategy::of(allocator)
        .ok_or_else(|| error!("`{allocator}` gives no offsets", help("choose from greedy, best")).at("--allocator"))?;
    // As everywhere, a capacity of 0 is an unknown one.
    let capacity_bytes = given::<ByteSize>(matches, "capacity")?.map(|size| size.0).filter(|&bytes| bytes > 0);
    let alignment = given::<ByteSize>(matches, "alignment")?.map_or(1, |size| size.0.max(1));
    let Some(path) = matches.get_one::<PathBuf>("table") else { bail!("name a table of buffers") };
    let table = Table::read(path, &COLUMNS)?;
    let mut buffers = read_buffers(&table, alignment)?;

    let lower_bound_bytes = place_by_device(&mut buffers, strategy);
    let height_bytes = buffers.iter().map(|buffer| buffer.offset_bytes + buffer.size_bytes).max().unwrap_or(0);
    let fits = capacity_bytes.is_none_or(|capacity| height_bytes <= capacity);
    let plan = Plan { format: FORMAT, allocator, fits, capacity_bytes, height_bytes, lower_bound_bytes, buffers };
    view::note(&summary(&plan));
    Ok(Answer::of(matches, &plan, |plan| with_offsets(&table, plan))?.against_if(!fits))
}

fn read_buffers(table: &Table, alignment: u64) -> Result<Vec<Placed<'_>>> {
    table.require(&COLUMNS)?;
    if table.has("alignment") {
        let error = error!(
            "buffers cannot have alignments of their own",
            help("remove the column, and give the strictest with --alignment")
        );
        return Err(error.at(table.source()));
    }
    let (mut seen, mut total) = (HashSet::new(), 0u64);
    let mut check = |buffer: &Placed<'_>, is_new: bool| {
        let Placed { id, lower, upper, .. } = buffer;
        ensure!(is_new, "`{id}` is also the id of an earlier row", help("give each buffer an id of its own"));
        ensure!(
            lower < upper,
            "`{id}` is never alive: upper {upper} is not above lower {lower}",
            help("a buffer that is last used at step n has upper = n + 1")
        );
        total = total.saturating_add(buffer.size_bytes);
        ensure!(total < MOST_BYTES, "the sizes add up to more than 4 EiB", help("check that they are in bytes"));
        Ok(())
    };
    let read = |row| {
        let (id, device, lower, upper) =
            (Row::text(row, "id")?, row.get("device"), row.count("lower")?, row.count("upper")?);
        let size_bytes = size(row)?.checked_next_multiple_of(alignment).unwrap_or(u64::MAX);
        let buffer = Placed { id, device, lower, upper, size_bytes, offset_bytes: 0 };
        check(&buffer, seen.insert((id, device))).map_err(|error| row.blame(error))?;
        Ok(buffer)
    };
    table.rows().map(read).collect()
}

/// A count of bytes, or a size with its unit.
fn size(row: Row<'_>) -> Result<u64> {
    match row.text("size")?.ends_with(['B', 'b']) {
        true => row.parse("size", str::parse).map(|ByteSize(bytes)| bytes),
        false => row.count("size"),
    }
}

/// Fills in the offsets, and returns the largest lower bound.
fn place_by_device(buffers: &mut [Placed<'_>], strategy: Strategy) -> u64 {
    let mut arenas = BTreeMap::<_, Vec<_>>::new();
    buffers.iter_mut().for_each(|buffer| arenas.entry(buffer.device).or_default().push(buffer));
    let bounds = arenas.into_values().map(|arena| {
        let intervals: Vec<Interval> = arena
            .iter()
            .map(|buffer| Interval { lower: buffer.lower, upper: buffer.upper, size: buffer.size_bytes })
            .collect();
        let offsets = packing::place(&intervals, strategy);
        arena.into_iter().zip(offsets).for_each(|(buffer, offset)| buffer.offset_bytes = offset);
        packing::lower_bound(&intervals)
    });
    bounds.max().unwrap_or(0)
}

fn summary(plan: &Plan<'_>) -> String {
    let [height, bound] = [plan.height_bytes, plan.lower_bound_bytes].map(show::grouped);
    let heights = match height == bound {
        true => format!("The plan takes {height} bytes, and none takes less."),
        false => format!("The plan takes {height} bytes; {bound} are alive at once."),
    };
    let Some(capacity) = plan.capacity_bytes else { return heights };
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
    let kept = || table.columns().iter().zip(table.titles()).enumerate().filter(|(_, (column, _))| *column != "offset");
    let titles = kept().map(|(_, (column, title))| if COLUMNS.contains(&column.as_str()) { column } else { title });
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
