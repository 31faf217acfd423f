//! Finds out why the kubelet does not start a static pod. Only the kubelet's own log says: the
//! container has no log yet, and a mirror pod needs the API.

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use regex_lite::Regex;

use crate::manifest::Pod;
use crate::pattern;
use crate::plan::mask::mask;
use crate::ports::Exec;

/// The kubelet does not retry after these errors until the manifest changes.
static REJECTED: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"Failed to admit pod|Pod admission denied|invalid pod: "));
/// The kubelet retries after these errors, which helps only if the fault was transient.
static NOT_STARTED: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r"MountVolume\.SetUp failed|with (CreatePodSandboxError|CreateContainer\w*Error",
        r"|RunContainerError|ErrImage\w+|InvalidImageName)",
    ))
});

#[derive(Debug, PartialEq)]
pub enum PodStartError {
    Rejected(String),
    /// The pod has failed to start at least twice.
    NotStarted(String),
}

/// Empty if the unit does not log to the systemd journal.
pub async fn log_since(exec: &dyn Exec, unit: &str, since: Timestamp) -> String {
    let since = format!("--since={}", since.strftime("%F %T"));
    let mut command = std::process::Command::new("journalctl");
    command.env("TZ", "UTC").args(["--no-pager", "--output=cat", "--unit", unit, &since]);
    let output = tokio::time::timeout(Duration::from_secs(3), exec.run(command, &[]));
    let output = output.await.ok().and_then(Result::ok).map(|output| output.stdout);
    String::from_utf8_lossy(&output.unwrap_or_default()).into()
}

/// The newest error about a pod, ignoring those about the pod that it replaces, whose uid is
/// `outgoing`.
pub fn pod_start_error(
    log: &str,
    manifest: &Path,
    (pod, node): (&Pod, &str),
    outgoing: Option<&str>,
) -> Option<PodStartError> {
    let name = format!("{}-{node}", pod.name);
    find_in_log(log, &manifest.to_string_lossy(), &name, outgoing)
}

fn find_in_log(
    log: &str,
    manifest: &str,
    name: &str,
    outgoing: Option<&str>,
) -> Option<PodStartError> {
    let named = pattern(&format!(
        r#"["/ ]{}[\\"_]|"{}\\?""#,
        regex_lite::escape(name),
        regex_lite::escape(manifest)
    ));
    let lines = log.lines().rev().filter(|line| line.contains(name) || line.contains(manifest));
    let mut lines =
        lines.filter(|line| named.is_match(line) && outgoing.is_none_or(|uid| !line.contains(uid)));
    let is_repeated = lines.clone().filter(|line| NOT_STARTED.is_match(line)).count() > 1;
    lines.find_map(|line| {
        let quote =
            |from: usize| mask(&line[from..].replace("\\\"", "\"")).chars().take(500).collect();
        let rejected =
            REJECTED.find(line).map(|found| PodStartError::Rejected(quote(found.start())));
        let cause = || NOT_STARTED.find(line).map(|found| found.start());
        rejected.or_else(|| {
            let from = cause().filter(|_| is_repeated)?;
            Some(PodStartError::NotStarted(quote(if line[from..].starts_with("with ") {
                from + 5
            } else {
                from
            })))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error_in(line: &str) -> Option<PodStartError> {
        find_in_log(line, "/manifests/etcd.yaml", "etcd-m1", Some("0ld"))
    }

    #[test]
    fn a_rejection_is_recognised_in_the_words_of_old_and_new_kubelets() {
        for line in [
            "predicate.go:113] Failed to admit pod etcd-m1_kube-system(a1) - no memory",
            r#""Pod admission denied" podUID="a1" pod="kube-system/etcd-m1" message="no memory""#,
            r#"err="can't process config file \"/manifests/etcd.yaml\": invalid pod: [no memory]""#,
            r#""Could not process manifest file" err="invalid pod: [no memory]" path="/manifests/etcd.yaml""#,
        ] {
            assert!(
                matches!(error_in(line), Some(PodStartError::Rejected(why)) if why.contains("no memory")),
                "{line}"
            );
        }
    }

    #[test]
    fn a_container_that_fails_to_start_twice_is_quoted_with_its_cause() {
        let line = r#"err="failed to \"StartContainer\" for \"etcd\" with RunContainerError: \"too low\"" pod="kube-system/etcd-m1""#;
        assert_eq!(error_in(line), None);
        assert!(
            matches!(error_in(&[line; 2].join("\n")), Some(PodStartError::NotStarted(why)) if why.starts_with("RunContainerError: \"too low"))
        );
    }

    #[test]
    fn a_back_off_and_errors_about_other_pods_or_the_replaced_pod_are_ignored() {
        for line in [
            r#"for \"etcd\" with CrashLoopBackOff: \"back-off 10s\"" pod="kube-system/etcd-m1""#,
            r#""Pod admission denied" podUID="a1" pod="tenant/my-etcd-m1""#,
            r#""Pod admission denied" podUID="a1" pod="kube-system/etcd-m11""#,
            r#"with RunContainerError: x" pod="kube-system/etcd-m1" podUID="0ld""#,
            r#""Failed creating a mirror pod" err="pods \"etcd-m1\" is forbidden""#,
        ] {
            assert_eq!(error_in(&[line; 2].join("\n")), None, "{line}");
        }
    }
}
