//! What a command gives back.

use std::fmt;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use serde::Serialize;

use crate::error::{Error, Result, bail};
use crate::export::into_writer;
use crate::export::page::Page;
use crate::files::Sink;
use crate::{Export, Simulation};

type Draw = Box<dyn Fn() -> String + Send + Sync>;
type DrawPage = Box<dyn Fn() -> Page + Send + Sync>;
type WriteJson = Box<dyn Fn(&mut dyn Write) -> io::Result<()> + Send + Sync>;

/// The result of a command. Each of its forms is made only when it is asked for.
pub struct Response {
    json: WriteJson,
    text: Draw,
    page: Option<DrawPage>,
    simulation: Option<Arc<Simulation>>,
    warnings: Vec<String>,
    summary: Option<String>,
    is_against: bool,
    is_interrupted: bool,
}

impl Response {
    /// The document that `--json` prints.
    pub fn json(&self) -> String {
        let mut bytes = Vec::new();
        self.write_json(&mut bytes).expect("results have only text as keys");
        String::from_utf8(bytes).expect("JSON is UTF-8")
    }

    /// Like [`Self::json`], without holding all of it in memory.
    pub fn write_json(&self, mut out: impl Write) -> io::Result<()> {
        (self.json)(&mut out)?;
        writeln!(out)
    }

    /// What the terminal shows, without its colours.
    pub fn text(&self) -> String {
        anstream::adapter::strip_str(&self.styled_text()).to_string()
    }

    /// What the terminal shows, with ANSI escapes.
    pub fn styled_text(&self) -> String {
        (self.text)()
    }

    /// The page that `--html` writes, if the command has one.
    pub fn page(&self) -> Option<String> {
        self.page.as_ref().map(|draw| draw().document())
    }

    /// That page without its frame. Those `charts` of a run that unroll its step are optional.
    #[cfg(any(test, target_family = "wasm"))]
    pub(crate) fn content(&self, charts: bool) -> Option<Page> {
        match &self.simulation {
            Some(simulation) if !charts => Some(crate::export::page::run_in_brief(simulation.report())),
            _ => self.page.as_ref().map(|draw| draw()),
        }
    }

    /// Settings that look like mistakes.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// A line for people, where the text is a table for programs.
    pub fn summary(&self) -> Option<&str> {
        self.summary.as_deref()
    }

    /// The verdict is against the plan: the command exits with 1.
    pub fn is_against(&self) -> bool {
        self.is_against
    }

    /// A search or a sweep was cancelled, and this is the best so far.
    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted
    }

    /// Writes an export as [`Simulation::export_to`] does. `run` has every kind, and a search or a sweep only its page.
    pub fn export_to(&self, export: Export, name: impl AsRef<Path>, mut out: impl Write) -> Result<()> {
        into_writer(export, &mut out, |sink| self.export_into(export, name.as_ref(), sink))
    }

    pub(super) fn export_into(&self, export: Export, path: &Path, sink: &mut dyn Sink) -> Result<()> {
        match (&self.page, &self.simulation) {
            (Some(draw), _) if export == Export::Html => {
                sink.write(path, &mut |out| out.write_all(draw().document().as_bytes()))
            }
            (_, Some(simulation)) => simulation.export_into(export, path, sink),
            _ => bail!("this result has no such export", help("export a `run` of one plan")),
        }
    }

    pub(super) fn warn_about(&mut self, export: Export, path: &Path) {
        let simulation = self.simulation.as_ref();
        self.warnings
            .extend(simulation.and_then(|simulation| simulation.export_warning(export, path)));
    }
}

/// How commands put one together.
impl Response {
    /// `record` picks the part of `result` that is the JSON, and `view` draws that part.
    pub(super) fn of_part<T: Send + Sync + 'static, R: Serialize + 'static>(
        result: &Arc<T>,
        record: fn(&T) -> &R,
        view: impl Fn(&R) -> String + Send + Sync + 'static,
    ) -> Self {
        let for_json = result.clone();
        let for_text = result.clone();
        Self::new(
            Box::new(move |out| Ok(serde_json::to_writer_pretty(out, record(&for_json))?)),
            Box::new(move || view(record(&for_text))),
        )
    }

    fn new(json: WriteJson, text: Draw) -> Self {
        Self {
            json,
            text,
            page: None,
            simulation: None,
            warnings: Vec::new(),
            summary: None,
            is_against: false,
            is_interrupted: false,
        }
    }

    pub(super) fn of<T: Serialize + Send + Sync + 'static>(
        result: &Arc<T>,
        view: impl Fn(&T) -> String + Send + Sync + 'static,
    ) -> Self {
        Self::of_part(result, |result| result, view)
    }

    /// For a result that borrows from the command's inputs, or is small.
    pub(super) fn ready(record: &impl Serialize, text: String) -> Result<Self> {
        let json = serde_json::to_vec_pretty(record).map_err(Error::new)?;
        Ok(Self::new(
            Box::new(move |out| out.write_all(&json)),
            Box::new(move || text.clone()),
        ))
    }

    pub(super) fn with_page<T: Send + Sync + 'static>(self, result: &Arc<T>, draw: fn(&T) -> Page) -> Self {
        let result = result.clone();
        Self {
            page: Some(Box::new(move || draw(&result))),
            ..self
        }
    }

    /// For a result that is not simply serialized.
    pub(super) fn with_json<T: Send + Sync + 'static>(
        self,
        result: &Arc<T>,
        write: impl Fn(&T, &mut dyn Write) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let result = result.clone();
        Self {
            json: Box::new(move |out| write(&result, out)),
            ..self
        }
    }

    pub(super) fn with_exports(self, simulation: Option<Arc<Simulation>>) -> Self {
        Self { simulation, ..self }
    }

    pub(super) fn with_warnings(mut self, warnings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.warnings.extend(warnings.into_iter().map(Into::into));
        self
    }

    pub(super) fn with_summary(self, summary: Option<String>) -> Self {
        Self { summary, ..self }
    }

    pub(super) fn against_if(self, is_against: bool) -> Self {
        Self { is_against, ..self }
    }

    pub(super) fn interrupted_if(self, is_interrupted: bool) -> Self {
        Self { is_interrupted, ..self }
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Response")
            .field("is_against", &self.is_against)
            .field("warnings", &self.warnings)
            .finish_non_exhaustive()
    }
}
