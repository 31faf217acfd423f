//! Running a host command to its end, including one that an earlier quorate process launched.

use std::path::PathBuf;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::cause;
use crate::host::command::Command;
use crate::host::files;
use crate::ports::units::Main;
use crate::protocol::run::event::{Cause, Fault};
use crate::protocol::run::goal::Script;

impl Script {
    /// Safe to repeat within one boot: the command is never launched twice.
    pub async fn start(&self, command: &Command) -> Result<(), String> {
        let start = async {
            if command.state().await?.is_some() || command.env.fs.exists(&started_marker(command)) {
                return Ok(());
            }
            // The time limit must hold even if the agent dies, and systemd 219 cannot enforce one.
            let wrapper =
                format!(r#": >"$0" && exec timeout -sKILL {} "$@""#, self.timeout.as_secs() + 10);
            let shell = [
                "/bin/sh".into(),
                "-c".into(),
                wrapper,
                started_marker(command).to_string_lossy().into(),
            ];
            files::create(command.env.fs, &command.output, "", 0o600)?;
            command.launch_with(&[&shell, &self.argv[..]].concat(), &self.environment).await
        };
        start.await.map_err(|error| cause::chain(&error))
    }

    /// Waits for it to succeed. Its output is never quoted, since it may hold a secret.
    pub async fn finish(&self, command: &Command) -> Result<(), String> {
        match self.wait_for_exit(command).await? {
            Main::Exited(0) => Ok(()),
            other => Err(self.describe_failure(command, other)),
        }
    }

    /// Runs a script that is safe to repeat and answers a question: exit 0 is yes, and 1 is no.
    pub async fn ask(&self, command: &Command) -> Result<bool, String> {
        self.start(command).await?;
        let ended = self.wait_for_exit(command).await;
        clean_up(command).await;
        match ended? {
            Main::Exited(code @ (0 | 1)) => Ok(code == 0),
            other => Err(self.describe_failure(command, other)),
        }
    }

    async fn wait_for_exit(&self, command: &Command) -> Result<Main, String> {
        if let Ok(None) = command.state().await {
            return Err(format!("{} was interrupted, and is not run a second time", self.argv[0]));
        }
        await_command(command, self.timeout, async || Ok(())).await.map_err(|fault| fault.message)
    }

    fn describe_failure(&self, command: &Command, ended: Main) -> String {
        format!("{} {ended}\nIts output is in {}.", self.argv[0], command.output.display())
    }
}

/// The file that shows that a command has started, even if someone clears its systemd unit.
fn started_marker(command: &Command) -> PathBuf {
    command.output.with_file_name(format!(".{}", command.unit))
}

/// Removes a finished command's unit and marker file. The unit is kept only so that its exit status
/// can be read, so a failure to remove it is harmless.
pub async fn clean_up(command: &Command) {
    let _ = command.clear().await;
    let _ = command.env.fs.remove_file(&started_marker(command));
}

/// Waits for a command to end. All its processes are killed once it is older than `limit`, or when
/// `meanwhile` fails.
pub async fn await_command(
    command: &Command,
    limit: Duration,
    mut meanwhile: impl AsyncFnMut() -> Result<(), Fault>,
) -> Result<Main, Fault> {
    let began = Instant::now();
    let fault = loop {
        match command.state().await {
            Ok(Some(Main::Running { age })) if age >= limit => {
                let output = command.output.display();
                break Fault::new(
                    Cause::Unhealthy,
                    format!(
                        "the command did not end within {} and was killed\n\
                         Its output is in {output}.",
                        humantime::format_duration(limit)
                    ),
                );
            }
            Ok(Some(Main::Running { .. })) => {}
            Ok(Some(ended)) => return Ok(ended),
            Ok(None) => {
                return Err(Fault::new(Cause::Error, format!("someone stopped {}", command.unit)));
            }
            Err(error) if began.elapsed() >= limit => return Err(error.into()),
            // The command keeps running while D-Bus restarts.
            Err(_) => {}
        }
        if let Err(fault) = meanwhile().await {
            break fault;
        }
        sleep(Duration::from_millis(500)).await;
    };
    command.kill().await?;
    Err(fault)
}
