//! A master's kubelet: a systemd service that also has configuration files.

mod config;
mod flags;
mod proof;
pub mod rehearsal;
#[cfg(test)]
mod tests;
mod traps;

use std::sync::Arc;

use async_trait::async_trait;

use super::rehearsal::Rehearsal;
use super::systemd_service::{add_service, find_unit};
use super::{Proof, Restart, Target};
use crate::change::Component;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::observe::startup::Progress;
use crate::plan::{Facts, Intended};
use crate::profile::Profile;
use crate::protocol::run::event::Fault;
use config::KubeletFiles;

const KUBELET: Component = Component::Kubelet;
/// The first minor version whose kubelet reads drop-ins by default.
const DROP_INS_FROM: u64 = 30;
/// How many minor versions a kubelet may be behind its apiserver.
const MOST_SKEW: u64 = 3;

pub struct Kubelet;

#[async_trait(?Send)]
impl Target for Kubelet {
    fn handles(&self, _: &Profile, component: Component, _: bool) -> bool {
        component == KUBELET
    }

    async fn read(&self, master: &Master, node: &Node, facts: &mut Facts) -> Result<(), Fault> {
        let profile = master.profile();
        if facts.unmanaged.contains_key(&KUBELET) || facts.elsewhere.contains(&KUBELET) {
            return Ok(());
        }
        let mut drop_ins = profile.installer.kubelet_drop_ins.clone();
        let apiserver = facts.version.as_ref().map_or(0, |version| version.minor);
        let kubelet = async { Some(node.own_node().await.ok()?.1.kubelet_version?.minor) };
        if drop_ins.is_some() && !reads_drop_ins(apiserver, kubelet).await {
            drop_ins = None;
        }
        let unit = find_unit(node, KUBELET, &profile.kubelet).await;
        let unit = unit.and_then(|unit| unit.ok_or(format!("systemd has no {}", profile.kubelet)));
        add_service(
            facts,
            KUBELET,
            unit.map(|unit| Arc::new(KubeletFiles { unit, drop_ins }) as _),
        );
        Ok(())
    }

    async fn rehearse(
        &self,
        node: &Node,
        _: Component,
        intended: &Intended,
    ) -> Result<Rehearsal, String> {
        let launches = intended.launches.as_ref().ok_or("its unit is not known")?;
        rehearsal::rehearse(
            node.env.exec,
            launches,
            &node.kubelet_config().await.unwrap_or_default(),
        )
        .await
    }

    fn restart<'a>(&self, _: &'a Profile) -> Restart<'a> {
        Restart::Unit
    }

    async fn prove(&self, proof: &Proof<'_>) -> Progress {
        proof::prove(proof).await
    }
}

/// Takes minor versions. In an upgrade, the kubelet is replaced after the apiserver.
async fn reads_drop_ins(apiserver: u64, kubelet: impl Future<Output = Option<u64>>) -> bool {
    match apiserver {
        ..DROP_INS_FROM => false,
        minor if minor >= DROP_INS_FROM + MOST_SKEW => true,
        _ => kubelet.await >= Some(DROP_INS_FROM),
    }
}
