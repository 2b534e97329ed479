//! Between clap and the API: parameters become arguments, and matches a request.

use std::path::PathBuf;

use clap::error::{ContextKind, ContextValue};
use clap::{Arg, ArgAction, ArgMatches, Command, ValueHint, value_parser};

use crate::api::{self, Arity, Parameter, Request, Role};

pub const JSON: &str = "json";

/// Our flags, with what other tools call them.
const OTHER_NAMES: &[(&str, &str)] = &[
    (
        "tp",
        "tensor-parallel tensor-parallel-size tensor-model-parallel-size tp-size",
    ),
    (
        "pp",
        "pipeline-parallel pipeline-parallel-size pipeline-model-parallel-size pp-size",
    ),
    ("cp", "context-parallel context-parallel-size"),
    (
        "ep",
        "expert-parallel expert-parallel-size expert-model-parallel-size ep-size enable-expert-parallel",
    ),
    ("zero", "fsdp deepspeed zero-stage"),
    (
        "recompute",
        "gradient-checkpointing activation-checkpointing checkpointing",
    ),
    ("batch", "micro-batch micro-batch-size per-device-train-batch-size"),
    ("global-batch", "gradient-accumulation-steps grad-accum"),
    (
        "seq",
        "seq-length seq-len context context-length ctx-size max-seq-length",
    ),
    ("prompt", "input-len input-length isl"),
    ("output", "output-len max-tokens max-new-tokens osl"),
    ("precision", "dtype bf16 fp16 fp8"),
    ("weight-precision", "quantization quant"),
    ("kv-precision", "kv-cache-dtype"),
    ("cluster", "gpu gpus device num-gpus"),
    ("memory-fraction", "gpu-memory-utilization mem-fraction-static"),
    ("step-tokens", "max-num-batched-tokens chunked-prefill-size"),
    ("step-sequences", "max-num-seqs"),
    ("gpu-layers", "n-gpu-layers ngl"),
    ("rate", "request-rate qps rps"),
    ("concurrency", "max-concurrency"),
    ("shared-prefix", "prefix prefix-len"),
    ("first-token-limit", "ttft"),
    ("per-token-limit", "tpot itl"),
];

/// clap suggests by spelling, which takes `--tensor-parallel-size` for `--top`.
pub fn suggest_own_flag(usage: &mut clap::Error) {
    let Some(ContextValue::String(typed)) = usage.get(ContextKind::InvalidArg) else {
        return;
    };
    let typed = crate::names::fold(typed.trim_start_matches('-'));
    let is_meant = |(_, others): &&(&str, &str)| others.split(' ').any(|other| other == typed);
    if let Some((own, _)) = OTHER_NAMES.iter().find(is_meant) {
        usage.insert(ContextKind::SuggestedArg, ContextValue::String(format!("--{own}")));
        // These were made for clap's own suggestion.
        usage.remove(ContextKind::Suggested);
        usage.remove(ContextKind::Usage);
    }
}

/// Adds the arguments of the API's command of this name.
pub fn define(command: Command) -> Command {
    let parameters = api::Command::named(command.get_name()).map_or(Vec::new(), api::Command::parameters);
    let json = Arg::new(JSON)
        .long(JSON)
        .help("Print one JSON document")
        .action(ArgAction::SetTrue)
        .help_heading("Output");
    let (outputs, others): (Vec<_>, Vec<_>) = parameters
        .iter()
        .partition(|parameter| parameter.heading == Some("Output"));
    command
        .args_override_self(true)
        .args(others.into_iter().map(argument))
        .arg(json)
        .args(outputs.into_iter().map(argument))
}

fn argument(parameter: &Parameter) -> Arg {
    let arg = Arg::new(parameter.name)
        .short(parameter.short)
        .help(parameter.help)
        .help_heading(parameter.heading)
        .required(parameter.is_required)
        .hide(parameter.is_hidden);
    let arg = match parameter.arity {
        Arity::Switch => arg.action(ArgAction::SetTrue),
        Arity::One => arg.value_name(parameter.value_name),
        Arity::Many => arg.value_name(parameter.value_name).action(ArgAction::Append),
    };
    match parameter.role {
        Role::Operand => arg.value_parser(value_parser!(PathBuf)),
        // A negative value gets our own message, and is not taken for a flag.
        Role::Setting => arg
            .long(parameter.name)
            .allow_negative_numbers(parameter.arity == Arity::One)
            .allow_hyphen_values(parameter.value_name == "SHARE"),
        Role::TextStyle => arg.long(parameter.name).conflicts_with(JSON),
        Role::Export(_) | Role::Output => arg
            .long(parameter.name)
            .value_parser(value_parser!(PathBuf))
            .value_hint(ValueHint::FilePath),
    }
}

pub fn request(command: &api::Command, matches: &ArgMatches) -> Request {
    let parameters = command.parameters();
    let paths = |name| matches.get_many::<PathBuf>(name).into_iter().flatten();
    let operands = parameters.iter().filter(|parameter| parameter.role == Role::Operand);
    let mut request = Request::new(command.name, operands.flat_map(|operand| paths(operand.name)));
    for &Parameter { name, role, arity, .. } in &parameters {
        request = match role {
            Role::Operand => request,
            Role::Export(_) | Role::Output => {
                paths(name).fold(request, |request, path| request.with_output(name, path))
            }
            _ if arity == Arity::Switch => request.with(name, matches.get_flag(name)),
            _ => {
                let texts = matches.get_many::<String>(name).into_iter().flatten();
                texts.fold(request, |request, text| request.with(name, text.as_str()))
            }
        };
    }
    request
}
