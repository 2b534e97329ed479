//! The building blocks of a page that need no script.

use maud::{Markup, html};

use crate::evidence::Basis;
use crate::files::{command_line, printable};
use crate::report::{Evidence, Guess, guess_lines};
use crate::units::show;

/// A sweep has some for each device. More are folded away.
const MOST_OPEN_WARNINGS: usize = 3;
const MOST_OPEN_GUESSES: usize = 12;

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

/// A message, in which `backticks` mark code.
fn prose(text: &str) -> Markup {
    let text = printable(text);
    html! {
        @if text.matches('`').count().is_multiple_of(2) {
            @for (index, piece) in text.split('`').enumerate() {
                @if index.is_multiple_of(2) { (piece) } @else { code { (piece) } }
            }
        } @else {
            (text)
        }
    }
}

pub fn verdict(is_good: bool, text: &str) -> Markup {
    html! { p.verdict.good[is_good].bad[!is_good] { (printable(text)) } }
}

/// A close call is neither good nor bad.
pub fn doubted_verdict(is_good: bool, is_close: bool, text: &str) -> Markup {
    html! { @if is_close { p.verdict.close { (printable(text)) } } @else { (verdict(is_good, text)) } }
}

/// Whether runs like this one were measured.
pub fn evidence(basis: &Basis) -> Markup {
    let (word, reason) = basis.evidence_words();
    let is_measured = basis.evidence() == Evidence::Measured;
    html! { p.evidence.note.prose.good[is_measured].close[!is_measured] { b { (word) } " " (prose(&reason)) } }
}

pub fn warnings<'a>(warnings: impl IntoIterator<Item = &'a String>) -> Markup {
    let warnings: Vec<&String> = warnings.into_iter().collect();
    html! {
        @if warnings.len() > MOST_OPEN_WARNINGS {
            details.warning {
                summary { (warnings.len()) " warnings" }
                @for warning in warnings { p.prose { (prose(warning)) } }
            }
        } @else {
            @for warning in warnings { p.warning.prose { "Warning: " (prose(warning)) } }
        }
    }
}

/// Settings, as words of the form `name=value`.
pub fn chips(line: &str) -> Markup {
    html! { p.chips { @for word in line.split_whitespace() { span.chip { (printable(word)) } " " } } }
}

pub fn tiles(tiles: impl IntoIterator<Item = Tile>) -> Markup {
    html! {
        div.tiles {
            @for (label, figures) in tiles.into_iter().filter(|(_, figures)| !figures.is_empty()) {
                div.tile {
                    p.label { (label) }
                    @for (value, unit) in figures { p.figure { b { (value) } " " (unit) } }
                }
            }
        }
    }
}

pub fn section(title: &str, lead: &str, content: Markup) -> Markup {
    card(None, title, lead, content)
}

/// A section that `web/src` looks for. It goes by the name of its `part`, whatever its title says.
pub fn part(part: &str, title: &str, lead: &str, content: Markup) -> Markup {
    card(Some(part), title, lead, content)
}

fn card(part: Option<&str>, title: &str, lead: &str, content: Markup) -> Markup {
    html! { section.card data-title=(title) data-part=[part] { h2 { (printable(title)) } (note(lead)) (content) } }
}

pub fn note(text: &str) -> Markup {
    html! { @if !text.is_empty() { p.note.prose { (prose(text)) } } }
}

/// A subject, and what there is to say about it.
pub fn fact(subject: &str, text: &str) -> Markup {
    html! { p.fact { b.subject { (printable(subject)) } " " span.text.prose { (prose(text)) } } }
}

/// A command or a file. A script adds the button that copies it.
pub fn listing(lines: &[String]) -> Markup {
    html! { code.command { (lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")) } }
}

pub fn command(name: &str, args: &[String]) -> Markup {
    listing(&[command_line(name, args)])
}

/// A stacked bar with its legend. `limit` is marked, and is the bar's end unless the parts exceed it. `range` is
/// drawn under the bar, as the interval of its sum.
pub fn bar(segments: impl IntoIterator<Item = Segment>, limit: Option<f64>, range: Option<(f64, f64)>) -> Markup {
    let segments: Vec<Segment> = segments.into_iter().filter(|segment| segment.amount > 0.0).collect();
    let sum: f64 = segments.iter().map(|segment| segment.amount).sum();
    let whole = [limit, range.map(|(_, high)| high)]
        .into_iter()
        .flatten()
        .fold(sum, f64::max);
    let percent = |amount: f64| format!("{:.3}%", amount / whole * 100.0);
    html! {
        div.bar {
            @for Segment { colour, amount, .. } in &segments {
                i style={ "width:" (percent(*amount)) ";background:var(--" (colour) ")" } {}
            }
            @if let Some((low, high)) = range.filter(|(low, high)| low < high) {
                s style={ "left:" (percent(low)) ";width:" (percent(high - low)) } {}
            }
            @if let Some(limit) = limit.filter(|&limit| limit < whole) {
                u style={ "left:" (percent(limit)) } {}
            }
        }
        p.legend {
            @for Segment { colour, name, text, .. } in &segments {
                span { i style={ "background:var(--" (colour) ")" } {} (printable(name)) " " b { (text) } }
            }
        }
    }
}

pub fn guesses<'a>(guesses: impl IntoIterator<Item = &'a Guess>) -> Markup {
    let guesses = guess_lines(guesses);
    let lead = if guesses.is_empty() {
        "Nothing had to be assumed."
    } else {
        "These figures rest on what follows."
    };
    let (open, folded) = guesses.split_at(guesses.len().min(MOST_OPEN_GUESSES));
    let facts = |lines: &[(String, String)]| html! { @for (subject, text) in lines { (fact(subject, text)) } };
    let content = html! {
        (facts(open))
        @if !folded.is_empty() { details { summary { (folded.len()) " more" } (facts(folded)) } }
    };
    part("guesses", "Guesses", lead, content)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::Page;
    use super::super::widgets::{Table, tables};
    use super::*;

    #[test]
    fn markup_in_any_text_stays_text() {
        let name = "</script><!--<img src=x>\"&";
        let mut table = Table::new(name, &[(name, "name")]);
        table.add(json!([name]));
        let content = html! {
            (verdict(true, name))
            (chips(name))
            (section(name, name, fact(name, name)))
            (command("run", &[name.to_owned()]))
            (bar([Segment::bytes("other", name, 1)], None, None))
            (tables(&[table]))
        };
        let page = Page {
            command: "run",
            title: name.to_owned(),
            content,
        }
        .document();
        assert!(!page.contains("<img") && !page.contains("<!--"));
        assert_eq!(page.matches("</script>").count(), 2);
    }

    #[test]
    fn a_colon_in_a_subject_stays_in_the_subject() {
        let mut listed = crate::graph::Guesses::default();
        listed.add("scope: op", "assumed");
        assert!(guesses(&listed.into_vec()).0.contains(&fact("scope: op", "assumed").0));
    }

    #[test]
    fn paired_backticks_mark_code() {
        assert_eq!(
            prose("`<a>` is like `b`").0,
            "<code>&lt;a&gt;</code> is like <code>b</code>"
        );
        assert_eq!(prose("one ` alone").0, "one ` alone");
    }
}
