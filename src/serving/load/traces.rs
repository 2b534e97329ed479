//! Logs of requests: a table of our own, and the Azure, BurstGPT and Mooncake traces as they are published.

use jiff::fmt::strtime;
use jiff::tz::Offset;
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::{MOST_REQUESTS, check_lengths};
use crate::error::{Error, ErrorKind, Located, Result, ensure, error};
use crate::files::{Row, Table};
use crate::graph::Guesses;
use crate::serving::request::{Blocks, Request};
use crate::units::show;

/// The columns of a table of requests, each under the names that published traces use.
const PROMPT: &[&str] = &[
    "prompt",
    "prompt_tokens",
    "prompt_len",
    "input_tokens",
    "input_length",
    "contexttokens",
    "request_tokens",
];
const OUTPUT: &[&str] = &[
    "output",
    "output_tokens",
    "output_len",
    "completion_tokens",
    "output_length",
    "generatedtokens",
    BURST_GPT_OUTPUT,
];
const ARRIVAL: &[&str] = &[
    ARRIVAL_SECONDS,
    ARRIVAL_MILLISECONDS,
    "arrival",
    "arrived_at",
    "timestamp",
];
const ARRIVAL_SECONDS: &str = "arrival_seconds";
const ARRIVAL_MILLISECONDS: &str = "arrival_ms";
/// It is 0 for a request that failed.
const BURST_GPT_OUTPUT: &str = "response_tokens";
/// Columns that say nothing about the work.
const IDLE_COLUMNS: &[&str] = &["", "id", "model", "total_tokens", "log_type", "elapsed_time"];
/// Mooncake has one hash for this many tokens.
const HASHED_TOKENS: u64 = 512;
const MOST_HASHES: usize = 1 << 24;
const MOST_SECONDS: f64 = 1e9;
const TIME_HELP: &str = "give seconds, or a date as in 2024-01-31 18:15:46.5";
/// From 1970 that is the year 5138, so a later time is in a smaller unit.
const LATEST_SECONDS: f64 = 1e11;

/// The subject of a guess.
const TIME_UNIT: &str = "arrivals";

#[derive(Default)]
pub struct Trace {
    /// In the order of arrival, from time 0.
    pub requests: Vec<Request>,
    pub blocks: Blocks,
    pub has_times: bool,
    pub guesses: Guesses,
}

impl Trace {
    pub fn parse(text: &str, name: &str) -> Result<Self> {
        let mut trace = match text.trim_start().as_bytes() {
            [b'{', ..] => json_lines(text, name)?,
            [b'[', rest @ ..] if rest.trim_ascii_start().starts_with(b"{") => {
                return Err(error!(
                    "this is one JSON list",
                    help("give one object a line, as `jq -c '.[]'` writes them")
                )
                .at(name));
            }
            _ => table(text, name)?,
        };
        let requests = &mut trace.requests;
        if requests.is_empty() {
            let help = format!("give from 1 to {}", show::grouped(MOST_REQUESTS));
            return Err(error!("the table has 0 requests").with_help(help).at(name));
        }
        requests.sort_by(|a, b| a.sent.total_cmp(&b.sent));
        let start = requests[0].sent;
        requests.iter_mut().for_each(|request| request.sent -= start);
        if requests[requests.len() - 1].sent > MOST_SECONDS {
            return Err(error!(
                "the arrivals span more than 30 years",
                help("give them in seconds, or as dates")
            )
            .at(name));
        }
        Ok(trace)
    }
}

fn check_count(rows: usize) -> Result<()> {
    ensure!(
        rows as u64 <= MOST_REQUESTS,
        "the table has more than {} requests",
        show::grouped(MOST_REQUESTS),
        help("replay a part of it, such as its first lines")
    );
    Ok(())
}

