//! The `dryfit` command.

#[cfg(target_os = "linux")]
mod huge_pages;

fn main() -> std::process::ExitCode {
    dryfit::run_command_line(std::env::args_os()).into()
}
