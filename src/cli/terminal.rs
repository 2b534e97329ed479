//! Standard output and standard error.

use std::io::{self, BufWriter, Write};
use std::sync::Once;
use std::time::Duration;

use indicatif::{ProgressDrawTarget, ProgressStyle};

use crate::api::view::{BAD, BOLD, NOTICE};
use crate::api::{Monitor, Response};
use crate::error::{Error, Result};
use crate::files::printable;

/// A reader such as `head` may leave early.
fn unless_unread(written: io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::new(error).at("standard output")),
        _ => Ok(()),
    }
}

pub fn print_text(text: &str) -> Result<()> {
    let mut out = anstream::stdout().lock();
    unless_unread(out.write_all(text.as_bytes()).and_then(|()| out.flush()))
}

pub fn print_response(response: &Response, as_json: bool) -> Result<()> {
    for warning in response.warnings() {
        let _ = writeln!(anstream::stderr(), "{NOTICE}warning:{NOTICE:#} {}", printable(warning));
    }
    if let Some(summary) = response.summary() {
        let _ = writeln!(anstream::stderr(), "{}", printable(summary));
    }
    if !as_json {
        return print_text(&response.styled_text());
    }
    let mut out = BufWriter::new(io::stdout().lock());
    unless_unread(response.write_json(&mut out).and_then(|()| out.flush()))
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

/// On standard error if that is a terminal, for work that turns out to be long. It leaves nothing behind.
pub struct ProgressBar(indicatif::ProgressBar);

impl ProgressBar {
    const FIRST_DRAW: Duration = Duration::from_millis(500);
    const TEMPLATE: &str = "{bar:30} {human_pos} of {human_len} {msg}";

    pub fn new() -> Self {
        Self(indicatif::ProgressBar::hidden())
    }

    pub fn attach(&self, monitor: Monitor) -> Monitor {
        let bar = self.0.clone();
        let shown = Once::new();
        monitor.on_progress(move |progress| {
            bar.inc(1);
            if bar.elapsed() >= Self::FIRST_DRAW {
                shown.call_once(|| {
                    let style = ProgressStyle::with_template(Self::TEMPLATE).expect("the template is valid");
                    bar.set_style(style.progress_chars("█·"));
                    bar.set_length(progress.total as u64);
                    bar.set_message(progress.unit);
                    bar.set_draw_target(ProgressDrawTarget::stderr());
                });
            }
        })
    }
}

impl Drop for ProgressBar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
