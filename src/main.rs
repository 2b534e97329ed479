//! The `dryfit` command.

fn main() -> std::process::ExitCode {
    dryfit::run_command_line(std::env::args_os()).into()
}
