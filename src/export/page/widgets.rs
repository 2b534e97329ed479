//! The data that scripts draw. `assets/types.d.ts` describes it from their side.

use maud::{Markup, PreEscaped, html};
use serde::Serialize;
use serde_json::{Value, json};

use crate::files::{command_line, printable};
use crate::names::distinct;

/// Something that the script of this name draws from `data`.
pub fn widget(name: &str, data: &impl Serialize) -> Markup {
    let json = serde_json::to_string(data).expect("widgets have only text as keys");
    // A script's text takes no entities. Only a `<` could end the element, or start a comment in it.
    html! { div data-widget=(name) { script type="application/json" { (PreEscaped(json.replace('<', "\\u003c"))) } } }
}

/// The `command` of a row or a dot.
pub fn command_of(name: &str, args: &[String]) -> String {
    printable(&command_line(name, args)).into_owned()
}

/// A column's title, and the name of its format in `formats.js`.
pub type Column<'a> = (&'a str, &'a str);

#[derive(Serialize)]
pub struct Table {
    title: String,
    columns: Value,
    rows: Vec<Value>,
    /// One for each row, or none.
    choices: Vec<Choice>,
}

/// What a row stands for, where rows are alternatives.
#[derive(Serialize)]
struct Choice {
    command: String,
    works: bool,
}

impl Table {
    pub fn new(title: &str, columns: &[Column<'_>]) -> Self {
        Self {
            title: title.to_owned(),
            columns: json!(columns),
            rows: Vec::new(),
            choices: Vec::new(),
        }
    }

    pub fn add(&mut self, cells: Value) {
        self.rows.push(cells);
    }

    /// A row that gives its command when it is chosen, and is dimmed unless it `works`.
    pub fn add_choice(&mut self, cells: Value, command: String, works: bool) {
        self.add(cells);
        self.choices.push(Choice { command, works });
    }
}

/// Tables to switch between.
pub fn tables(tables: &[Table]) -> Markup {
    widget("table", &tables)
}

/// Colours for some names. Too many to tell apart all get one.
pub struct Series<'a>(Vec<(&'static str, &'a String)>);

impl<'a> Series<'a> {
    const COLOURS: [&'static str; 8] = ["blue", "orange", "teal", "violet", "pink", "amber", "sky", "slate"];

    pub fn of(names: impl IntoIterator<Item = &'a String>) -> Self {
        let names = Some(distinct(names)).filter(|names| names.len() <= Self::COLOURS.len());
        Self(Self::COLOURS.into_iter().zip(names.into_iter().flatten()).collect())
    }

    pub fn colour(&self, name: &str) -> &'static str {
        self.0
            .iter()
            .find(|(_, known)| *known == name)
            .map_or(Self::COLOURS[0], |&(colour, _)| colour)
    }

    /// The legend of a plot, with `prefix` before each name.
    pub fn key(&self, prefix: &str) -> Value {
        let entries = self
            .0
            .iter()
            .map(|(colour, name)| json!([colour, format!("{prefix}{name}")]));
        entries.collect()
    }
}
