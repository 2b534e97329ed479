//! Files as people save them: text in any common encoding, TOML or JSON documents, spreadsheet tables, and writes
//! that lose nothing.

mod destination;
mod document;
mod table;
mod temporary;
mod text;
mod write;

pub use destination::resolve;
pub use document::{
    FORMAT, JSON_HELP, check_format, from_json, from_toml, is_json, parse_document, read_document, tables_after,
};
pub use table::{Row, Table, csv_line};
pub use text::{LEAST_MAPPED_BYTES, command_line, decode, io_error, map, printable, read_text, shell_line};
#[cfg(feature = "cli")]
pub use write::abandon_writes;
pub use write::{FileSet, Fill, Sink};
