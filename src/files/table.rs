//! CSV tables as spreadsheets save them: any common separator, any letter case, empty rows, a title above the header.

use std::path::Path;

use super::read_text;
use crate::error::{Error, ErrorKind, Located, Result, bail, ensure, error};
use crate::units::{parse_count, parse_number};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// How far down the header is looked for.
const MOST_TITLE_ROWS: usize = 20;
const MOST_COLUMNS: usize = 1024;

#[derive(Debug, Clone)]
pub struct Table {
    source: String,
    /// Lowercase, with `_` for spaces and hyphens.
    columns: Vec<String>,
    /// The header as it was typed.
    titles: Vec<String>,
    rows: Vec<(u64, Vec<String>)>,
    /// For each column.
    decimal_marks: Vec<char>,
}

#[derive(Debug, Clone, Copy)]
pub struct Row<'a> {
    table: &'a Table,
    line: u64,
    cells: &'a [String],
}

fn column_key(title: &str) -> String {
    title
        .trim()
        .trim_start_matches(['-', '#'])
        .trim()
        .to_lowercase()
        .replace([' ', '-', '\u{a0}'], "_")
}

/// The rows that hold anything, each with its line number.
fn records(text: &str, separator: u8) -> impl Iterator<Item = (u64, Vec<String>)> + '_ {
    csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .from_reader(text.as_bytes())
        .into_records()
        .map_while(|record| record.ok())
        .map(|record| {
            // The reader places a record where the last one ended, before any blank lines.
            let start = record.position().map_or(0, |position| position.byte() as usize);
            let blank = text.bytes().skip(start).take_while(|&byte| byte == b'\n').count() as u64;
            let line = record.position().map_or(0, csv::Position::line) + blank;
            (
                line,
                record
                    .iter()
                    .map(|cell| unquote(cell.trim()).to_owned())
                    .collect::<Vec<_>>(),
            )
        })
        .filter(|(_, cells)| cells.iter().any(|cell| !cell.is_empty()))
}

/// Quotes after a space are not CSV quoting, but people who type `a, "b"` mean them so.
fn unquote(cell: &str) -> &str {
    cell.strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'))
        .filter(|inner| !inner.contains('"'))
        .unwrap_or(cell)
}

/// The mark that a column's own numbers show, as `0.5` does and `2.048` does not; or else the usual one for the
/// separator.
fn decimal_mark<'a>(cells: impl Iterator<Item = &'a String> + Clone, separator: u8) -> char {
    let (usual, other) = if separator == b',' { ('.', ',') } else { (',', '.') };
    let shows = |mark: char| {
        cells
            .clone()
            .filter(|cell| !is_grouped_by(cell, mark))
            .filter_map(|cell| cell.split_once(mark))
            .any(|parts| {
                <[&str; 2]>::from(parts)
                    .iter()
                    .all(|digits| digits.parse::<u64>().is_ok())
            })
    };
    if shows(other) && !shows(usual) { other } else { usual }
}

/// A node or a buffer may be called `total` too, so the numbers have to agree.
fn is_total(cells: &[String], above: &[(u64, Vec<String>)]) -> bool {
    let number = |cell: &String| cell.replace(',', ".").parse::<f64>().ok();
    let sum = |index: usize| {
        above
            .iter()
            .filter_map(|(_, cells)| number(cells.get(index)?))
            .sum::<f64>()
    };
    let mut numbers = cells
        .iter()
        .enumerate()
        .filter_map(|(index, cell)| Some((index, number(cell)?)));
    above.len() > 1
        && ["total", "totals", "grand_total", "sum"].contains(&column_key(&cells[0]).as_str())
        && numbers.all(|(index, number)| (number - sum(index)).abs() <= 1e-6 * number)
}

fn is_grouped_by(text: &str, mark: char) -> bool {
    let mut groups = text.split(mark);
    let first = groups.next().unwrap_or_default();
    text.contains(mark)
        && (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && groups.all(|group| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit()))
}

impl Table {
    /// Reads a table. Its header is the first row with the most of the `expected` column names, of which it must
    /// have one; with none expected, any word counts. [`Self::require`] insists on particular columns.
    pub fn read(path: &Path, expected: &[&str]) -> Result<Self> {
        Self::parse(&read_text(path)?, &path.display().to_string(), expected)
    }

    pub fn parse(text: &str, source: &str, expected: &[&str]) -> Result<Self> {
        Self::parse_start(text, source, expected, usize::MAX)
    }

    /// Stops after `most_rows`, so that a table which is too long can be refused without reading it all.
    pub fn parse_start(text: &str, source: &str, expected: &[&str], most_rows: usize) -> Result<Self> {
        Self::parse_rows(
            &text.replace("\r\n", "\n").replace('\r', "\n"),
            source,
            expected,
            most_rows,
        )
        .at(|| source)
    }

