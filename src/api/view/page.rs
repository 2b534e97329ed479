//! A screen of titles, labelled facts, bars and tables.

use anstyle::{AnsiColor, Style};

use super::{BOLD, DIM, NOTICE, Table, width};
use crate::files::printable;
use crate::report::{Guess, guess_lines};

const LABEL_WIDTH: usize = 12;
const LISTED_GUESSES: usize = 24;
const BAR_WIDTH: usize = 50;
/// Each part of a bar has a fill of its own, so that it reads without colour.
const FILLS: [char; 8] = ['█', '▓', '▒', '░', '#', '=', '+', '~'];
const COLOURS: [AnsiColor; 9] = {
    use AnsiColor::*;
    [Blue, Magenta, Yellow, Cyan, Green, Red, White, White, Red]
};

#[derive(Debug, Default)]
pub struct Page(String);

impl Page {
    pub fn of(table: Table) -> Self {
        let mut page = Self::default();
        page.table(table);
        page
    }

    fn gap(&mut self) {
        if !self.0.is_empty() && !self.0.ends_with("\n\n") {
            self.0.push('\n');
        }
    }

    /// Writes pieces after `lead`, which is `indent` wide, and breaks lines between them.
    fn flow<'a>(&mut self, lead: &str, indent: usize, pieces: impl Iterator<Item = (&'a str, usize)>) {
        let (mut column, room) = (indent, width());
        self.0.push_str(lead);
        for (piece, length) in pieces {
            if column > indent && column + 1 + length > room {
                self.0.push_str(&format!("\n{:indent$}", ""));
                column = indent;
            }
            self.0.push_str(if column > indent { " " } else { "" });
            self.0.push_str(piece);
            column += length + usize::from(column > indent);
        }
        self.0.push('\n');
    }

    fn wrap(&mut self, lead: &str, indent: usize, text: &str) {
        self.flow(
            lead,
            indent,
            printable(text).split(' ').map(|word| (word, word.chars().count())),
        );
    }

    pub fn title(&mut self, text: &str) {
        self.headline(BOLD, text);
        self.gap();
    }

    /// A line that stands out, after a gap.
    pub fn headline(&mut self, style: Style, text: &str) {
        self.gap();
        self.wrap(&style.to_string(), 0, text);
        self.0.insert_str(self.0.len() - 1, &format!("{style:#}"));
    }

    pub fn heading(&mut self, text: &str) {
        self.headline(BOLD, text);
    }

    /// A labelled line; nothing if the text is empty.
    pub fn fact(&mut self, label: &str, text: &str) {
        if !text.is_empty() {
            self.wrap(&format!("{BOLD}{label:LABEL_WIDTH$}{BOLD:#}"), LABEL_WIDTH, text);
        }
    }

    pub fn note(&mut self, text: &str) {
        self.headline(DIM, text);
    }

    pub fn bullet(&mut self, text: &str) {
        self.wrap("- ", 2, text);
    }

    /// A command to copy, which is never broken across lines.
    pub fn command(&mut self, text: &str) {
        self.0.push_str(&format!("  {}\n", printable(text)));
    }

    /// A stacked bar with its legend. Each part has a label and an amount; `limit` is marked, or is the bar's end.
    pub fn bar(&mut self, parts: &[(String, f64)], limit: Option<f64>) {
        let total: f64 = parts.iter().map(|(_, amount)| amount).sum();
        let cell_of = |amount: f64| (amount / total.max(limit.unwrap_or(0.0)) * BAR_WIDTH as f64).round() as usize;
        let (mut cells, mut legend, mut reached) = (Vec::new(), Vec::new(), 0.0);
        for (((label, amount), colour), fill) in parts
            .iter()
            .zip(COLOURS)
            .filter(|((_, amount), _)| *amount > 0.0)
            .zip(FILLS)
        {
            let style = colour.on_default();
            reached += amount;
            cells.resize(cell_of(reached), format!("{style}{fill}{style:#}"));
            legend.push((format!("{style}{fill}{style:#} {label} "), label.chars().count() + 3));
        }
        if legend.is_empty() {
            return;
        }
        cells.resize(BAR_WIDTH, format!("{DIM}·{DIM:#}"));
        if let Some(limit) = limit {
            cells.insert(cell_of(limit), format!("{BOLD}|{BOLD:#}"));
        }
        let margin = " ".repeat(LABEL_WIDTH);
        self.0.push_str(&format!("{margin}{}\n", cells.concat()));
        self.flow(
            &margin,
            LABEL_WIDTH,
            legend.iter().map(|(text, length)| (text.as_str(), *length)),
        );
    }

    pub fn table(&mut self, table: Table) {
        if !table.is_empty() {
            self.gap();
            self.0.push_str(&table.draw());
        }
    }

    pub fn guesses<'a>(&mut self, guesses: impl IntoIterator<Item = &'a Guess>) {
        let lines = guess_lines(guesses);
        if !lines.is_empty() {
            self.headline(NOTICE, "Guesses");
        }
        for (subject, text) in lines.iter().take(LISTED_GUESSES) {
            self.bullet(&format!("{subject}: {text}"));
        }
        if lines.len() > LISTED_GUESSES {
            self.note(&format!("--json has {} more.", lines.len() - LISTED_GUESSES));
        }
    }

    pub fn finish(self) -> String {
        self.0.lines().flat_map(|line| [line.trim_end(), "\n"]).collect()
    }
}
