//! Results that are drawn both in a terminal and as Markdown.

use anstyle::Style;

use super::{Align, Page, Table};
use crate::files::printable;

pub trait Sheet: Default {
    fn headline(&mut self, style: Style, text: &str);
    fn bullets(&mut self, items: &[String]);
    fn note(&mut self, text: &str);
    fn table(&mut self, columns: &[(&str, Align)], rows: Vec<Vec<String>>);
    fn finish(self) -> String;
}

impl Sheet for Page {
    fn headline(&mut self, style: Style, text: &str) {
        self.headline(style, text);
    }

    fn bullets(&mut self, items: &[String]) {
        items.iter().for_each(|item| self.bullet(item));
    }

    fn note(&mut self, text: &str) {
        self.note(text);
    }

    fn table(&mut self, columns: &[(&str, Align)], rows: Vec<Vec<String>>) {
        let mut table = Table::new(columns);
        rows.into_iter().for_each(|row| table.row(row));
        self.table(table);
    }

    fn finish(self) -> String {
        self.finish()
    }
}

/// GitHub's flavour, as blocks.
#[derive(Debug, Default)]
pub struct Markdown(Vec<String>);

/// Text that makes no markup, link or mention.
fn escaped(text: &str) -> String {
    let characters: Vec<char> = printable(text).chars().collect();
    let is_in_word = |at: usize| {
        at > 0 && characters[at - 1].is_alphanumeric() && characters.get(at + 1).is_some_and(|c| c.is_alphanumeric())
    };
    let follows = |at: usize, start: &str| {
        let before = characters[..at].iter().rev().map(char::to_ascii_lowercase);
        before.take(start.len()).eq(start.chars().rev())
    };
    let spell = |(at, &character): (usize, &char)| match character {
        '<' => "&lt;".to_owned(),
        '>' => "&gt;".to_owned(),
        '&' => "&amp;".to_owned(),
        '@' | '#' => format!("{character}&#8203;"),
        ':' if characters.get(at + 1) == Some(&'/') => ":&#8203;".to_owned(),
        // GitHub links `www.example.com` and `GH-12` as they stand.
        '.' if follows(at, "www") => "&#8203;.".to_owned(),
        '-' if follows(at, "gh") && characters.get(at + 1).is_some_and(char::is_ascii_digit) => "&#8203;-".to_owned(),
        '_' if is_in_word(at) => "_".to_owned(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' => format!("\\{character}"),
        _ => character.to_string(),
    };
    characters.iter().enumerate().map(spell).collect()
}

impl Sheet for Markdown {
    fn headline(&mut self, _: Style, text: &str) {
        self.0.push(format!("### {}\n", escaped(text)));
    }

    fn bullets(&mut self, items: &[String]) {
        self.0
            .extend((!items.is_empty()).then(|| items.iter().map(|item| format!("- {}\n", escaped(item))).collect()));
    }

    fn note(&mut self, text: &str) {
        self.0.push(format!("{}\n", escaped(text)));
    }

    fn table(&mut self, columns: &[(&str, Align)], rows: Vec<Vec<String>>) {
        let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
        let titles = line(columns.iter().map(|(title, _)| escaped(title)).collect());
        let rule = line(
            columns
                .iter()
                .map(|&(_, align)| (if align == Align::Right { "--:" } else { "---" }).to_owned())
                .collect(),
        );
        let body: String = rows
            .iter()
            .map(|row| line(row.iter().map(|cell| escaped(cell)).collect()))
            .collect();
        self.0.extend((!rows.is_empty()).then(|| titles + &rule + &body));
    }

    fn finish(self) -> String {
        self.0.join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text() {
        assert_eq!(escaped("block_1/fc"), "block_1/fc");
        assert_eq!(
            escaped("WWW.a.com GH-12 w.b gh-x"),
            "WWW&#8203;.a.com GH&#8203;-12 w.b gh-x"
        );
        assert_eq!(
            escaped("<b>|[x](y) _a_ @all\n"),
            "&lt;b&gt;\\|\\[x\\](y) \\_a\\_ @&#8203;all\\\\n"
        );
    }
}
