//! Asking the host's kubeadm which manifests it would write for the version that runs.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use semver::Version;
use serde_json::json;

use super::ScratchFolder;
use crate::cause;
use crate::change::{Component, Field, parse_version};
use crate::host::files;
use crate::host::runtime::PATH;
use crate::manifest::Pod;
use crate::plan::Facts;
use crate::plan::kubeadm::Configuration;
use crate::ports::{Env, Exec};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Where an upgrade finds the address that a master was set up with.
const ENDPOINT: &str = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint";

pub async fn version(exec: &dyn Exec) -> Result<Option<Version>, String> {
    Ok(parse_version(&output(exec, kubeadm(&["version", "-o", "short"])).await?))
}

/// The pods that kubeadm would write, except etcd's.
pub async fn control_plane(
    exec: &dyn Exec,
    running: &Version,
    kubeconfig: &Path,
) -> Result<Vec<Pod>, String> {
    let mut command =
        kubeadm(&["upgrade", "diff", &format!("v{running}"), "--context-lines=100000"]);
    command.arg("--kubeconfig").arg(kubeconfig);
    let diff = output(exec, command).await?;
    Ok(new_manifests(&diff).iter().flat_map(|text| Pod::parse(text)).collect())
}

/// `upgrade diff` leaves etcd out, but a dry run of `init` makes its manifest in the same way.
pub async fn etcd(env: Env, configuration: &Configuration, facts: &Facts) -> Result<Pod, String> {
    let apiserver = &facts.source(Component::Apiserver).map_err(|it| it.to_string())?.pod;
    let endpoint = apiserver.field(Component::Apiserver, &Field::Annotation(ENDPOINT.into()));
    let endpoint = endpoint.and_then(|it| it.as_str()?.parse::<SocketAddr>().ok());
    let endpoint = endpoint.ok_or(format!("the apiserver's manifest has no {ENDPOINT}"))?;
    let name = facts.node.name.as_ref().ok_or("this master's Node is not known")?;
    let init = json!({
        "apiVersion": configuration.0["apiVersion"],
        "kind": "InitConfiguration",
        "localAPIEndpoint": {"advertiseAddress": endpoint.ip()},
        // With no CRI socket named, kubeadm would detect one, and refuse a host that has two.
        "nodeRegistration": {"name": name, "criSocket": "unix:///unused"},
    });
    let folder = ScratchFolder::new(env)?;
    let path = folder.path.join("config.yaml");
    files::create(env.fs, &path, format!("{}\n---\n{init}\n", configuration.0), 0o600)
        .map_err(|error| cause::chain(&error))?;

    let mut command = kubeadm(&["init", "phase", "etcd", "local", "--dry-run", "--config"]);
    command.arg(path).env("KUBEADM_INIT_DRYRUN_DIR", &folder.path);
    let said = output(env.exec, command).await?;
    Pod::parse(&printed_file(&said)).map_err(|_| "kubeadm's dry run printed no manifest".into())
}

/// Rebuilds the new manifests from a diff whose context covers each whole file.
fn new_manifests(diff: &str) -> Vec<String> {
    let manifest = |part: &str| {
        let lines = part.split_inclusive('\n').skip(1).take_while(|line| !line.starts_with("--- "));
        lines.filter_map(|line| line.strip_prefix([' ', '+'])).collect()
    };
    diff.split("\n+++ new manifest\n").skip(1).map(manifest).collect()
}

/// The file that a dry run prints. Older versions of kubeadm indent it by a tab.
fn printed_file(dry_run: &str) -> String {
    let lines = dry_run.split_inclusive('\n').skip_while(|it| !it.ends_with("with content:\n"));
    lines.skip(1).map(|line| line.trim_start_matches('\t')).collect()
}

fn kubeadm(args: &[&str]) -> Command {
    let mut command = Command::new("kubeadm");
    command.args(args).env("PATH", PATH);
    command
}

async fn output(exec: &dyn Exec, command: Command) -> Result<String, String> {
    let ended = tokio::time::timeout(TIMEOUT, exec.run(command, &[])).await;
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
