//! Container logs under `/var/log/pods`: the only trace of a process that died in a tenth of a
//! second, and the place where it said why. Where there are none, the runtime is asked.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use jiff::Timestamp;
use regex_lite::Regex;

use super::runtime::{self, Instance};
use super::{files, process};
use crate::manifest::{Container, Pod};
use crate::pattern;
use crate::plan::mask::mask;
use crate::ports::{Env, Fs};

pub const ROOT: &str = "/var/log/pods";

/// One start of a container.
#[derive(Debug, Clone)]
pub struct Attempt {
    /// The pod's log directory. Its name ends in a hash of the manifest.
    pub pod: String,
    /// Where Docker's log driver writes no file, it is the container's id.
    pub log: PathBuf,
    pub written: Timestamp,
    /// Whether the log has any output. The file exists, empty, before the process starts.
    pub has_output: bool,
    /// Known only if there is no log file, and the attempt comes from the runtime.
    exit_code: Option<i32>,
}

/// The pod's log directories, each with the Node name that it contains. The kubelet makes one for
/// each version of a static pod, whichever log driver is in use.
fn directories(
    fs: &dyn Fs,
    pod: &Pod,
    container: &Container,
) -> impl Iterator<Item = (PathBuf, String)> {
    let prefix = format!("{}_{}-", pod.namespace, pod.name);
    files::list(fs, Path::new(ROOT)).unwrap_or_default().into_iter().filter_map(move |directory| {
        let (node, uid) =
            directory.file_name()?.to_str()?.strip_prefix(&prefix)?.split_once('_')?;
        // A pod from the API has a UUID, and its name may begin in the same way.
        let fits = (pod.has_fixed_uid() || !uid.contains('-'))
            && fs.is_dir(&directory.join(&container.name));
        let node = node.to_owned();
        fits.then_some((directory, node))
    })
}

/// The Node's name, which the kubelet appends to the name of a static pod.
pub fn node_name(fs: &dyn Fs, pod: &Pod, container: &Container) -> Option<String> {
    let written = |(directory, _): &(PathBuf, _)| {
        Some(fs.metadata(&directory.join(&container.name)).ok()?.modified)
    };
    Some(directories(fs, pod, container).max_by_key(written)?.1)
}

/// A static container's attempts, oldest first.
pub async fn attempts(env: Env, pod: &Pod, container: &Container) -> Vec<Attempt> {
    let mut attempts = Vec::new();
    for (directory, _) in directories(env.fs, pod, container) {
        let name = directory.file_name().unwrap_or_default().to_string_lossy();
        let logs = files::list(env.fs, &directory.join(&container.name)).unwrap_or_default();
        attempts.extend(logs.into_iter().filter_map(|log| {
            let metadata = env.fs.metadata(&log).ok()?;
            let is_log = log.extension()? == "log";
            is_log.then(|| Attempt {
                pod: name.to_string(),
                log,
                written: metadata.modified,
                has_output: metadata.len > 0,
                exit_code: None,
            })
        }));
    }
    if attempts.is_empty() {
        attempts = from_runtime(env, pod, container).await.unwrap_or_default();
    }
    // A time in the future is from before the clock was set back.
    for attempt in attempts.iter_mut().filter(|attempt| attempt.written > env.now()) {
        attempt.written = Timestamp::UNIX_EPOCH;
    }
    attempts.sort_by_key(|attempt| attempt.written);
    attempts
}

async fn from_runtime(env: Env, pod: &Pod, container: &Container) -> Option<Vec<Attempt>> {
    let node = node_name(env.fs, pod, container)?;
    let instances = runtime::instances(env, pod, &node, &container.name).await.ok()?;
    let attempt = |Instance { id, pod_uid, created, exit_code, .. }| Attempt {
        pod: format!("{}_{}-{node}_{pod_uid}", pod.namespace, pod.name),
        log: id.into(),
        written: created,
        has_output: exit_code.is_some(),
        exit_code,
    };
    Some(instances.into_iter().map(attempt).collect())
}

/// The line that best explains why a container exited, and the log that it is in. Only attempts
/// that `counts` accepts are read.
pub async fn exit_reason(
    env: Env,
    pod: &Pod,
    container: &Container,
    since: Timestamp,
    counts: impl Fn(&Attempt) -> bool,
) -> Option<(String, PathBuf)> {
    let runs = || {
        process::components(env)
            .iter()
            .any(|process| Some(process.component) == container.component)
    };
    let (ran, mut newest) = (runs(), Vec::new());
    for attempt in attempts(env, pod, container).await.into_iter().rev().filter(counts).take(2) {
        if let Some(code) = attempt.exit_code {
            return Some(exit_reason_from_runtime(env, &attempt.log.to_string_lossy(), code).await);
        }
        newest.push((files::tail(env.fs, &attempt.log).unwrap_or_default(), attempt.log));
    }
    exit_reason_from_logs(newest, ran || runs(), since)
}

