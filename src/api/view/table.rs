//! Tables that fit the terminal: long names lose their middle.

use comfy_table::{CellAlignment, ContentArrangement, LineStyle, TableStyle};

use super::{BOLD, DIM, width};
use crate::files::printable;

const GAP: usize = 2;
const LEAST_NAME_WIDTH: usize = 12;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Align {
    Left,
    Right,
    /// Left, and shortened when the table is too wide. For names in a graph: flags and the catalogue's are never cut.
    Name,
}

#[derive(Debug, Clone)]
pub struct Table {
    aligns: Vec<Align>,
    /// The titles come first.
    rows: Vec<Vec<String>>,
    left_out: usize,
    keeps_names: bool,
}

fn shortened(name: &str, room: usize) -> String {
    let characters: Vec<char> = name.chars().collect();
    if characters.len() <= room {
        return name.to_owned();
    }
    // The end of a name tells more than its start.
    let front = room / 4;
    characters[..front]
        .iter()
        .chain(&['…'])
        .chain(&characters[characters.len() - (room - front - 1)..])
        .collect()
}

impl Table {
    pub fn new(columns: &[(&str, Align)]) -> Self {
        let (titles, aligns) = columns
            .iter()
            .map(|&(title, align)| (printable(title).into_owned(), align))
            .unzip();
        Self {
            aligns,
            rows: vec![titles],
            left_out: 0,
            keeps_names: false,
        }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows
            .push(cells.into_iter().map(|cell| printable(&cell).into_owned()).collect());
    }

    pub fn at_most(mut self, rows: usize) -> Self {
        self.left_out = self.rows.drain((rows + 1).min(self.rows.len())..).count();
        self
    }

    /// For a list that users copy names from.
    pub fn with_whole_names(self) -> Self {
        Self {
            keeps_names: true,
            ..self
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.len() == 1
    }

    /// Takes one character at a time from the widest column of names.
    fn fitted_widths(&self) -> Vec<usize> {
        let widest = |column: usize| {
            self.rows
                .iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0)
                .min(1000)
        };
        let mut widths: Vec<usize> = (0..self.aligns.len()).map(widest).collect();
        let room = width() - GAP * (widths.len() - 1).min(width() / GAP);
        let least = |column: usize| self.rows[0][column].chars().count().max(LEAST_NAME_WIDTH);
        while widths.iter().sum::<usize>() > room {
            let names = (0..widths.len())
                .filter(|&column| self.aligns[column] == Align::Name && widths[column] > least(column));
            let Some(column) = names.max_by_key(|&column| widths[column]) else {
                break;
            };
            widths[column] -= 1;
        }
        widths
    }

    pub fn draw(&self) -> String {
        let widths = self.fitted_widths();
        let fitted = |row: &Vec<String>| -> Vec<String> {
            row.iter()
                .zip(&widths)
                .map(|(cell, &room)| {
                    if self.keeps_names {
                        cell.clone()
                    } else {
                        shortened(cell, room)
                    }
                })
                .collect()
        };
        let mut table = comfy_table::Table::new();
        table.load_style(TableStyle::new().header_separator(LineStyle::none().fill('─')));
        table.set_content_arrangement(ContentArrangement::Disabled);
        table
            .set_header(fitted(&self.rows[0]))
            .add_rows(self.rows[1..].iter().map(fitted));
        for (index, (column, align)) in table.column_iter_mut().zip(&self.aligns).enumerate() {
            column.set_padding((if index == 0 { 0 } else { GAP as u16 }, 0));
            column.set_cell_alignment(if *align == Align::Right {
                CellAlignment::Right
            } else {
                CellAlignment::Left
            });
        }
        let styled = |(index, line): (usize, String)| match index {
            0 => format!("{BOLD}{}{BOLD:#}\n", line.trim_end()),
            1 => format!("{DIM}{}{DIM:#}\n", line.trim_end()),
            _ => format!("{}\n", line.trim_end()),
        };
        let more = (self.left_out > 0).then(|| format!("{DIM}and {} more; --json has all{DIM:#}\n", self.left_out));
        table.lines().enumerate().map(styled).chain(more).collect()
    }
}
