//! The frame and the building blocks of a page. Every piece of users' text passes through here, and stays text.

use serde_json::{Value, json};

use crate::files::printable;
use crate::names::distinct;
use crate::report::Guess;
use crate::units::show;

const STYLE: &str = include_str!("assets/page.css");
const SCRIPTS: [&str; 7] = [
    include_str!("assets/formats.js"),
    include_str!("assets/base.js"),
    include_str!("assets/table.js"),
    include_str!("assets/plot.js"),
    include_str!("assets/memory.js"),
    include_str!("assets/timeline.js"),
    include_str!("assets/start.js"),
];
/// The browser itself refuses to load anything from outside.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:";

fn escaped(text: &str) -> String {
    printable(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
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

    /// The legend of a plot.
    pub fn key(&self) -> Value {
        json!(self.0)
    }
}

/// A subject's figures, each with its unit. The first is set large.
pub type Tile = (&'static str, Vec<(String, &'static str)>);

/// One part of a stacked bar. `colour` names a variable of the style sheet.
pub struct Segment {
    pub colour: &'static str,
    pub name: String,
    pub text: String,
    pub amount: f64,
}

impl Segment {
    pub fn bytes(colour: &'static str, name: &str, bytes: u64) -> Self {
        Self {
            colour,
            name: name.to_owned(),
            text: show::bytes(bytes),
            amount: bytes as f64,
        }
    }
}

/// A column's title, and the name of its format in `formats.js`.
pub type Column<'a> = (&'a str, &'a str);

