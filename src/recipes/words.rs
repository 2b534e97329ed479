//! A command line, split as a shell would split it. Nothing in it is run or expanded.

use std::mem::take;
use std::rc::Rc;

use serde_json::Value;

use super::keys::{Keys, Origin, matches};
use super::tools::{self, Tool};
use crate::error::{Result, bail, ensure};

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
    /// The tools that further commands of the script start.
    pub further: Vec<&'static Tool>,
    /// The next command looks like the rest of this one: a value or a variable, and then options.
    pub may_be_cut: bool,
}

/// The tokens that end a command. No word is like them, since words still have their quotes.
const NEWLINE: &str = "\n";
const SEPARATOR: &str = ";";

/// The words of a script as they are written, without its comments, and what ends each command.
fn tokens(script: &str) -> Result<Vec<String>> {
    // What a copy from a web page or from Windows leaves behind.
    let script = script.replace('\u{a0}', " ").replace('\r', "");
    let mut characters = script
        .lines()
        .flat_map(|line| line.trim_end().chars().chain(['\n']))
        .peekable();
    let (mut tokens, mut word, mut quote) = (Vec::new(), String::new(), None);
    // In `$(…)` and in an array, nothing ends the command.
    let mut depth = 0usize;
    while let Some(next) = characters.next() {
        match (quote, next) {
            (Some(_), '\\') if characters.next_if_eq(&'\n').is_some() => word.push(' '),
            (None, '\\') if characters.next_if_eq(&'\n').is_some() => tokens.push(take(&mut word)),
            (None | Some('"'), '\\') => word.extend(std::iter::once(next).chain(characters.next())),
            (None, '#') if word.is_empty() => while characters.next_if(|&next| next != '\n').is_some() {},
            // As in `2>&1` and `&>log`.
            (None, '&') if word.ends_with('>') || characters.peek() == Some(&'>') => word.push(next),
            (None, ' ' | '\t' | '\n' | ';' | '&' | '|') => {
                tokens.push(take(&mut word));
                match next {
                    '\n' if depth == 0 => tokens.push(NEWLINE.to_owned()),
                    ';' | '&' | '|' if depth == 0 => tokens.push(SEPARATOR.to_owned()),
                    _ => {}
                }
            }
            _ => {
                match (quote, next) {
                    (None, '\'' | '"') => quote = Some(next),
                    (Some(open), _) if open == next => quote = None,
                    (None, '(') if depth > 0 || word.ends_with(['$', '=']) => depth += 1,
                    (None, ')') => depth = depth.saturating_sub(1),
                    _ => {}
                }
                word.push(next);
            }
        }
    }
    ensure!(
        quote.is_none() && depth == 0,
        "a {} is not closed",
        if quote.is_some() { "quote" } else { "bracket" },
        help("give the whole command, in one argument")
    );
    tokens.retain(|token| !token.is_empty());
    Ok(tokens)
}

/// The words of each command, without its redirections. Options are often pasted without their backslashes, so a line
/// that starts with a dash goes on with the one before.
fn commands(script: &str) -> Result<Vec<Vec<String>>> {
    ensure!(
        script.len() <= MOST_BYTES,
        "the command is longer than 1 MiB",
        help("give only the line that starts the tool")
    );
    let (mut commands, mut words, mut starts_line) = (Vec::new(), Vec::new(), false);
    let mut tokens = tokens(script)?.into_iter().peekable();
    while let Some(token) = tokens.next() {
        if token == SEPARATOR || (starts_line && token != NEWLINE && !token.starts_with('-')) {
            commands.push(take(&mut words));
        }
        starts_line = token == NEWLINE;
        if token.strip_prefix(['1', '2', '&']).unwrap_or(&token).starts_with('>') {
            tokens.next_if(|target| token.ends_with('>') && target != NEWLINE && target != SEPARATOR);
        } else if token != NEWLINE && token != SEPARATOR {
            let unquoted = shlex::split(&token).into_iter().flatten();
            words.extend(unquoted.map(|word| word.trim_start().to_owned()));
        }
    }
    commands.push(words);
    commands.retain(|words| !words.is_empty());
    ensure!(
        !commands
            .iter()
            .flatten()
            .any(|word| word.starts_with(['–', '—', '“', '‘'])),
        "it has typographic dashes or quotes",
        help("write `--`, and straight quotes")
    );
    Ok(commands)
}

