//! What holds the agent back from beginning a change: windows, and the operator's own command.

use std::process::Stdio;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::plan::mask::mask;
use crate::profile::window::Window;
use crate::run::master::Master;
use crate::run::steps::list;

const DEADLINE: Duration = Duration::from_secs(30);

/// `windows` are a rollout's own. One of them and one of the host's must be open.
pub async fn check(master: &Master, windows: &[Window], change: &str) -> Result<(), String> {
    let settings = &master.settings.agent;
    for windows in [windows, settings.windows.as_deref().unwrap_or_default()] {
        let open: Vec<_> = windows
            .iter()
            .map(|window| window.is_open(Timestamp::now()))
            .collect::<Result<_, _>>()?;
        if !open.is_empty() && !open.contains(&true) {
            return Err(format!(
                "waiting for the window {}",
                list(windows.iter().map(|window| &window.0))
            ));
        }
    }
    let Some(argv) = &settings.blocker else { return Ok(()) };
    let input = json!({"apiVersion": "quorate/v1", "kind": "Intent", "node": master.settings.node, "change": change});
    call(argv, &input).await.map_err(|reason| format!("blocked: {reason}"))
}

/// The error has the first line of what the command printed.
pub async fn call(argv: &[String], input: &Value) -> Result<(), String> {
    let (program, args) = argv.split_first().ok_or("the command is empty")?;
    let run = async {
        let mut command = tokio::process::Command::new(program);
        command
            .args(args)
            .env_remove("NOTIFY_SOCKET")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // It need not read.
            let _ = stdin.write_all(format!("{input}\n").as_bytes()).await;
        }
        child.wait_with_output().await
    };
    let ended = tokio::time::timeout(DEADLINE, run).await;
    let ended = ended.map_err(|_| format!("{program} did not end in {} s", DEADLINE.as_secs()))?;
    let ended = ended.map_err(|error| format!("cannot run {program}: {error}"))?;
    if ended.status.success() {
        return Ok(());
    }
    let output = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
    Err(match output.trim().lines().next() {
        Some(line) => format!("{program} says: {}", mask(line)),
        None => format!("{program} ended with {}", ended.status),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_command_gets_its_input_and_is_quoted_when_it_fails() {
        let script = async |text: &str| {
            call(&["/bin/sh".into(), "-c".into(), text.into()], &json!("gc")).await
        };
        assert_eq!(script("grep -q gc").await, Ok(()));
        assert_eq!(
            script("echo 2 alerts fire; echo more; exit 1").await.unwrap_err(),
            "/bin/sh says: 2 alerts fire"
        );
        assert!(
            call(&["/no/such".into()], &json!(0))
                .await
                .unwrap_err()
                .starts_with("cannot run /no/such")
        );
    }
}
