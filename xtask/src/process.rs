//! Runs other programs, with errors that name the command, and reads their memory use.

use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

/// Runs a command to its end, whatever its exit status. Streams that are not set are captured.
pub(crate) fn output(command: &mut Command) -> Result<Output> {
    command.output().with_context(|| format!("cannot run {command:?}"))
}

/// Runs a command that must succeed, and returns its standard output.
pub(crate) fn stdout(command: &mut Command) -> Result<Vec<u8>> {
    let Output { status, stdout, stderr } = output(command)?;
    ensure!(
        status.success(),
        "{command:?} ended with {status}\n{}",
        String::from_utf8_lossy(&stderr)
    );
    Ok(stdout)
}

/// Runs a command that must succeed, and lets it print to the terminal.
pub(crate) fn succeed(command: &mut Command) -> Result<()> {
    stdout(command.stdout(Stdio::inherit()).stderr(Stdio::inherit())).map(drop)
}

/// Runs a command and parses its standard output. The exit status is ignored, because `crashlab`
/// exits with 1 whenever it finds a failure.
pub(crate) fn json<T: DeserializeOwned>(command: &mut Command) -> Result<T> {
    let output = output(command)?;
    parse(command, &output)
}

/// Parses the standard output of a command that has ended.
pub(crate) fn parse<T: DeserializeOwned>(command: &Command, output: &Output) -> Result<T> {
    serde_json::from_slice(&output.stdout).with_context(|| {
        let stderr = String::from_utf8_lossy(&output.stderr);
        format!("{stderr}{command:?} ended with {}, without the expected JSON", output.status)
    })
}

/// Reads a size in kB, such as `VmRSS`, from the status of a process. It needs Linux.
pub(crate) fn kilobytes(pid: u32, field: &str) -> Result<u64> {
    let status = crate::read(format!("/proc/{pid}/status").as_ref())?;
    size_in(&status, field).with_context(|| format!("process {pid} has no {field}"))
}

fn size_in(status: &str, field: &str) -> Option<u64> {
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_found_by_its_whole_name() {
        let status = "Name:\tcrashlab\nVmHWM:\t   2048 kB\nVmRSS:\t   1024 kB\n";
        assert_eq!(size_in(status, "VmRSS"), Some(1024));
        assert_eq!(size_in(status, "Vm"), None);
    }
}
