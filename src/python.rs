//! `dryfit._native`, the extension module under `python/dryfit`. It only hands commands to [`crate::cli`].

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::cli::{self, call::Refusal};
use crate::scenario::Arity;

pyo3::import_exception!(dryfit._errors, InputError);
pyo3::import_exception!(dryfit._errors, UsageError);

/// As much as a main thread has, which the importers' limits on nesting assume.
const STACK_BYTES: usize = 8 << 20;
const BETWEEN_SIGNAL_CHECKS: Duration = Duration::from_millis(50);

/// A command's result, in each of its forms.
#[pyclass(frozen, module = "dryfit._native")]
struct Answer(cli::Answer);

#[pymethods]
impl Answer {
    #[getter]
    fn json(&self) -> Option<&str> {
        self.0.json.as_deref()
    }

    #[getter]
    fn text(&self) -> String {
        anstream::adapter::strip_str(&self.0.text).to_string()
    }

    #[getter]
    fn warnings(&self) -> Vec<String> {
        self.0.warnings.clone()
    }

    #[getter]
    fn is_against(&self) -> bool {
        self.0.is_against
    }

    fn html(&self, py: Python<'_>) -> Option<String> {
        py.detach(|| self.0.page.as_ref().map(|draw| draw()))
    }
}

impl From<Refusal> for PyErr {
    fn from(refusal: Refusal) -> Self {
        let parts = |error: crate::Error| {
            (
                error.cause().to_owned(),
                error.place().to_owned(),
                error.help().map(str::to_owned),
            )
        };
        match refusal {
            Refusal::Usage(error) => UsageError::new_err(parts(error)),
            Refusal::Input(error) => InputError::new_err(parts(error)),
        }
    }
}

/// Runs a command with the flags of a JSON object, without the GIL.
#[pyfunction]
fn call(py: Python<'_>, command: String, model: String, flags: &str) -> PyResult<Answer> {
    let flags = serde_json::from_str(flags).map_err(|error| PyValueError::new_err(error.to_string()))?;
    let failed = |cause: &dyn std::fmt::Display| PyRuntimeError::new_err(format!("dryfit failed: {cause}"));
    // Each call has its own pool, since a global one would have no threads in a forked process.
    let pool = rayon::ThreadPoolBuilder::new()
        .stack_size(STACK_BYTES)
        .panic_handler(drop)
        .build();
    let (pool, (sender, mut receiver)) = (pool.map_err(|error| failed(&error))?, mpsc::channel());
    let has_left = Arc::new(AtomicBool::new(false));
    let watched = has_left.clone();
    pool.spawn(move || drop(sender.send(cli::call::call(&command, &model, &flags, watched))));
    loop {
        let outcome;
        (outcome, receiver) = py.detach(move || (receiver.recv_timeout(BETWEEN_SIGNAL_CHECKS), receiver));
        match outcome {
            Ok(answer) => return Ok(Answer(answer?)),
            Err(RecvTimeoutError::Timeout) => py
                .check_signals()
                .inspect_err(|_| has_left.store(true, Ordering::Relaxed))?,
            Err(RecvTimeoutError::Disconnected) => return Err(failed(&"this is a bug, and stderr has the details")),
        }
    }
}

/// Each keyword of a command: its name, `switch`, `one` or `many`, and its help.
#[pyfunction]
fn keywords(command: &str) -> PyResult<Vec<(String, &'static str, String)>> {
    let kind = |arity| match arity {
        Arity::Switch => "switch",
        Arity::One => "one",
        Arity::Many => "many",
    };
    let keywords = cli::call::keywords(command).map_err(Refusal::Usage)?;
    Ok(keywords
        .into_iter()
        .map(|(name, arity, help)| (name, kind(arity), help))
        .collect())
}

#[pyfunction]
fn main(py: Python<'_>, args: Vec<OsString>) -> u8 {
    py.detach(|| cli::run_command_line(args))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("version", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Answer>()?;
    module.add_function(wrap_pyfunction!(call, module)?)?;
    module.add_function(wrap_pyfunction!(keywords, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
