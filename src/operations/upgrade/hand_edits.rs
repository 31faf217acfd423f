//! Finding hand edits: settings in the manifests that come from neither a change nor kubeadm.

use super::arguments::rejected;
use super::{Kind, NewBinary, Upgrade, UpgradeCheck, kubeadm};
use crate::change::{Component, Field, NodeValues, Setting};
use crate::manifest::Pod;
use crate::observe::master::Master;
use crate::observe::masters;
use crate::plan::desired::DesiredChange;
use crate::plan::difference::{PodOnNode, copy_setting, differences};

pub(super) async fn find(
    master: &Master,
    upgrade: &Upgrade<'_>,
    binaries: &[NewBinary],
    check: &mut UpgradeCheck,
) {
    let asked = async {
        let configuration = upgrade
            .configuration
            .ok_or("they can be detected only where kubeadm generates the manifests")?;
        let version = kubeadm::version(master.env.exec).await?;
        let pods =
            kubeadm::control_plane(master.env.exec, upgrade.running, &master.profile().kubeconfig)
                .await?;
        Ok::<_, String>((configuration, version, pods))
    };
    let (configuration, version, mut pods) = match asked.await {
        Ok(answer) => answer,
        Err(reason) => return check.unchecked.push(format!("hand edits: {reason}")),
    };
    if upgrade.facts.source(Component::Etcd).is_ok() {
        match kubeadm::etcd(master.env, configuration, upgrade.facts).await {
            Ok(pod) => pods.push(pod),
            Err(reason) => check.unchecked.push(format!("hand edits of etcd: {reason}")),
        }
    }
    let is_same_kubeadm = version.is_some_and(|it| it.minor == upgrade.running.minor);
    let peers = masters::find(&master.node().await).await.unwrap_or_default().peers.into_iter();
    let peers = peers.map(|it| NodeValues { name: Some(it.name), address: Some(it.address) });
    let peers = Vec::from_iter(peers);
    for new in pods {
        let Some(component) = new.containers.iter().find_map(|it| it.component) else { continue };
        let Ok(source) = upgrade.facts.source(component) else { continue };
        let [model, other] =
            [&source.pod, &new].map(|pod| PodOnNode { pod, node: &upgrade.facts.node });
        for setting in differences(component, model, other) {
            let is_there = !source.pod.read(component, &setting).is_empty();
            let is_by_hand =
                is_same_kubeadm && !may_come_from_older_kubeadm(component, &setting, is_there);
            if is_set_by_change(upgrade, component, &setting)
                || !is_there && is_configured(upgrade, component, &setting)
            {
                continue;
            } else if is_by_hand
                && is_rejected_by_new_binary(binaries, component, &setting, &source.pod).await
            {
                let target = upgrade.target;
                check
                    .notes
                    .push(format!("{setting} of {component} is dropped, and {target} rejects it"));
            } else if is_by_hand {
                // A flag that is kept, and that the new binary rejects, would stop the component.
                let is_unasked = setting.flag().is_some()
                    && !upgrade.has_pinned_image(component)
                    && !binaries.iter().any(|binary| binary.component == component);
                let is_in_fix =
                    !is_unasked && copy_setting(check.edit(component), &setting, model, &peers);
                let advice = match (is_in_fix, is_unasked) {
                    (true, _) => "",
                    (_, true) => {
                        "; it is not in the fix, since it could not be checked against the new binary"
                    }
                    _ => "; declare it in a change to keep it",
                };
                let summary = format!(
                    "{setting} of {component} was edited by hand, and the upgrade would undo that{advice}"
                );
                check.add_finding(Kind::HandEdit, Some(component), summary, None).is_in_fix =
                    is_in_fix;
            } else if is_there || is_same_kubeadm {
                check.unchecked.push(format!(
                    "whether {setting} of {component} is a hand edit or comes from an older \
                     kubeadm: the installed kubeadm would write it differently"
                ));
            }
        }
    }
}

/// An upgrade that brought no new etcd may have left its manifest as an earlier kubeadm wrote it.
fn may_come_from_older_kubeadm(component: Component, setting: &Setting, is_there: bool) -> bool {
    component == Component::Etcd
        && (!is_there || matches!(setting.field(), Some(Field::Image | Field::Probe(_))))
}

/// Whether the new binary rejects this flag, so that keeping the edit would break the upgrade.
async fn is_rejected_by_new_binary(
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

fn is_set_by_change(upgrade: &Upgrade, component: Component, setting: &Setting) -> bool {
    let is_current = |desired: &&DesiredChange| !desired.is_retired(upgrade.facts);
    let changes = upgrade.changes.iter().filter(is_current);
    let mut decided = changes.flat_map(|desired| &desired.footprint.settings);
    decided.any(|it| it.component == component && it.setting.overlaps(setting) && !it.is_inherited)
        || upgrade.change_of(component, setting).filter(is_current).is_some()
}

fn is_configured(upgrade: &Upgrade, component: Component, setting: &Setting) -> bool {
    upgrade.configuration.is_some_and(|it| !it.flags(component).read(setting).is_empty())
}
