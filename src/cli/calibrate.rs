//! `dryfit calibrate`

pub fn define(command: clap::Command) -> clap::Command {
    command
}

pub fn act(_matches: &clap::ArgMatches) -> crate::Result<super::Answer> {
    crate::error::bail!("this command is not built yet")
}