async fn exit_reason_from_runtime(env: Env, container: &str, exit_code: i32) -> (String, PathBuf) {
    let output = runtime::last_output(env, container).await.unwrap_or_default();
    let words = error_line(&Vec::from_iter(output.lines().filter(|line| !line.is_empty())));
    let log = format!("what `docker logs {container:.12}` shows");
    (words.unwrap_or_else(|| format!("its exit code was {exit_code}")), log.into())
}

/// The kubelet restarts a container at once, and the new one's log does not explain the exit. So
/// the newest log is skipped if a container is running.
fn exit_reason_from_logs(
    newest_first: Vec<(String, PathBuf)>,
    one_runs: bool,
    since: Timestamp,
) -> Option<(String, PathBuf)> {
    let running = usize::from(one_runs && newest_first.len() > 1);
    newest_first
        .into_iter()
        .skip(running)
        .find_map(|(text, log)| Some((error_line_since(&text, since)?, log)))
}

static FATAL: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r#"^F\d{4} |^Error: |^panic: |^fatal error: |"command failed"|"level":"(fatal|panic)"| C \| "#,
        r#"|^flag provided but not defined|^invalid (boolean )?value|error verifying flags"#,
    ))
});
static ROUTINE: LazyLock<Regex> = LazyLock::new(|| pattern(r#"^[IW]\d{4} |"level":"info""#));

pub fn is_routine(line: &str) -> bool {
    ROUTINE.is_match(line)
}

fn error_line_since(log: &str, since: Timestamp) -> Option<String> {
    // The kubelet appends to the log of an earlier pod that had the same manifest.
    let lines: Vec<String> = log
        .lines()
        .filter_map(parse_log_line)
        .filter(|(at, text)| *at >= since && !text.is_empty())
        .map(|(_, text)| text)
        .collect();
    error_line(&lines.iter().map(String::as_str).collect::<Vec<_>>())
}

/// The line of a component's output that best explains its failure.
pub fn error_line(lines: &[&str]) -> Option<String> {
    let last = |wanted: &dyn Fn(&str) -> bool| lines.iter().rev().find(|line| wanted(line));
    let line = last(&|line| FATAL.is_match(line))
        .or_else(|| last(&|line| !is_routine(line)))
        .or(lines.last())?;
    let line = line.split(r#","stacktrace":"#).next().unwrap_or(line);
    Some(mask(line).chars().filter(|c| !c.is_control()).take(500).collect())
}

/// One line in containerd's format or in Docker's.
fn parse_log_line(line: &str) -> Option<(Timestamp, String)> {
    if line.starts_with('{') {
        let entry: serde_json::Value = serde_json::from_str(line).ok()?;
        return Some((entry["time"].as_str()?.parse().ok()?, entry["log"].as_str()?.trim().into()));
    }
    let mut fields = line.splitn(4, ' ');
    Some((fields.next()?.parse().ok()?, fields.nth(2)?.trim().into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quoted_line(lines: &[&str]) -> String {
        let log: String =
            lines.iter().map(|line| format!("2026-01-02T00:00:01.5Z stderr F {line}\n")).collect();
        let earlier = "2026-01-01T00:00:00Z stderr F F0101 leaderelection lost\n";
        error_line_since(&format!("{earlier}{log}"), "2026-01-02T00:00:00Z".parse().unwrap())
            .unwrap()
    }

    #[test]
    fn the_fatal_line_is_found_among_stacks_and_usage() {
        assert_eq!(
            quoted_line(&["F0102 bad CIDR", "goroutine 1 [running]:", "main.go:1"]),
            "F0102 bad CIDR"
        );
        assert_eq!(
            quoted_line(&["fatal error: bad", "runtime stack:", "asm.s:1"]),
            "fatal error: bad"
        );
        assert_eq!(
            quoted_line(&["Error: unknown flag: --x", "Usage:", "--v"]),
            "Error: unknown flag: --x"
        );
    }

    #[test]
    fn without_a_fatal_line_the_last_line_that_is_not_routine_is_quoted() {
        assert_eq!(
            quoted_line(&["I0102 start", "open /x: no such file", "I0102 bye"]),
            "open /x: no such file"
        );
    }

    #[test]
    fn a_container_that_has_started_again_is_not_quoted() {
        let log = |line: &str| (format!("2026-01-02T00:00:01Z stderr F {line}"), PathBuf::new());
        let quote = |one_runs| {
            exit_reason_from_logs(
                vec![log("second"), log("first")],
                one_runs,
                Timestamp::UNIX_EPOCH,
            )
            .unwrap()
            .0
        };
        assert_eq!([quote(true), quote(false)], ["first", "second"]);
    }

    #[test]
    fn docker_logs_are_read_and_secrets_masked() {
        let log =
            r#"{"log":"Error: bad --token=abc\n","stream":"stderr","time":"2026-01-02T00:00:01Z"}"#;
        assert_eq!(
            error_line_since(log, Timestamp::UNIX_EPOCH).unwrap(),
            "Error: bad --token=<masked>"
        );
    }
}
