//! `dryfit._native`, the extension module under `python/dryfit`. It only hands requests to [`crate::api`].

use std::ffi::OsString;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use serde_json::{Map, Value};

use crate::api::{self, Arity, Command, Monitor, Request, Role};
use crate::{Error, ErrorKind, Simulator};

pyo3::import_exception!(dryfit._errors, InputError);
pyo3::import_exception!(dryfit._errors, UsageError);

/// As much as a main thread has, which the importers' limits on nesting assume.
const STACK_BYTES: usize = 8 << 20;
const BETWEEN_SIGNAL_CHECKS: Duration = Duration::from_millis(50);

/// A command's result, in each of its forms.
#[pyclass(frozen, module = "dryfit._native")]
struct Response(api::Response);

#[pymethods]
impl Response {
    #[getter]
    fn json(&self, py: Python<'_>) -> String {
        py.detach(|| self.0.json())
    }

    #[getter]
    fn text(&self, py: Python<'_>) -> String {
        py.detach(|| self.0.text())
    }

    #[getter]
    fn warnings(&self) -> Vec<String> {
        self.0.warnings().to_vec()
    }

    #[getter]
    fn is_against(&self) -> bool {
        self.0.is_against()
    }

    fn html(&self, py: Python<'_>) -> Option<String> {
        py.detach(|| self.0.page())
    }
}

fn exception(error: Error) -> PyErr {
    let parts = (
        error.cause().to_owned(),
        error.place().to_owned(),
        error.help().map(str::to_owned),
    );
    match error.kind() {
        ErrorKind::Usage => UsageError::new_err(parts),
        _ => InputError::new_err(parts),
    }
}

/// Runs a command with the flags of a JSON object, without the GIL.
#[pyfunction]
fn call(py: Python<'_>, command: String, model: String, flags: &str) -> PyResult<Response> {
    let flags: Map<String, Value> =
        serde_json::from_str(flags).map_err(|error| PyValueError::new_err(error.to_string()))?;
    let request = flags
        .into_iter()
        .fold(Request::new(&command, [model]), |request, (flag, value)| {
            request.with(&flag, value)
        });
    let failed = |cause: &dyn std::fmt::Display| PyRuntimeError::new_err(format!("dryfit failed: {cause}"));
    // Each call has its own pool, since a global one would have no threads in a forked process.
    let pool = rayon::ThreadPoolBuilder::new()
        .stack_size(STACK_BYTES)
        .panic_handler(drop)
        .build()
        .map_err(|error| failed(&error))?;
    let (sender, mut receiver) = mpsc::channel();
    let monitor = Monitor::new();
    let watched = monitor.clone();
    // A simulator keeps the files that it has read, and they may change between calls.
    pool.spawn(move || drop(sender.send(Simulator::new().respond(&request, &watched))));
    loop {
        let outcome;
        (outcome, receiver) = py.detach(move || (receiver.recv_timeout(BETWEEN_SIGNAL_CHECKS), receiver));
        match outcome {
            Ok(response) => return response.map(Response).map_err(exception),
            Err(RecvTimeoutError::Timeout) => py.check_signals().inspect_err(|_| monitor.cancel())?,
            Err(RecvTimeoutError::Disconnected) => return Err(failed(&"this is a bug, and stderr has the details")),
        }
    }
}

/// Each keyword of a command: its name, `switch`, `one` or `many`, and its help.
#[pyfunction]
fn keywords(command: &str) -> PyResult<Vec<(String, &'static str, &'static str)>> {
    let kind = |arity| match arity {
        Arity::Switch => "switch",
        Arity::One => "one",
        Arity::Many => "many",
    };
    let parameters = Command::named(command).map_err(exception)?.parameters();
    Ok(parameters
        .iter()
        .filter(|parameter| !matches!(parameter.role, Role::Operand | Role::TextStyle))
        .map(|flag| (flag.name.replace('-', "_"), kind(flag.arity), flag.help))
        .collect())
}

/// Deletes what an interrupted call is still writing, since its thread ends with the interpreter.
#[pyfunction]
fn abandon_writes() {
    crate::files::abandon_writes(|| {});
}

#[pyfunction]
fn main(py: Python<'_>, args: Vec<OsString>) -> u8 {
    py.detach(|| crate::run_command_line(args))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("version", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Response>()?;
    module.add_function(wrap_pyfunction!(call, module)?)?;
    module.add_function(wrap_pyfunction!(keywords, module)?)?;
    module.add_function(wrap_pyfunction!(abandon_writes, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
