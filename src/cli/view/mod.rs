//! Drawing results in a terminal. Every piece of users' text passes through here, and stays text.

mod comparison;
mod page;
mod progress;
mod report;
mod search;
pub mod serving;
mod sheet;
mod sweep;
mod table;

use std::io::Write;

use anstyle::{AnsiColor, Style};
pub use comparison::{check, diff};
pub use page::Page;
pub use progress::Progress;
pub use report::report;
pub use search::search;
pub use sheet::{Markdown, Sheet};
pub use sweep::sweep;
pub use table::{Align, Table};

use crate::error::Error;
pub use crate::files::command_line;
use crate::files::printable;
pub use crate::names::distinct;

const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
const NOTICE: Style = AnsiColor::Yellow.on_default().bold();

/// The terminal's width within reason; 80 when the output is not a terminal.
fn width() -> usize {
    comfy_table::Table::new()
        .width()
        .filter(|&width| width > 0)
        .map_or(80, |width| usize::from(width).clamp(60, 120))
}

/// A line for people, where stdout is for programs.
pub fn note(text: &str) {
    let _ = writeln!(anstream::stderr(), "{}", printable(text));
}

pub fn warn(warning: &str) {
    let _ = writeln!(anstream::stderr(), "{NOTICE}warning:{NOTICE:#} {}", printable(warning));
}

pub fn complain(error: &Error) {
    let place = if error.place().is_empty() {
        String::new()
    } else {
        format!("{}: ", printable(error.place()))
    };
    let help = error
        .help()
        .map(|help| format!("  {BOLD}help:{BOLD:#} {}\n", printable(help)))
        .unwrap_or_default();
    let _ = write!(
        anstream::stderr(),
        "{BAD}error:{BAD:#} {place}{}\n{help}",
        printable(error.cause())
    );
}