/// One of the tables that a table widget switches between.
pub fn table(title: &str, columns: &[Column<'_>], rows: impl IntoIterator<Item = Value>) -> Value {
    json!({ "title": title, "columns": columns, "rows": rows.into_iter().collect::<Vec<_>>() })
}

pub struct Html {
    title: String,
    body: String,
}

impl Html {
    pub fn new(command: &str, title: &str) -> Self {
        let title = escaped(title);
        let body = format!(
            "<header><div><p class=\"brand\"><b>dryfit</b> {command}</p><h1>{title}</h1></div>\
             <button id=\"theme\" type=\"button\">Light / dark</button></header>\n"
        );
        Self { title, body }
    }

    fn element(&mut self, tag: &str, class: &str, text: &str) {
        self.body += &format!("<{tag} class=\"{class}\">{}</{tag}>\n", escaped(text));
    }

    /// A message, in which `backticks` mark code.
    fn prose(&mut self, tag: &str, class: &str, text: &str) {
        let mut markup = escaped(text);
        if markup.matches('`').count().is_multiple_of(2) {
            let tags = ["<code>", "</code>"].into_iter().cycle();
            let mut pieces = markup.split('`');
            let first = pieces.next().unwrap_or_default();
            markup = std::iter::once(first)
                .chain(tags.zip(pieces).flat_map(<[_; 2]>::from))
                .collect();
        }
        self.body += &format!("<{tag} class=\"{class} prose\">{markup}</{tag}>\n");
    }

    fn within(&mut self, tag: &str, class: &str, fill: impl FnOnce(&mut Self)) {
        self.body += &format!("<{tag} class=\"{class}\">\n");
        fill(self);
        self.body += &format!("</{tag}>\n");
    }

    pub fn verdict(&mut self, is_good: bool, text: &str) {
        self.element("p", if is_good { "verdict good" } else { "verdict bad" }, text);
    }

    pub fn warnings<'a>(&mut self, warnings: impl IntoIterator<Item = &'a String>) {
        warnings
            .into_iter()
            .for_each(|warning| self.prose("p", "warning", &format!("Warning: {warning}")));
    }

    /// Settings, as words of the form `name=value`.
    pub fn chips(&mut self, line: &str) {
        self.within("p", "chips", |html| {
            line.split_whitespace()
                .for_each(|word| html.element("span", "chip", word))
        });
    }

    pub fn tiles(&mut self, tiles: impl IntoIterator<Item = Tile>) {
        self.within("div", "tiles", |html| {
            for (label, figures) in tiles.into_iter().filter(|(_, figures)| !figures.is_empty()) {
                html.within("div", "tile", |html| {
                    html.element("p", "label", label);
                    for (value, unit) in figures {
                        html.body += &format!("<p class=\"figure\"><b>{}</b> {unit}</p>\n", escaped(&value));
                    }
                });
            }
        });
    }

    /// Sections side by side, where the window has room.
    pub fn columns(&mut self, fill: impl FnOnce(&mut Self)) {
        self.within("div", "columns", fill);
    }

    /// Likewise for up to three plots within a section.
    pub fn thirds(&mut self, fill: impl FnOnce(&mut Self)) {
        self.within("div", "columns thirds", fill);
    }

    pub fn section(&mut self, title: &str, lead: &str, fill: impl FnOnce(&mut Self)) {
        self.within("section", "card", |html| {
            html.element("h2", "title", title);
            html.note(lead);
            fill(html);
        });
    }

    pub fn note(&mut self, text: &str) {
        if !text.is_empty() {
            self.prose("p", "note", text);
        }
    }

    /// A subject, and what there is to say about it.
    pub fn fact(&mut self, subject: &str, text: &str) {
        self.within("p", "fact", |html| {
            html.element("b", "subject", subject);
            html.prose("span", "text", text);
        });
    }

    pub fn command(&mut self, line: &str) {
        self.element("code", "command", line);
    }

    /// A stacked bar with its legend. `limit` is marked, and is the bar's end unless the parts exceed it.
    pub fn bar(&mut self, segments: impl IntoIterator<Item = Segment>, limit: Option<f64>) {
        let segments: Vec<Segment> = segments.into_iter().filter(|segment| segment.amount > 0.0).collect();
        let whole = segments
            .iter()
            .map(|segment| segment.amount)
            .sum::<f64>()
            .max(limit.unwrap_or(0.0));
        self.within("div", "bar", |html| {
            for Segment { colour, amount, .. } in &segments {
                html.body += &format!(
                    "<i style=\"width:{:.3}%;background:var(--{colour})\"></i>",
                    amount / whole * 100.0
                );
            }
            if let Some(limit) = limit.filter(|&limit| limit < whole) {
                html.body += &format!("<u style=\"left:{:.3}%\"></u>", limit / whole * 100.0);
            }
        });
        self.within("p", "legend", |html| {
            for Segment { colour, name, text, .. } in &segments {
                let (name, text) = (escaped(name), escaped(text));
                html.body += &format!("<span><i style=\"background:var(--{colour})\"></i>{name} <b>{text}</b></span>");
            }
        });
    }

    /// Something that the script of this name draws from `data`.
    pub fn widget(&mut self, name: &str, data: &Value) {
        // Only a `<` could end the element, or start a comment in it.
        let data = data.to_string().replace('<', "\\u003c");
        self.body += &format!("<div data-widget=\"{name}\"><script type=\"application/json\">{data}</script></div>\n");
    }

    pub fn guesses<'a>(&mut self, guesses: impl IntoIterator<Item = &'a Guess>) {
        let guesses = distinct(guesses.into_iter().map(|guess| (&guess.subject, &guess.message)));
        let lead = if guesses.is_empty() {
            "Nothing had to be assumed."
        } else {
            "These figures rest on what follows."
        };
        self.section("Guesses", lead, |html| {
            guesses
                .iter()
                .for_each(|(subject, message)| html.fact(subject, message))
        });
    }

    pub fn finish(self) -> String {
        let (Self { title, body }, script) = (self, SCRIPTS.concat());
        format!(
            "<!doctype html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"{POLICY}\">\n\
             <link rel=\"icon\" href=\"data:,\">\n<title>{title}</title>\n<style>\n{STYLE}</style>\n</head>\n\
             <body>\n<main>\n{body}\
             <noscript><p class=\"warning\">The charts and tables need JavaScript.</p></noscript>\n\
             <footer>Simulated by dryfit {}. These are estimates, not measurements.</footer>\n</main>\n\
             <script>\n\"use strict\";\n{script}</script>\n</body>\n</html>\n",
            env!("CARGO_PKG_VERSION")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_in_any_text_stays_text() {
        let name = "</script><!--<img src=x>\"&";
        let mut html = Html::new("run", name);
        html.verdict(true, name);
        html.chips(name);
        html.section(name, name, |html| html.fact(name, name));
        html.bar(
            [Segment {
                colour: "other",
                name: name.into(),
                text: name.into(),
                amount: 1.0,
            }],
            None,
        );
        html.widget("table", &table(name, &[(name, "name")], [json!([name])]));
        let page = html.finish();
        assert!(!page.contains("<img") && !page.contains("<!--"));
        assert_eq!(page.matches("</script>").count(), 2);
    }

    #[test]
    fn paired_backticks_mark_code() {
        let mut html = Html::new("run", "");
        html.fact("op", "`<a>` is like `b`");
        html.note("one ` alone");
        assert!(
            html.body.contains("><code>&lt;a&gt;</code> is like <code>b</code><") && html.body.contains("one ` alone")
        );
    }
}
