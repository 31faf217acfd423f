//! Running a component's own binary where it can do no harm: no network, none of the host's files
//! writable, no privileges and a deadline.
//!
//! quorate starts itself again to set that up, since a process with threads cannot change its mount
//! namespace.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use super::process::Process;
use crate::ports::Exec;

/// The hidden subcommand that sets up the sandbox and then execs the binary.
pub const COMMAND: &str = "internal-sandbox";
/// Its exit code when it could not start the binary. No component uses it.
pub const NOT_STARTED: u8 = 125;
const RUN_TIMEOUT: Duration = Duration::from_secs(10);

pub struct ProgramOutput {
    pub succeeded: bool,
    pub output: String,
}

/// Runs the binary of `process` with other arguments. The error says why it could not be run.
pub async fn run(process: &Process, args: &[String]) -> Result<ProgramOutput, String> {
    let (mut command, pid) = (Command::new("/proc/self/exe"), process.identity.pid);
    command.args([COMMAND, &format!("--pid={pid}"), "--"]).args(&process.launcher).args(args);
    await_output(process.env.exec, command, "").await
}

/// Runs a program of the host.
pub async fn run_program(
    exec: &dyn Exec,
    program: &Path,
    args: &[String],
    input: &str,
) -> Result<ProgramOutput, String> {
    let mut command = Command::new("/proc/self/exe");
    command.args([COMMAND, "--"]).arg(program).args(args);
    await_output(exec, command, input).await
}

/// Runs a program of the host in `folder`, with no network but with its privileges, and with no
/// deadline.
pub async fn run_offline(
    exec: &dyn Exec,
    program: &Path,
    args: &[String],
    folder: &Path,
) -> Result<ProgramOutput, String> {
    let mut command = Command::new("/proc/self/exe");
    command.args([COMMAND, "--offline-in"]).arg(folder).arg("--").arg(program).args(args);
    output(exec, command, "").await
}

async fn await_output(
    exec: &dyn Exec,
    command: Command,
    input: &str,
) -> Result<ProgramOutput, String> {
    let ended = tokio::time::timeout(RUN_TIMEOUT, output(exec, command, input)).await;
    ended.map_err(|_| format!("it timed out after {} s", RUN_TIMEOUT.as_secs()))?
}

async fn output(
    exec: &dyn Exec,
    mut command: Command,
    input: &str,
) -> Result<ProgramOutput, String> {
    command.env_clear();
    let ended = exec.run(command, input.as_bytes()).await.map_err(|error| error.to_string())?;
    let output = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
    match ended.status.code() {
        None => Err(format!("it ended with {}", ended.status)),
        Some(code) if code == i32::from(NOT_STARTED) => Err(output.trim().into()),
        Some(code) => Ok(ProgramOutput { succeeded: code == 0, output }),
    }
}
