//! Seeing a host command through, also one that an earlier process of quorate's launched.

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
    /// Within one boot it can be repeated, and launches nothing a second time.
    pub async fn start(&self, command: &Command) -> Result<(), String> {
        let start = async {
            if command.state().await?.is_some() || command.env.fs.exists(&mark(command)) {
                return Ok(());
            }
            // The limit must hold while no agent watches, and systemd 219 has none to offer.
            let wrapper =
                format!(r#": >"$0" && exec timeout -sKILL {} "$@""#, self.timeout.as_secs() + 10);
            let shell =
                ["/bin/sh".into(), "-c".into(), wrapper, mark(command).to_string_lossy().into()];
            files::create(command.env.fs, &command.output, "", 0o600)?;
            command.launch_with(&[&shell, &self.argv[..]].concat(), &self.environment).await
        };
        start.await.map_err(|error| cause::chain(&error))
    }

    /// Waits for it to succeed. Its output is never quoted, since it may hold a secret.
    pub async fn finish(&self, command: &Command) -> Result<(), String> {
        match self.ending(command).await? {
            Main::Exited(0) => Ok(()),
            other => Err(self.blame(command, other)),
        }
    }

    /// Runs it as a question, which may be asked twice: exit 0 is yes, and 1 is no.
    pub async fn ask(&self, command: &Command) -> Result<bool, String> {
        self.start(command).await?;
        let ended = self.ending(command).await;
        forget(command).await;
        match ended? {
            Main::Exited(code @ (0 | 1)) => Ok(code == 0),
            other => Err(self.blame(command, other)),
        }
    }

    async fn ending(&self, command: &Command) -> Result<Main, String> {
        if let Ok(None) = command.state().await {
            return Err(format!("{} was interrupted, and is not run a second time", self.argv[0]));
        }
        await_command(command, self.timeout, async || Ok(())).await.map_err(|fault| fault.message)
    }

    fn blame(&self, command: &Command, ended: Main) -> String {
        format!("{} {ended}\nIts output is in {}.", self.argv[0], command.output.display())
    }
}

/// Shows that a command has begun, even if someone makes systemd forget its unit.
fn mark(command: &Command) -> PathBuf {
    command.output.with_file_name(format!(".{}", command.unit))
}

/// A finished unit stays only so that its exit status can be read, and does no harm if it must.
pub async fn forget(command: &Command) {
    let _ = command.clear().await;
    let _ = command.env.fs.remove_file(&mark(command));
}

/// Waits for a command to end. It is killed whole once it is older than `limit`, or when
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
                    Cause::Broke,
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
            // The command runs on while the bus restarts.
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
