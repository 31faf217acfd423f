//! What the manifests have that no change decides, and that kubeadm would not write again.

use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

use super::arguments::rejected;
use super::{Kind, NewBinary, Upgrade, UpgradeCheck};
use crate::change::{Component, NodeValues, Setting, parse_version};
use crate::health::masters;
use crate::host::runtime::PATH;
use crate::manifest::Pod;
use crate::plan::desired::DesiredChange;
use crate::plan::difference::{Placed, copy_setting, differences};
use crate::run::master::Master;

const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) async fn find(
    master: &Master,
    upgrade: &Upgrade<'_>,
    binaries: &[NewBinary],
    check: &mut UpgradeCheck,
) {
    if upgrade.configuration.is_none() {
        return check
            .unasked
            .push("hand edits: only kubeadm can be asked what it would write".into());
    }
    let (kubeconfig, running) =
        (master.profile().kubeconfig.to_string_lossy(), format!("v{}", upgrade.running));
    let asked = async {
        let version = parse_version(&kubeadm(&["version", "-o", "short"]).await?);
        let diff = kubeadm(&[
            "upgrade",
            "diff",
            &running,
            "--context-lines=100000",
            "--kubeconfig",
            &kubeconfig,
        ])
        .await;
        Ok::<_, String>((version.is_some_and(|it| it.minor == upgrade.running.minor), diff?))
    };
    let (is_same_kubeadm, diff) = match asked.await {
        Ok(answer) => answer,
        Err(reason) => return check.unasked.push(format!("hand edits: {reason}")),
    };
    let peers = masters::find(&master.node().await).await.unwrap_or_default().peers.into_iter();
    let peers = peers.map(|it| NodeValues { name: Some(it.name), address: Some(it.address) });
    let peers = Vec::from_iter(peers);
    for new in new_manifests(&diff).iter().flat_map(|text| Pod::parse(text)) {
        let Some(component) = new.containers.iter().find_map(|it| it.component) else { continue };
        let Ok(source) = upgrade.facts.source(component) else { continue };
        let [model, other] =
            [&source.pod, &new].map(|pod| Placed { pod, node: &upgrade.facts.node });
        for setting in differences(component, model, other) {
            let is_there = !source.pod.read(component, &setting).is_empty();
            if is_decided(upgrade, component, &setting)
                || !is_there && is_configured(upgrade, component, &setting)
            {
                continue;
            } else if is_same_kubeadm && is_gone(binaries, component, &setting, &source.pod).await {
                let target = upgrade.target;
                check
                    .notes
                    .push(format!("{setting} of {component} is dropped, and {target} rejects it"));
            } else if is_same_kubeadm {
                let is_in_fix = copy_setting(check.edit(component), &setting, model, &peers);
                let advice = if is_in_fix { "" } else { "; declare it in a change to keep it" };
                let summary = format!(
                    "{setting} of {component} was edited by hand, and the upgrade would undo that{advice}"
                );
                check.find(Kind::HandEdit, Some(component), summary, None).is_in_fix = is_in_fix;
            } else if is_there {
                check.unasked.push(format!(
                    "whether {setting} of {component} is a hand edit or the older kubeadm's own: the \
                     kubeadm here would not write it"
                ));
            }
        }
    }
    if upgrade.facts.source(Component::Etcd).is_ok() {
        check.unasked.push("hand edits of etcd: `kubeadm upgrade diff` leaves it out".into());
    }
}

/// To keep such an edit would be what stands in the way.
async fn is_gone(
    binaries: &[NewBinary],
    component: Component,
    setting: &Setting,
    pod: &Pod,
) -> bool {
    let binary = binaries.iter().find(|binary| binary.component == component);
    let Some(binary) = binary.filter(|_| setting.flag().is_some()) else { return false };
    let settings = [(setting.clone(), pod.read(component, setting))].into();
    rejected(binary, &settings).await.is_ok_and(|all| !all.is_empty())
}

fn is_decided(upgrade: &Upgrade, component: Component, setting: &Setting) -> bool {
    let is_current = |desired: &&DesiredChange| !desired.is_retired(upgrade.facts);
    let changes = upgrade.changes.iter().filter(is_current);
    let mut decided = changes.flat_map(|desired| &desired.footprint.settings);
    decided.any(|it| it.component == component && it.setting.overlaps(setting) && !it.is_inherited)
        || upgrade.change_of(component, setting).filter(is_current).is_some()
}

fn is_configured(upgrade: &Upgrade, component: Component, setting: &Setting) -> bool {
    upgrade.configuration.is_some_and(|it| !it.flags(component).read(setting).is_empty())
}

/// From a diff whose context is the whole of each file.
fn new_manifests(diff: &str) -> Vec<String> {
    let manifest = |part: &str| {
        let lines = part.split_inclusive('\n').skip(1).take_while(|line| !line.starts_with("--- "));
        lines.filter_map(|line| line.strip_prefix([' ', '+'])).collect()
    };
    diff.split("\n+++ new manifest\n").skip(1).map(manifest).collect()
}

async fn kubeadm(args: &[&str]) -> Result<String, String> {
    let mut command = Command::new("kubeadm");
    command.args(args).env("PATH", PATH).stdin(Stdio::null()).kill_on_drop(true);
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
    #[test]
    fn each_new_manifest_is_read_from_the_diff() {
        let file = "--- /m.yaml\n+++ new manifest\n@@ -1,2 +1,2 @@\n a:\n-- b\n+- c\n";
        let diff = format!("[upgrade/diff] Reading\n{file}{file}");
        assert_eq!(super::new_manifests(&diff), ["a:\n- c\n"; 2]);
    }
}
