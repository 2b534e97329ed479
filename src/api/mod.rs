//! Commands as data: a [`Request`] goes in, and a [`Response`] comes out. The command line and Python both call
//! [`Simulator::respond`], which prints nothing and handles no signals.
//!
//! ```
//! use dryfit::api::{Monitor, Request};
//! use dryfit::{Export, Simulator};
//!
//! let request = Request::new("run", ["llama-3-8b"]).with("cluster", "h100-sxm").with("output", 2);
//! let response = Simulator::new().respond(&request, &Monitor::new())?;
//! assert!(!response.is_against() && response.text().contains("Fits"));
//!
//! let mut trace = Vec::new();
//! response.export_to(Export::Trace, "trace.json", &mut trace)?;
//! assert!(trace.starts_with(b"{"));
//! # Ok::<(), dryfit::Error>(())
//! ```

mod arguments;
mod commands;
mod monitor;
mod parameter;
mod request;
mod response;
pub(crate) mod spellings;
#[cfg(test)]
mod tests;
pub(crate) mod view;

use self::arguments::Arguments;
pub use self::commands::Command;
pub use self::monitor::{Monitor, Progress};
pub use self::parameter::{Parameter, Role};
pub use self::request::Request;
pub use self::response::Response;
use crate::error::{ErrorKind, Result, ensure, error};
use crate::files::FileSet;
use crate::recipes::{Aim, Start};
pub use crate::scenario::Arity;
use crate::scenario::Sources;
use crate::serving::{Options, Service};
use crate::{Scenario, Simulator};

/// The JSON Schema that `dryfit schema NAME` prints. That of `scenario` has the values that each flag of `run` takes.
pub fn schema(name: &str) -> Result<serde_json::Value> {
    let known = crate::export::schema::SCHEMAS.iter();
    let found = known.clone().find(|entry| entry.0.eq_ignore_ascii_case(name));
    let (.., schema) = found.ok_or_else(|| crate::names::unknown("schema", name, known.map(|entry| entry.0)))?;
    Ok(schema())
}

/// What a command works with.
struct Call<'a> {
    simulator: &'a Simulator,
    arguments: &'a Arguments,
    monitor: &'a Monitor,
    outputs: &'a mut FileSet,
}

impl Call<'_> {
    /// The model or scenario file, with the flags of `dryfit run`.
    fn scenario(&self) -> Result<Scenario> {
        let mut scenario =
            Scenario::from_argument(&self.arguments.path("model").to_string_lossy(), &self.simulator.sources)?;
        self.arguments
            .each_setting(Scenario::FLAGS, |flag, text| scenario.settings.set(flag, text))?;
        Ok(scenario)
    }

    /// That scenario and a server's flags, over the recipe that they name.
    fn start(&self, aim: Aim) -> Result<Start> {
        Start::new(self.simulator, &self.scenario()?, &self.server_options()?, aim)
    }

    fn server_options(&self) -> Result<Options> {
        let mut options = Options::default();
        self.arguments
            .each_setting(Service::FLAGS, |flag, text| options.set(flag, text))?;
        Ok(options)
    }

    /// For a command that would pass over a file in memory, and might read another of its name.
    fn refuse_files_in_memory(&self) -> Result<()> {
        ensure!(
            self.simulator.sources.given.files.is_empty(),
            "this command reads only from the file system",
            help("save its files, and give their paths")
        );
        Ok(())
    }
}

impl Simulator {
    /// Runs a command. The files that its flags ask for are written together, or not at all.
    pub fn respond(&self, request: &Request, monitor: &Monitor) -> Result<Response> {
        let command = Command::named(&request.command)?;
        let arguments = Arguments::read(command, request)?;
        let mut outputs = FileSet::open(&arguments.named_files());
        let mut paths = Vec::new();
        for (export, path) in arguments.exports() {
            paths.extend(export.least_files(path)?);
        }
        outputs.check(&paths)?;

        let with_files = (!request.files.is_empty()).then(|| {
            let mut given = self.sources.given.clone();
            given.files.extend(request.files.iter().cloned());
            Self {
                sources: Sources::new(given),
                ..Self::default()
            }
        });
        let mut response = (command.act)(Call {
            simulator: with_files.as_ref().unwrap_or(self),
            arguments: &arguments,
            monitor,
            outputs: &mut outputs,
        })?;
        for (export, path) in arguments.exports() {
            response.export_into(export, path, &mut outputs)?;
            response.warn_about(export, path);
        }
        if monitor.is_cancelled() && !response.is_interrupted() {
            return Err(error!("the command was cancelled").with_kind(ErrorKind::Cancelled));
        }
        outputs.commit()?;
        Ok(response)
    }
}
