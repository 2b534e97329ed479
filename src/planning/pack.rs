//! Offsets for a table of buffers, with an arena for each device.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

use crate::error::{Result, ensure, error};
use crate::files::{FORMAT, Row, Table};
use crate::memory::packing::{self, Interval, Strategy};
use crate::runtime::Allocator;
use crate::units::ByteSize;

pub const COLUMNS: [&str; 4] = ["id", "lower", "upper", "size"];
const MOST_BYTES: u64 = 1 << 62;

pub struct Options {
    pub allocator: Allocator,
    pub capacity_bytes: Option<u64>,
    /// At least 1.
    pub alignment: u64,
}

#[derive(Serialize)]
pub struct Plan<'a> {
    pub format: u64,
    pub allocator: Allocator,
    pub fits: bool,
    pub capacity_bytes: Option<u64>,
    /// Of the highest arena.
    pub height_bytes: u64,
    pub lower_bound_bytes: u64,
    pub buffers: Vec<Placed<'a>>,
}

#[derive(Serialize)]
pub struct Placed<'a> {
    pub id: &'a str,
    pub device: Option<&'a str>,
    pub lower: u64,
    pub upper: u64,
    /// Rounded up to the alignment.
    pub size_bytes: u64,
    pub offset_bytes: u64,
}

/// The plan's buffers are in the order of the table's rows.
pub fn pack(
    table: &Table,
    Options {
        allocator,
        capacity_bytes,
        alignment,
    }: Options,
) -> Result<Plan<'_>> {
    let strategy = Strategy::of(allocator)
        .ok_or_else(|| error!("`{allocator}` gives no offsets", help("choose from greedy, best")).at("--allocator"))?;
    let mut buffers = read_buffers(table, alignment)?;
    let lower_bound_bytes = place_by_device(&mut buffers, strategy);
    let height_bytes = buffers
        .iter()
        .map(|buffer| buffer.offset_bytes + buffer.size_bytes)
        .max()
        .unwrap_or(0);
    let fits = capacity_bytes.is_none_or(|capacity| height_bytes <= capacity);
    Ok(Plan {
        format: FORMAT,
        allocator,
        fits,
        capacity_bytes,
        height_bytes,
        lower_bound_bytes,
        buffers,
    })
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
        ensure!(
            is_new,
            "`{id}` is also the id of an earlier row",
            help("give each buffer an id of its own")
        );
        ensure!(
            lower < upper,
            "`{id}` is never alive: upper {upper} is not above lower {lower}",
            help("a buffer that is last used at step n has upper = n + 1")
        );
        total = total.saturating_add(buffer.size_bytes);
        ensure!(
            total < MOST_BYTES,
            "the sizes add up to more than 4 EiB",
            help("check that they are in bytes")
        );
        Ok(())
    };
    let read = |row| {
        let (id, device, lower, upper) = (
            Row::text(row, "id")?,
            row.get("device"),
            row.count("lower")?,
            row.count("upper")?,
        );
        let size_bytes = size(row)?.checked_next_multiple_of(alignment).unwrap_or(u64::MAX);
        let buffer = Placed {
            id,
            device,
            lower,
            upper,
            size_bytes,
            offset_bytes: 0,
        };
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
    buffers
        .iter_mut()
        .for_each(|buffer| arenas.entry(buffer.device).or_default().push(buffer));
    let bounds = arenas.into_values().map(|arena| {
        let intervals: Vec<Interval> = arena
            .iter()
            .map(|buffer| Interval {
                lower: buffer.lower,
                upper: buffer.upper,
                size: buffer.size_bytes,
            })
            .collect();
        let offsets = packing::place(&intervals, strategy);
        arena
            .into_iter()
            .zip(offsets)
            .for_each(|(buffer, offset)| buffer.offset_bytes = offset);
        packing::lower_bound(&intervals)
    });
    bounds.max().unwrap_or(0)
}
