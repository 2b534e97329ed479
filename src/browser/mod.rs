//! What the page in `web/` asks of the library, as JSON. It only hands requests to [`crate::api`].

mod question;
#[cfg(test)]
mod tests;
#[cfg(target_family = "wasm")]
mod wasm;

use std::io::{Read, Seek};

use serde::Deserialize;
use serde_json::{Value, json};

use self::question::Question;
use crate::api::{Arity, Command, Monitor, Parameter, Role};
use crate::error::{Error, Located, Result};
use crate::{Scenario, Service, Simulator, import};

/// `web/src/protocol.ts` describes these from the other side.
#[derive(Deserialize)]
#[serde(tag = "ask", rename_all = "lowercase")]
enum Message {
    /// The flags of a command, for a form.
    Flags {
        command: String,
    },
    /// The question that a command line asks.
    Parse {
        line: String,
    },
    /// The command line that asks a question, whether or not it has an answer.
    Line {
        question: Question,
    },
    /// Keeps what is needed of the file that comes with the message.
    Open {
        name: String,
    },
    Answer {
        question: Question,
        depth: Depth,
    },
}

/// How much of a run is worked out. Each takes longer than the one before, and includes it.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Depth {
    Verdict,
    Fixes,
    Charts,
}

/// It keeps its files and its caches from one message to the next.
#[derive(Default)]
struct Engine {
    simulator: Simulator,
}

impl Engine {
    fn reply(&mut self, message: &[u8], file: impl Read + Seek, monitor: &Monitor) -> Value {
        let message = serde_json::from_slice(message).map_err(Error::new);
        let reply = message.and_then(|message| match message {
            Message::Flags { command } => flags(&command),
            Message::Parse { line } => Question::parse(&line).map(|question| json!(question)),
            Message::Line { question } => Ok(question.line().into()),
            Message::Open { name } => self.open(&name, file),
            Message::Answer { question, depth } => self.answer(&question, depth, monitor),
        });
        match reply {
            Ok(value) => json!({ "value": value }),
            Err(error) => json!({ "error": { "place": error.place(), "cause": error.cause(), "help": error.help() } }),
        }
    }

    fn open(&mut self, name: &str, file: impl Read + Seek) -> Result<Value> {
        let bytes = import::without_weights(file, name).at(|| name)?;
        let kept = bytes.len();
        self.simulator = std::mem::take(&mut self.simulator).with_file(name, bytes);
        Ok(json!({ "keptBytes": kept }))
    }

    fn answer(&mut self, question: &Question, depth: Depth, monitor: &Monitor) -> Result<Value> {
        self.simulator.skips_fixes = depth == Depth::Verdict;
        let response = self.simulator.respond(&question.request()?, monitor)?;
        let page = response.content(depth == Depth::Charts);
        Ok(json!({
            "line": question.line(),
            "json": response.json(),
            "title": page.as_ref().map(|page| &page.title),
            "html": page.as_ref().map(|page| &page.content.0),
        }))
    }
}

fn flags(command: &str) -> Result<Value> {
    let describe = |parameter: Parameter| {
        let mut declared = Scenario::FLAGS.iter().chain(Service::FLAGS);
        json!({
            "name": parameter.name,
            "valueName": parameter.value_name,
            "help": parameter.help,
            "heading": parameter.heading,
            "isSwitch": parameter.arity == Arity::Switch,
            "isRepeated": parameter.arity == Arity::Many,
            "schema": declared.find(|flag| flag.name == parameter.name).map(|flag| (flag.schema)()),
        })
    };
    let parameters = Command::named(command)?.parameters().into_iter();
    Ok(parameters
        .filter(|parameter| parameter.role == Role::Setting)
        .map(describe)
        .collect())
}
