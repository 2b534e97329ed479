//! The `dryfit` command.

/// Searches and large graphs spend a fifth of their time in the system's allocator. The library leaves the choice to
/// its user.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    dryfit::run_command_line(std::env::args_os()).into()
}