fn table(text: &str, name: &str) -> Result<Trace> {
    let columns = [PROMPT, OUTPUT, ARRIVAL].concat();
    let table =
        Table::parse_start(text, name, &columns, MOST_REQUESTS as usize + 1).map_err(|error| match error.kind() {
            ErrorKind::NoHeader => {
                error.with_help("start the table with its column names: arrival_seconds,prompt,output")
            }
            _ => error,
        })?;
    check_count(table.rows().len()).at(|| name)?;
    let column = |names: &[&'static str]| names.iter().copied().find(|name| table.has(name)).unwrap_or(names[0]);
    let [prompt, output, arrival] = [PROMPT, OUTPUT, ARRIVAL].map(column);
    table.require(&[prompt, output])?;
    let (mut trace, mut failed) = (
        Trace {
            has_times: table.has(arrival),
            ..Trace::default()
        },
        0,
    );
    for row in table.rows() {
        let sent = if trace.has_times {
            arrival_seconds(row, arrival)?
        } else {
            0.0
        };
        let request = Request::new(sent, row.count(prompt)?, row.count(output)?);
        if output == BURST_GPT_OUTPUT && request.output == 0 {
            failed += 1;
            continue;
        }
        check_lengths(&request).map_err(|error| row.blame(error))?;
        trace.requests.push(request);
    }
    let has_unit = [ARRIVAL_SECONDS, ARRIVAL_MILLISECONDS].contains(&arrival) || output == BURST_GPT_OUTPUT;
    if trace.has_times && !has_unit && !table.rows().all(|row| has_date(row, arrival)) {
        let advice = format!("name the column `{ARRIVAL_SECONDS}` or `{ARRIVAL_MILLISECONDS}`");
        trace
            .guesses
            .add(TIME_UNIT, format!("`{arrival}` is taken as seconds; {advice}"));
    }
    if failed > 0 {
        let message = format!(
            "{} with no response are taken to have failed, and are left out",
            show::grouped(failed)
        );
        trace.guesses.add("failed requests", message);
    }
    let is_unread = |column: &&String| {
        ![&[prompt, output, arrival], IDLE_COLUMNS]
            .concat()
            .contains(&column.as_str())
    };
    let unread: Vec<&str> = table.columns().iter().filter(is_unread).map(String::as_str).collect();
    if !unread.is_empty() {
        trace
            .guesses
            .add("requests", format!("these columns are not read: {}", unread.join(", ")));
    }
    Ok(trace)
}

fn has_date(row: Row<'_>, column: &str) -> bool {
    row.get(column).is_some_and(|cell| cell.contains(':'))
}

fn arrival_seconds(row: Row<'_>, column: &str) -> Result<f64> {
    if has_date(row, column) {
        return row.parse(column, date_seconds);
    }
    let number = row.number(column).map_err(|error| error.or_help(TIME_HELP))?;
    let seconds = number / if column == ARRIVAL_MILLISECONDS { 1e3 } else { 1.0 };
    if seconds > LATEST_SECONDS {
        return Err(row.blame(error!(
            "`{column}` lies thousands of years ahead, so its unit must be a smaller one",
            help("give seconds, or milliseconds in a column `{ARRIVAL_MILLISECONDS}`")
        )));
    }
    Ok(seconds)
}

/// Seconds from 1970 to a time such as `2023-11-16 18:15:46.68`, which may end in `Z` or an offset.
fn date_seconds(text: &str) -> Result<f64> {
    let parse = || {
        let (date, time) = text.split_once([' ', 'T'])?;
        let time = time.trim().trim_end_matches('Z').trim_end();
        let format = if time.contains(['+', '-']) {
            "%T%.f %:z"
        } else {
            "%T%.f"
        };
        let (date, time) = (strtime::parse("%F", date).ok()?, strtime::parse(format, time).ok()?);
        let local = date.to_date().ok()?.to_datetime(time.to_time().ok()?);
        let instant = time.offset().unwrap_or(Offset::UTC).to_timestamp(local).ok()?;
        Some(instant.as_duration().as_secs_f64())
    };
    parse().ok_or_else(|| error!("`{text}` is not a time", help("{TIME_HELP}")))
}

#[derive(Deserialize)]
struct MooncakeLine {
    /// In milliseconds.
    timestamp: Option<f64>,
    input_length: u64,
    output_length: u64,
    #[serde(default)]
    hash_ids: Vec<u64>,
}

fn json_lines(text: &str, name: &str) -> Result<Trace> {
    let (mut trace, mut known) = (Trace::default(), FxHashMap::default());
    let mut read = |line: &str| {
        let line: MooncakeLine = serde_json::from_str(line).map_err(|error| {
            let cause = error.to_string().replace(" at line 1 column ", " at column ");
            Error::new(cause).with_help("give one object a line, with `timestamp`, `input_length` and `output_length`")
        })?;
        if trace.requests.is_empty() {
            trace.has_times = line.timestamp.is_some();
        }
        ensure!(
            line.timestamp.is_some() == trace.has_times,
            "only some requests have a `timestamp`",
            help("give one on every line, or on none")
        );
        let mut request = Request::new(
            line.timestamp.unwrap_or(0.0) / 1e3,
            line.input_length,
            line.output_length,
        );
        check_lengths(&request)?;
        ensure!(
            request.sent <= LATEST_SECONDS,
            "`timestamp` lies thousands of years ahead, so its unit must be a smaller one",
            help("give milliseconds")
        );
        ensure!(
            line.hash_ids.len() as u64 <= request.prompt.div_ceil(HASHED_TOKENS),
            "{} hashes are too many for {} tokens",
            line.hash_ids.len(),
            request.prompt,
            help("give one for each {HASHED_TOKENS} tokens")
        );
        for (number, hash) in (1..).zip(line.hash_ids) {
            let (parent, end) = (request.shared, request.prompt.min(number * HASHED_TOKENS));
            request.shared = *known
                .entry((parent, hash, end))
                .or_insert_with(|| trace.blocks.extend(parent, end));
        }
        ensure!(
            known.len() <= MOST_HASHES,
            "the trace has more than 2^24 distinct hashes",
            help("replay a part of it")
        );
        trace.requests.push(request);
        check_count(trace.requests.len())
    };
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (number, line) in (1u64..).zip(lines).filter(|(_, line)| !line.trim().is_empty()) {
        read(line).at(|| format!("{name}, line {number}"))?;
    }
    // With hashes it is one of Mooncake's own.
    if trace.has_times && trace.blocks.is_empty() {
        trace.guesses.add(
            TIME_UNIT,
            "`timestamp` is taken as milliseconds, as in Mooncake's traces",
        );
    }
    Ok(trace)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected values are those of `date -u -d TEXT +%s`.
    #[test]
    fn dates_are_unix_times() {
        for (text, seconds) in [
            ("1970-01-01 00:00:00", 0.0),
            ("2000-03-01T00:00:00Z", 951_868_800.0),
            ("2024-02-29 12:00:00.5", 1_709_208_000.5),
            ("2024-05-10 02:00:00+02:00", 1_715_299_200.0),
            ("2024-5-9 23:00:00 -01:00", 1_715_299_200.0),
            ("2024-05-10 0:00:00.0000000", 1_715_299_200.0),
        ] {
            assert_eq!(date_seconds(text), Ok(seconds), "{text}");
        }
        assert!(
            [
                "10:00:00",
                "2024-13-01 00:00:00",
                "2024-02-31 00:00:00",
                "2023-02-29 00:00:00",
                "2024-01-01 00:nan:00"
            ]
            .iter()
            .all(|text| date_seconds(text).is_err())
        );
    }

    #[test]
    fn a_unit_of_time_is_named_or_guessed_aloud() {
        let read = |text: &str| {
            let trace = Trace::parse(text, "t").ok()?;
            Some((trace.requests[1].sent, trace.guesses.into_vec().len()))
        };
        let table = |column: &str, start: u64| format!("{column},prompt,output\n{start},5,1\n{},5,1", start + 500);
        assert_eq!(read(&table("timestamp", 0)), Some((500.0, 1)));
        assert_eq!(read(&table("arrival_seconds", 0)), Some((500.0, 0)));
        assert_eq!(read(&table("arrival_ms", 1_700_000_000_000)), Some((0.5, 0)));
        assert_eq!(read(&table("timestamp", 1_700_000_000_000)), None);
        let line = |time: u64| format!(r#"{{"timestamp": {time}, "input_length": 5, "output_length": 1}}"#);
        assert_eq!(read(&[0, 500].map(line).join("\n")), Some((0.5, 1)));
        assert_eq!(read(&[1_700_000_000_000_000; 2].map(line).join("\n")), None);
    }

    #[test]
    fn equal_hashes_are_one_block_only_after_equal_ones() {
        let line =
            |hashes| format!(r#"{{"timestamp": 0, "input_length": 1000, "output_length": 1, "hash_ids": {hashes}}}"#);
        let trace = Trace::parse(&["[1, 2]", "[1, 2]", "[3, 2]"].map(line).join("\r\n"), "t").unwrap();
        let [first, same, other] = [0, 1, 2].map(|index| trace.requests[index].shared);
        assert!(first == same && first != other && trace.blocks.end_of(first) == 1000);
    }

    #[test]
    fn a_failed_request_of_burst_gpt_is_left_out() {
        let text = "Timestamp,Model,Request tokens,Response tokens\n5,A,10,0\n7,A,10,3\n";
        assert_eq!(Trace::parse(text, "t").unwrap().requests, [Request::new(0.0, 10, 3)]);
    }

    #[test]
    fn json_lines_may_end_in_any_way_but_are_no_list() {
        let line = r#"{"input_length": 5, "output_length": 1}"#;
        for ending in ["\n", "\r\n", "\r"] {
            assert_eq!(Trace::parse(&[line; 3].join(ending), "t").unwrap().requests.len(), 3);
        }
        let list = Trace::parse(&format!("[\n  {line}\n]"), "t");
        assert!(list.is_err_and(|error| error.cause().contains("JSON list")));
    }

    #[test]
    fn a_trace_is_refused_at_its_limit_and_not_at_its_end() {
        let text = "{\"input_length\":5,\"output_length\":1}\n".repeat(MOST_REQUESTS as usize + 1) + "never read";
        assert!(Trace::parse(&text, "t").is_err_and(|error| error.cause().contains("more than 1,048,576")));
    }

    #[test]
    fn a_malformed_line_is_named() {
        let json = "{\"input_length\": 5, \"output_length\": 1}\n\n{\"input_length\": 5";
        for text in [
            json,
            "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 00:00:00,5,1\n2024-01-01 25:00:00,5,1",
        ] {
            assert!(
                Trace::parse(text, "t").is_err_and(|error| error.place().contains("line 3")),
                "{text}"
            );
        }
    }
}