    fn parse_rows(text: &str, source: &str, expected: &[&str], most_rows: usize) -> Result<Self> {
        let expected: Vec<String> = expected.iter().map(|title| column_key(title)).collect();
        let mut best = (0, 0, b',');
        for separator in SEPARATORS {
            for (index, (_, cells)) in records(text, separator).take(MOST_TITLE_ROWS).enumerate() {
                let is_name = |cell: &&String| match expected.is_empty() {
                    true => cell.starts_with(char::is_alphabetic) && !cell.contains([',', ';', '\t', '|', ' ']),
                    false => expected.contains(&column_key(cell)),
                };
                let found = cells.iter().filter(is_name).count();
                if found > best.0 {
                    best = (found, index, separator);
                }
            }
        }
        let (found, header_index, separator) = best;
        let mut rows = records(text, separator).skip(header_index);
        let (Some((_, mut titles)), 1..) = (rows.next(), found) else {
            let error = error!(
                "there is no header row",
                help("start the table with its column names: {}", expected.join(","))
            );
            return Err(error.with_kind(ErrorKind::NoHeader));
        };
        while titles.last().is_some_and(String::is_empty) {
            titles.pop();
        }
        let columns: Vec<String> = titles.iter().map(|title| column_key(title)).collect();
        for (index, column) in columns
            .iter()
            .enumerate()
            .filter(|(_, column)| expected.contains(column))
        {
            ensure!(
                !columns[..index].contains(column),
                "the column `{column}` appears twice",
                help("remove one of them")
            );
        }
        // A repeated header comes from files that were joined end to end.
        let rows: Vec<_> = rows
            .filter(|(_, cells)| !cells.starts_with(&titles))
            .take(most_rows)
            .collect();
        if let Some((line, cells)) = rows
            .iter()
            .find(|(_, cells)| cells.iter().skip(columns.len()).any(|cell| !cell.is_empty()))
        {
            let error = error!(
                "{} cells stand under {} column names",
                cells.len(),
                columns.len(),
                help("quote a cell that holds the separator, and write numbers without commas")
            );
            return Err(error.at(format!("line {line}")));
        }
        if let Some(((line, _), _)) = rows.split_last().filter(|((_, last), above)| is_total(last, above)) {
            return Err(error!("this row holds the totals of the others", help("remove it")).at(format!("line {line}")));
        }
        ensure!(
            columns.len() <= MOST_COLUMNS,
            "the table has more than {MOST_COLUMNS} columns",
            help("keep only those that are needed")
        );
        let mark = |index| {
            decimal_mark(
                rows.iter().filter_map(move |(_, cells)| cells.get::<usize>(index)),
                separator,
            )
        };
        let decimal_marks = (0..columns.len()).map(mark).collect();
        Ok(Self {
            source: source.to_owned(),
            columns,
            titles,
            rows,
            decimal_marks,
        })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// The column names: lowercase, with `_` for spaces and hyphens.
    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    /// The column names as they were typed.
    pub fn titles(&self) -> &[String] {
        &self.titles
    }

    fn place(&self, column: &str) -> Option<usize> {
        self.columns.iter().position(|known| known == column)
    }

    pub fn has(&self, column: &str) -> bool {
        self.place(column).is_some()
    }

    pub fn require(&self, columns: &[&str]) -> Result<()> {
        match columns.iter().find(|column| !self.has(column)) {
            Some(absent) => Err(error!(
                "there is no column `{absent}`",
                help("the table needs {}", columns.join(","))
            )
            .at(&self.source)),
            None => Ok(()),
        }
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = Row<'_>> {
        self.rows.iter().map(|(line, cells)| Row {
            table: self,
            line: *line,
            cells,
        })
    }
}

impl<'a> Row<'a> {
    /// One cell for each column, in order.
    pub fn cells(self) -> impl Iterator<Item = &'a str> {
        (0..self.table.columns.len()).map(move |index| self.cells.get(index).map_or("", String::as_str))
    }

