//! Asking the host's kubeadm which manifests it would write for the version that runs.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use semver::Version;
use serde_json::json;
use tokio::process::Command;

use super::scratch_folder;
use crate::cause;
use crate::change::{Component, Field, parse_version};
use crate::host::files;
use crate::host::runtime::PATH;
use crate::manifest::Pod;
use crate::plan::Facts;
use crate::plan::kubeadm::Configuration;

const TIMEOUT: Duration = Duration::from_secs(30);
/// Where an upgrade finds the address that a master was set up with.
const ENDPOINT: &str = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint";

pub async fn version() -> Result<Option<Version>, String> {
    Ok(parse_version(&output(kubeadm().args(["version", "-o", "short"])).await?))
}

/// All but etcd's.
pub async fn control_plane(running: &Version, kubeconfig: &Path) -> Result<Vec<Pod>, String> {
    let diff = ["upgrade", "diff", &format!("v{running}"), "--context-lines=100000"];
    let diff = output(kubeadm().args(diff).arg("--kubeconfig").arg(kubeconfig)).await?;
    Ok(new_manifests(&diff).iter().flat_map(|text| Pod::parse(text)).collect())
}

/// `upgrade diff` leaves etcd out, but a dry run of `init` makes its manifest in the same way.
pub async fn etcd(configuration: &Configuration, facts: &Facts) -> Result<Pod, String> {
    let apiserver = &facts.source(Component::Apiserver).map_err(|it| it.to_string())?.pod;
    let endpoint = apiserver.field(Component::Apiserver, &Field::Annotation(ENDPOINT.into()));
    let endpoint = endpoint.and_then(|it| it.as_str()?.parse::<SocketAddr>().ok());
    let endpoint = endpoint.ok_or(format!("the apiserver's manifest has no {ENDPOINT}"))?;
    let name = facts.node.name.as_ref().ok_or("this master's Node is not known")?;
    let init = json!({
        "apiVersion": configuration.0["apiVersion"],
        "kind": "InitConfiguration",
        "localAPIEndpoint": {"advertiseAddress": endpoint.ip()},
        // With none named, kubeadm would look for one, and refuse a host that has two.
        "nodeRegistration": {"name": name, "criSocket": "unix:///unused"},
    });
    let folder = scratch_folder()?;
    let path = folder.path().join("config.yaml");
    files::create(&path, format!("{}\n---\n{init}\n", configuration.0), 0o600)
        .map_err(|error| cause::chain(&error))?;

    let mut command = kubeadm();
    command.args(["init", "phase", "etcd", "local", "--dry-run", "--config"]).arg(path);
    let said = output(command.env("KUBEADM_INIT_DRYRUN_DIR", folder.path())).await?;
    Pod::parse(&printed_file(&said)).map_err(|_| "kubeadm's dry run printed no manifest".into())
}

/// From a diff whose context is the whole of each file.
fn new_manifests(diff: &str) -> Vec<String> {
    let manifest = |part: &str| {
        let lines = part.split_inclusive('\n').skip(1).take_while(|line| !line.starts_with("--- "));
        lines.filter_map(|line| line.strip_prefix([' ', '+'])).collect()
    };
    diff.split("\n+++ new manifest\n").skip(1).map(manifest).collect()
}

/// Older versions indent it by a tab.
fn printed_file(dry_run: &str) -> String {
    let lines = dry_run.split_inclusive('\n').skip_while(|it| !it.ends_with("with content:\n"));
    lines.skip(1).map(|line| line.trim_start_matches('\t')).collect()
}

fn kubeadm() -> Command {
    let mut command = Command::new("kubeadm");
    command.env("PATH", PATH).stdin(Stdio::null()).kill_on_drop(true);
    command
}

async fn output(command: &mut Command) -> Result<String, String> {
    let ended = tokio::time::timeout(TIMEOUT, command.output()).await;
    let ended = ended.map_err(|_| "kubeadm did not end in time")?;
    let ended = ended.map_err(|error| format!("cannot run kubeadm: {error}"))?;
    match ended.status.success() {
        true => Ok(String::from_utf8_lossy(&ended.stdout).into()),
        false => Err(format!(
            "kubeadm says: {}",
            String::from_utf8_lossy(&ended.stderr).lines().next().unwrap_or_default()
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_new_manifest_is_read_from_the_diff() {
        let file = "--- /m.yaml\n+++ new manifest\n@@ -1,2 +1,2 @@\n a:\n-- b\n+- c\n";
        let diff = format!("[upgrade/diff] Reading\n{file}{file}");
        assert_eq!(new_manifests(&diff), ["a:\n- c\n"; 2]);
    }

    #[test]
    fn a_dry_runs_file_is_read_with_or_without_its_indent() {
        for indent in ["", "\t"] {
            let head = "[etcd] Creating\n[dryrun] Would write file \"/e.yaml\" with content:";
            assert_eq!(
                printed_file(&format!("{head}\n{indent}a:\n{indent}  b: c\n")),
                "a:\n  b: c\n"
            );
        }
    }
}
