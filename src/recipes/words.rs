//! A command line, split as a shell would split it. Nothing in it is run or expanded.

use std::rc::Rc;

use serde_json::Value;

use super::keys::{Keys, Origin, matches};
use super::tools::{self, Tool};
use crate::error::{Result, bail, ensure, error};

pub const PLACE: &str = "--from-command";
const MOST_BYTES: usize = 1 << 20;
/// Options that take no value, so that the word after one is an operand.
const SWITCHES: &str = "enable_*|disable_*|no_*|use_*|trust_remote_code|enforce_eager|multi_gpu|standalone";
/// Words that are no option's value: variables that hold options, and a subcommand of torchtitan.
const NO_VALUES: &str = "$*ARGS*|$*OPT*|$*[@]*|$@|activation*checkpoint:*";
/// Options whose value is never taken for an option, even if it starts with a dash.
const SECRETS: &str = "*api_key|*_token|hft|*password|*secret";

pub struct Line {
    pub tool: &'static Tool,
    pub keys: Keys,
    /// The variables and the options before the program, as of `torchrun` or `accelerate launch`.
    pub launcher: Keys,
    pub is_accelerate: bool,
    /// Shell variables that stand where options may.
    pub variables: Vec<String>,
}

fn split(line: &str) -> Result<Vec<String>> {
    ensure!(
        line.len() <= MOST_BYTES,
        "the command is longer than 1 MiB",
        help("give only the line that starts the tool")
    );
    // What a copy from a web page or from Windows leaves behind.
    let line = line.replace('\u{a0}', " ").replace('\r', "");
    let lines: Vec<&str> = line.lines().map(str::trim_end).collect();
    let words = shlex::split(&lines.join("\n").replace("\\\n", " "));
    let words =
        words.ok_or_else(|| error!("a quote is not closed", help("give the whole command, in one argument")))?;
    ensure!(
        !words.iter().any(|word| word.starts_with(['–', '—', '“', '‘'])),
        "it has typographic dashes or quotes",
        help("write `--`, and straight quotes")
    );
    Ok(words.into_iter().map(|word| word.trim_start().to_owned()).collect())
}

fn is_option(word: &str) -> bool {
    word.starts_with('-') && word.trim_start_matches('-').starts_with(char::is_alphabetic)
}

fn ends_command(word: &str) -> bool {
    let word = word.trim_start_matches(['1', '2']);
    word.starts_with(['>', '&', ';']) || ["|", "||", "|&"].contains(&word)
}

/// The tool, where its program starts, and where its arguments do.
fn find_program(words: &[String]) -> Option<(&'static Tool, usize, usize)> {
    (0..words.len()).find_map(|start| {
        let programs = tools::ALL
            .iter()
            .flat_map(|&tool| tool.programs.split('|').map(move |program| (tool, program)));
        programs.into_iter().find_map(|(tool, program)| {
            let (first, verb) = program
                .split_once(' ')
                .map_or((program, None), |(first, verb)| (first, Some(verb)));
            let word = words[start].trim_end_matches(".exe");
            let is_it = !word.contains('=') && matches(&format!("{first}|*/{first}|*\\{first}"), word);
            let has_verb = verb.is_none_or(|verb| words.get(start + 1).is_some_and(|next| next == verb));
            (is_it && has_verb).then_some((tool, start, start + 1 + usize::from(verb.is_some())))
        })
    })
}

fn typed(text: &str) -> Value {
    let json = text.starts_with(['{', '[']).then(|| serde_json::from_str(text).ok());
    json.flatten().unwrap_or_else(|| text.into())
}

/// The first operand is the key `operand`, and `NAME=VALUE` is a key too. Without operands, an option takes a list.
fn keys_of(words: &[String], operand: Option<&str>, variables: &mut Vec<String>) -> Keys {
    let origin = Rc::new(Origin {
        name: PLACE.to_owned(),
        text: None,
    });
    // An option with the same meaning wins, since the operand may then be a further value of some other option.
    let (mut keys, mut with_operand) = (Keys::default(), Keys::default());
    let mut words = words
        .iter()
        .map(String::as_str)
        .filter(|word| !word.is_empty())
        .peekable();
    while let Some(word) = words.next() {
        let is_name = |name: &str| {
            name.chars()
                .all(|next| next.is_ascii_alphanumeric() || "-_.".contains(next))
        };
        if let Some((name, value)) = word.split_once('=').filter(|(name, _)| is_name(name)) {
            keys.add(&origin, name, typed(value));
        } else if is_option(word) {
            let name = word.trim_start_matches('-').replace('-', "_");
            let is_value = |next: &&str| match () {
                () if matches(SECRETS, &name) => !next.starts_with("--"),
                () if operand.is_some() && matches(SWITCHES, &name) => matches("true|false|True|False", next),
                () => !is_option(next) && !matches(NO_VALUES, next),
            };
            let mut values: Vec<Value> = words.next_if(is_value).map(typed).into_iter().collect();
            while let Some(next) =
                words.next_if(|next| operand.is_none() && !is_option(next) && !next.contains(['$', ':']))
            {
                values.push(next.into());
            }
            // There may be several keys, of which one with `=` would pass for a name.
            while words.next_if(|next| name == "api_key" && !is_option(next)).is_some() {}
            let value = if values.len() > 1 {
                Some(values.into())
            } else {
                values.pop()
            };
            keys.add(&origin, word, value.unwrap_or(true.into()));
        } else if let Some(name) = operand.filter(|_| with_operand.origin().is_none()) {
            with_operand.add(&origin, name, word.into());
        } else if let Some(rest) = word.strip_prefix('$') {
            let name = rest.trim_start_matches('{').chars();
            variables.push(
                name.take_while(|&next| next.is_ascii_uppercase() || next == '_')
                    .collect(),
            );
        } else if let Some((section, choice)) = word.split_once(':').filter(|(name, _)| name.starts_with("activation"))
        {
            // A subcommand of torchtitan.
            keys.add(&origin, &format!("{section}.mode"), choice.into());
        }
    }
    with_operand.extend(keys);
    with_operand
}

pub fn parse(line: &str) -> Result<Line> {
    let words = split(line)?;
    let arguments = |from: usize| {
        let count = words[from..].iter().take_while(|word| !ends_command(word)).count();
        &words[from..from + count]
    };
    // A script of one's own is told by its options.
    let by_options = || {
        let start = words.iter().position(|word| word.ends_with(".py"))?;
        let keys = keys_of(arguments(start + 1), None, &mut Vec::new());
        Some((tools::of_keys(&keys)?, start, start + 1))
    };
    let Some((tool, start, first_argument)) = find_program(&words).or_else(by_options) else {
        bail!(
            "it starts no program that dryfit knows",
            help(
                "give a line of `vllm serve`, `sglang serve`, `trtllm-serve`, `llama-server`, Megatron's \
                `pretrain_gpt.py`, torchtitan, `axolotl train` or `llamafactory-cli train`"
            )
        );
    };
    let (before, mut variables) = (&words[..start], Vec::new());
    Ok(Line {
        tool,
        keys: keys_of(arguments(first_argument), tool.operand, &mut variables),
        launcher: keys_of(before, Some("program"), &mut Vec::new()),
        is_accelerate: before.iter().any(|word| matches("accelerate|*/accelerate", word)),
        variables,
    })
}
