//! Calling one of the operator's own commands, with JSON as its input.

use std::time::Duration;

use serde_json::Value;

use crate::plan::mask::mask;
use crate::ports::Exec;

const HOOK_TIMEOUT: Duration = Duration::from_secs(30);

/// The error quotes the first line of the command's output.
pub async fn call(exec: &dyn Exec, argv: &[String], input: &Value) -> Result<(), String> {
    let (program, args) = argv.split_first().ok_or("the command is empty")?;
    let (mut command, input) = (std::process::Command::new(program), format!("{input}\n"));
    command.args(args);
    let run = exec.run(command, input.as_bytes());
    let ended = tokio::time::timeout(HOOK_TIMEOUT, run).await;
    let ended =
        ended.map_err(|_| format!("{program} did not end in {} s", HOOK_TIMEOUT.as_secs()))?;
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
    use serde_json::json;

    use super::*;
    use crate::adapters::ENV;

    #[tokio::test]
    async fn a_command_gets_its_input_and_is_quoted_when_it_fails() {
        let script = async |text: &str| {
            call(ENV.exec, &["/bin/sh".into(), "-c".into(), text.into()], &json!("gc")).await
        };
        assert_eq!(script("grep -q gc").await, Ok(()));
        assert_eq!(
            script("echo 2 alerts fire; echo more; exit 1").await.unwrap_err(),
            "/bin/sh says: 2 alerts fire"
        );
        assert!(
            call(ENV.exec, &["/no/such".into()], &json!(0))
                .await
                .unwrap_err()
                .starts_with("cannot run /no/such")
        );
    }
}
