//! The frame around a page's content, with its styles and scripts.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::files::printable;

const STYLE: &str = include_str!("assets/page.css");
/// `web/bundle.js` takes the same, up to the last.
const SCRIPTS: [&str; 10] = [
    include_str!("assets/formats.js"),
    include_str!("assets/base.js"),
    include_str!("assets/commands.js"),
    include_str!("assets/chart.js"),
    include_str!("assets/view.js"),
    include_str!("assets/table.js"),
    include_str!("assets/plot.js"),
    include_str!("assets/memory.js"),
    include_str!("assets/timeline.js"),
    include_str!("assets/start.js"),
];
/// The browser itself refuses to load anything from outside.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:";

pub struct Page {
    /// The one that it is the result of.
    pub command: &'static str,
    pub title: String,
    pub content: Markup,
}

impl Page {
    /// The whole file.
    pub fn document(self) -> String {
        let title = printable(&self.title);
        let document = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content=(POLICY);
                    link rel="icon" href="data:,";
                    title { (title) }
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    main.stack {
                        header {
                            div {
                                p.brand { b { "dryfit" } " " (self.command) }
                                h1 { (title) }
                            }
                            button #theme type="button" { "Light / dark" }
                        }
                        (self.content)
                        noscript { p.warning { "The charts and tables need JavaScript." } }
                        footer {
                            "Simulated by dryfit " (env!("CARGO_PKG_VERSION")) ". These are estimates, not measurements."
                        }
                    }
                    script {
                        (PreEscaped("\"use strict\";\n"))
                        @for script in SCRIPTS { (PreEscaped(script)) }
                    }
                }
            }
        };
        document.into_string()
    }
}
