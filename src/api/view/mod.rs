//! Drawing results as text for a terminal. Every piece of users' text passes through here, and stays text.

mod comparison;
mod launch;
mod page;
mod report;
mod search;
pub mod serving;
mod sheet;
mod sweep;
mod table;

use anstyle::{AnsiColor, Style};
pub use comparison::{check, diff};
pub use page::Page;
pub use report::report;
pub use search::search;
pub use sheet::{Markdown, Sheet};
pub use sweep::{serving_sweep, sweep};
pub use table::{Align, Table};

pub use crate::files::command_line;

pub const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const NOTICE: Style = AnsiColor::Yellow.on_default().bold();

/// The terminal's width within reason; 80 when the output is not a terminal.
fn width() -> usize {
    comfy_table::Table::new()
        .width()
        .filter(|&width| width > 0)
        .map_or(80, |width| usize::from(width).clamp(60, 120))
}
