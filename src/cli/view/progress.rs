//! A progress bar on standard error, for work that turns out to be long.

use std::io::{IsTerminal, Write};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::units::show;

const FIRST_DRAW: Duration = Duration::from_millis(500);
const REDRAW: Duration = Duration::from_millis(100);
const BAR_WIDTH: usize = 30;
const CLEAR_LINE: &str = "\r\x1b[2K";

/// Draws only on a terminal, and leaves nothing behind.
pub struct Progress {
    what: &'static str,
    state: Option<Mutex<State>>,
}

struct State {
    done: usize,
    next_draw: Instant,
    is_drawn: bool,
}

impl Progress {
    pub fn new(what: &'static str) -> Self {
        let state = || {
            Mutex::new(State {
                done: 0,
                next_draw: Instant::now() + FIRST_DRAW,
                is_drawn: false,
            })
        };
        Self {
            what,
            state: std::io::stderr().is_terminal().then(state),
        }
    }

    /// Counts one more of `total` as done.
    pub fn advance(&self, total: usize) {
        let Some(state) = &self.state else { return };
        let mut state = state.lock().unwrap_or_else(PoisonError::into_inner);
        state.done += 1;
        if Instant::now() >= state.next_draw {
            (state.next_draw, state.is_drawn) = (Instant::now() + REDRAW, true);
            let bar = "█".repeat(BAR_WIDTH * state.done.min(total) / total.max(1));
            let [done, total] = [state.done, total].map(|count| show::grouped(count as u64));
            let _ = write!(
                std::io::stderr(),
                "{CLEAR_LINE}{bar:·<BAR_WIDTH$} {done} of {total} {}",
                self.what
            );
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self
            .state
            .as_mut()
            .is_some_and(|state| state.get_mut().is_ok_and(|state| state.is_drawn))
        {
            let _ = write!(std::io::stderr(), "{CLEAR_LINE}");
        }
    }
}