fn is_option(word: &str) -> bool {
    word.starts_with('-') && word.trim_start_matches('-').starts_with(char::is_alphabetic)
}

/// It only sets variables, which later commands then have.
fn is_assignment(words: &[String]) -> bool {
    words[0] == "export" || words[0].contains("=(") || words.iter().all(|word| word.contains('='))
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

/// A script of one's own is told by its options.
fn find_script(words: &[String]) -> Option<(&'static Tool, usize, usize)> {
    let start = words.iter().position(|word| word.ends_with(".py"))?;
    let keys = keys_of(&words[start + 1..], None, &mut Vec::new());
    Some((tools::of_keys(&keys)?, start, start + 1))
}

/// Reads the first command of a script that starts a known program.
pub fn parse(script: &str) -> Result<Line> {
    let commands = commands(script)?;
    let found = commands.iter().enumerate().filter_map(|(index, words)| {
        let known = find_program(words);
        let (tool, start, first_argument) = known.or_else(|| find_script(words))?;
        // A program with no arguments may only be named, as in `which llama-server`.
        let doubt = (first_argument == words.len(), known.is_none());
        Some((doubt, index, tool, start, first_argument))
    });
    let mut found: Vec<_> = found.collect();
    found.sort_by_key(|&(doubt, ..)| doubt);
    let Some((&(_, index, tool, start, first_argument), others)) = found.split_first() else {
        bail!(
            "it starts no program that dryfit knows",
            help(
                "give a line of `vllm serve`, `sglang serve`, `trtllm-serve`, `llama-server`, Megatron's \
                `pretrain_gpt.py`, torchtitan, `axolotl train` or `llamafactory-cli train`"
            )
        );
    };
    let (words, mut variables) = (&commands[index], Vec::new());
    let assignments = commands[..index].iter().filter(|words| is_assignment(words)).flatten();
    let before: Vec<String> = assignments.chain(&words[..start]).cloned().collect();
    let further = others.iter().filter(|&&((is_bare, _), ..)| !is_bare);
    let next = commands.get(index + 1);
    let is_unknown = others.iter().all(|&(_, other, ..)| other != index + 1);
    let is_cut_at = |next: &Vec<String>| {
        let lacks_value = words.last().is_some_and(|last| is_option(last) && !last.contains('='));
        (lacks_value || next[0].starts_with('$')) && next.get(1).is_none_or(|second| is_option(second))
    };
    Ok(Line {
        may_be_cut: is_unknown && next.is_some_and(is_cut_at),
        tool,
        keys: keys_of(&words[first_argument..], tool.operand, &mut variables),
        launcher: keys_of(&before, Some("program"), &mut Vec::new()),
        is_accelerate: before.iter().any(|word| matches("accelerate|*/accelerate", word)),
        variables,
        further: further.map(|&(_, _, tool, ..)| tool).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_is_split_where_a_shell_would_split_it() {
        for (script, wanted) in [
            ("a -t 2; b&c && d | e\nf", "a,-t,2 / b / c / d / e / f"),
            ("a ';' \"x\ny\" \\; '> '", "a,;,x\ny,;,> "),
            ("a \\ \r\n  m\n\n  # -x it's \\\n  -y 1\nb", "a,m,-y,1 / b"),
            ("a > log -t 2 2>&1 &>all >>more &\n-y", "a,-t,2 / -y"),
            ("A=(\n x\n y\n)\na $(b | c) d", "A=(,x,y,) / a,$(b,c),d"),
        ] {
            let split: Vec<String> = commands(script).unwrap().iter().map(|words| words.join(",")).collect();
            assert_eq!(split.join(" / "), wanted, "{script}");
        }
        assert!(commands("a 'b").is_err() && commands("a $(b\nc").is_err());
    }
}
