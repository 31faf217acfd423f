//! Whether this master's apiserver has loaded a file that it reads again while it runs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::local::Node;
use crate::change::Component::Apiserver;
use crate::change::Flags;
use crate::host::process::Process;
use crate::plan::{Facts, Reload, ReloadKind};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum LoadState {
    Loaded,
    Rejected,
    /// It has not tried the file yet, or has skipped it because its meaning is the same.
    Untried,
}

/// What an apiserver's metrics say of one kind of file.
#[derive(Debug, Default, PartialEq)]
pub struct ReloadMetrics {
    /// The SHA-256 of the bytes in use. It exists from Kubernetes 1.34.
    pub hash: Option<String>,
    pub last_success: Option<Timestamp>,
    last_failure: Option<Timestamp>,
}

impl ReloadMetrics {
    pub fn parse(kind: ReloadKind, lines: &[String]) -> Self {
        let find = |name: &str, label: &str| {
            let name = format!("apiserver_{kind}_config_controller_{name}{{");
            lines.iter().filter(|line| line.starts_with(&name)).find_map(|it| it.split_once(label))
        };
        let last = |status: &str| {
            let (_, rest) =
                find("automatic_reload_last_timestamp_seconds", &format!("status=\"{status}\""))?;
            let seconds: f64 = rest.rsplit(' ').next()?.parse().ok()?;
            Timestamp::from_microsecond((seconds * 1e6) as i64).ok()
        };
        let hash = find("last_config_info", ",hash=\"sha256:");
        Self {
            hash: hash.and_then(|(_, rest)| Some(rest.split_once('"')?.0.into())),
            last_success: last("success"),
            last_failure: last("failure"),
        }
    }

    pub fn state(&self, content: &[u8], written: Timestamp) -> LoadState {
        let is_loaded = match &self.hash {
            Some(hash) => *hash == crate::sha256(content),
            None => self.last_success >= Some(written) && self.last_success > self.last_failure,
        };
        match self.last_failure >= Some(written) {
            _ if is_loaded => LoadState::Loaded,
            true => LoadState::Rejected,
            false => LoadState::Untried,
        }
    }
}

/// The file's state, and the metrics that show it. The error says why that is not known.
pub async fn load_state(
    node: &Node,
    Reload { kind, path }: &Reload,
) -> Result<(LoadState, ReloadMetrics), String> {
    let apiservers = node.processes.iter().filter(|process| process.component == Apiserver);
    let process = apiservers.min_by_key(|process| process.age).ok_or("it is not running")?;
    let (content, written) = read(node, path)?;
    if read(node, &path_in(process, *kind).ok_or("it does not use that file")?)?.0 != content {
        return Err("it sees another file at that path".into());
    }
    let lines = node.api.clone()?.metric_lines(node.apiserver(), "_config_controller_").await?;
    let metrics = ReloadMetrics::parse(*kind, &lines);
    let has_started_since = metrics.hash.is_none() && written + process.age < node.env.now();
    Ok((
        if has_started_since { LoadState::Loaded } else { metrics.state(&content, written) },
        metrics,
    ))
}

fn path_in(process: &Process, kind: ReloadKind) -> Option<PathBuf> {
    Some(process.host_path(Flags::parse(&process.args).last(kind.flag())?))
}

fn read(node: &Node, path: &Path) -> Result<(Vec<u8>, Timestamp), String> {
    let read = || Ok((node.env.fs.read(path)?, node.env.fs.metadata(path)?.modified));
    read().map_err(|error: std::io::Error| format!("{}: {error}", path.display()))
}

/// The files that are newer than the apiserver, and that it has loaded all the same.
pub async fn reloaded_files(node: &Node, facts: &Facts) -> BTreeSet<PathBuf> {
    let mut loaded = BTreeSet::new();
    for file in facts.reloadable_files() {
        if facts.is_newer_than_process(&file.path, Apiserver)
            && facts.reload_obstacle(&file).is_none()
        {
            // Bytes that come back after a failed reload are skipped, as is a new comment.
            let is_loaded = match load_state(node, &file).await {
                Ok((LoadState::Untried, metrics)) => {
                    file.kind == ReloadKind::Authorization
                        || metrics.hash.is_none() && metrics.last_failure.is_some()
                }
                found => found.is_ok_and(|(state, _)| state == LoadState::Loaded),
            };
            loaded.extend(is_loaded.then_some(file.path));
        }
    }
    loaded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_files_own_hash_or_a_later_success_shows_that_it_is_loaded() {
        let line = |kind: &str, rest: String| format!("apiserver_{kind}_config_controller_{rest}");
        let hash = |of: &str| {
            let hash = crate::sha256(of.as_bytes());
            line(
                "authentication",
                format!(
                    "last_config_info{{apiserver_id_hash=\"sha256:0\",hash=\"sha256:{hash}\"}} 1"
                ),
            )
        };
        let at = |kind, status: &str, time: &str| {
            line(
                kind,
                format!(
                    "automatic_reload_last_timestamp_seconds{{apiserver_id_hash=\"x\",status=\"{status}\"}} {time}"
                ),
            )
        };
        let own = |status, time| at("authentication", status, time);
        for (lines, expected) in [
            (vec![hash("new")], LoadState::Loaded),
            (vec![hash("old"), own("success", "1.1e+02")], LoadState::Untried),
            (vec![hash("old"), own("failure", "1.1e+02")], LoadState::Rejected),
            (vec![own("success", "100.5"), own("failure", "99")], LoadState::Loaded),
            (vec![own("success", "99.5")], LoadState::Untried),
            (vec![own("success", "101"), own("failure", "102")], LoadState::Rejected),
            (vec![at("authorization", "success", "101")], LoadState::Untried),
        ] {
            let metrics = ReloadMetrics::parse(ReloadKind::Authentication, &lines);
            assert_eq!(
                metrics.state(b"new", Timestamp::from_second(100).unwrap()),
                expected,
                "{lines:?}"
            );
        }
    }
}