    /// The cell, unless it is empty or the table lacks the column.
    pub fn get(self, column: &str) -> Option<&'a str> {
        self.cells
            .get(self.table.place(column)?)
            .map(String::as_str)
            .filter(|cell| !cell.is_empty())
    }

    /// Says that `error` is about this row.
    pub fn blame(self, error: Error) -> Error {
        error.at(format!("{}, line {}", self.table.source, self.line))
    }

    pub fn parse<T>(self, column: &str, parse: impl FnOnce(&'a str) -> Result<T>) -> Result<T> {
        self.get(column)
            .ok_or_else(|| error!("the cell is empty", help("fill it in, or remove the row")))
            .and_then(parse)
            .map_err(|error| self.blame(error.at(format!("column `{column}`"))))
    }

    pub fn text(self, column: &str) -> Result<&'a str> {
        self.parse(column, Ok)
    }

    /// A whole number. Thousands separators are taken only where they cannot be decimal marks.
    pub fn count(self, column: &str) -> Result<u64> {
        self.parse(column, |cell| parse_count(&self.plain_number(column, cell, true)?))
    }

    pub fn number(self, column: &str) -> Result<f64> {
        self.parse(column, |cell| parse_number(&self.plain_number(column, cell, false)?))
    }

    /// Respells a number from any locale, and refuses one that could be read two ways.
    fn plain_number(self, column: &str, cell: &str, whole: bool) -> Result<String> {
        let digits = cell.replace([' ', '\u{a0}', '\u{202f}', '\''], "");
        // Words are refused, and must be quoted as they were typed. A number has at most a sign, an exponent or a suffix.
        if digits.chars().filter(|next| next.is_alphabetic()).count() > 1 {
            return Ok(cell.to_owned());
        }
        for (thousands, decimal) in [(',', '.'), ('.', ',')] {
            let (integer, fraction) = digits.split_once(decimal).unwrap_or((&digits, ""));
            if !is_grouped_by(integer, thousands) {
                continue;
            }
            let is_local_decimal_mark = self
                .table
                .place(column)
                .is_some_and(|index| self.table.decimal_marks[index] == thousands);
            let is_lone = fraction.is_empty() && integer.matches(thousands).count() == 1;
            match (is_lone, whole, is_local_decimal_mark) {
                (false, ..) | (_, true, false) => return Ok(format!("{}.{fraction}", integer.replace(thousands, ""))),
                (true, false, true) => {}
                _ => bail!(
                    "`{cell}` could have decimals or a thousands separator",
                    help("write it without the separator")
                ),
            }
        }
        Ok(digits.replace(',', "."))
    }
}

/// One line of CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe.
pub fn csv_line<S: AsRef<str>>(cells: impl IntoIterator<Item = S>) -> String {
    let as_text = |cell: S| {
        let cell = cell.as_ref();
        let is_formula = cell.starts_with(['=', '+', '-', '@', '\t', '\r']) && cell.parse::<f64>().is_err();
        format!("{}{}", if is_formula { "'" } else { "" }, super::printable(cell))
    };
    // Cells with the comment mark are quoted too, and some spreadsheets would split at a bare `;`.
    let mut writer = csv::WriterBuilder::new()
        .comment(Some(b';'))
        .buffer_capacity(256)
        .from_writer(Vec::new());
    writer
        .write_record(cells.into_iter().map(as_text))
        .expect("memory takes any record");
    String::from_utf8_lossy(&writer.into_inner().expect("memory takes any record")).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<(u64, f64)>> {
        let table = Table::parse(text, "t.csv", &["size", "seconds"])?;
        table
            .rows()
            .map(|row| Ok((row.count("size")?, row.number("seconds")?)))
            .collect()
    }

    #[test]
    fn untidy_tables_mean_the_same() {
        for text in [
            "size,seconds\n2048,0.5\n",
            "Run 7\n\n Size ; Seconds ;\r\n;;\r\n2.048;0,5;\r\n",
            "SECONDS\tSIZE\r5E-01\t2 048\r",
            "sep=,\nsize,seconds\n\"2,048\", \"0.5\"\nsize,seconds\n",
        ] {
            assert_eq!(read(text), Ok(vec![(2048, 0.5)]), "{text:?}");
        }
    }

    #[test]
    fn other_rows_settle_the_decimal_mark() {
        assert_eq!(
            read("size\tseconds\n1\t12.345\n2\t0.5\n"),
            Ok(vec![(1, 12.345), (2, 0.5)])
        );
        assert!(read("size\tseconds\n1\t12.345\n2\t0,5\n").is_err());
    }

    #[test]
    fn a_row_of_totals_is_refused() {
        let rows = |last| {
            Table::parse(&format!("id,size\na,1\nb,2\n{last}"), "t.csv", &["id"]).map(|table| table.rows().len())
        };
        assert_eq!(rows("Total,3").unwrap_err().place(), "t.csv, line 4");
        assert_eq!(rows("total,4"), Ok(3));
    }

    #[test]
    fn an_ambiguous_cell_is_named() {
        let error = read("size,seconds\n\n1,\"1,250\"\n").unwrap_err();
        assert_eq!(error.place(), "t.csv, line 3, column `seconds`");
        assert!(
            read("size,seconds\n2,048,0.5\n")
                .unwrap_err()
                .cause()
                .contains("3 cells")
        );
    }

    #[test]
    fn words_are_quoted_as_they_were_typed() {
        assert!(
            read("size,seconds\n1,1 Jan 2024\n")
                .unwrap_err()
                .cause()
                .contains("`1 Jan 2024`")
        );
    }

    #[test]
    fn rows_past_the_start_are_not_looked_at() {
        let table = Table::parse_start("size\n1\n\n2\n3,too,wide\n", "t.csv", &["size"], 2).unwrap();
        assert_eq!(table.rows().len(), 2);
    }

    #[test]
    fn formulas_stay_text() {
        assert_eq!(
            csv_line(["=SUM(A1)", "-1.5", "a,\"b\"", "a;=b"]),
            "'=SUM(A1),-1.5,\"a,\"\"b\"\"\",\"a;=b\"\n"
        );
    }
}
