//! The additional etcd clusters that `--etcd-servers-overrides` names, such as one for Events. No
//! change edits them, but a job that takes the host down also stops their member on it.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use crate::cause;
use crate::change::Component;
use crate::checks::{Check, CheckId, Verdict, quorum};
use crate::cluster::etcd::{Etcd, PeerUrl};
use crate::host::manifests::Manifests;
use crate::observe::master::Master;
use crate::observe::peers::{self, Voter};
use crate::ports::Network;
use crate::profile::EtcdAccess;
use crate::protocol::records::ClusterState;

/// Each cluster as its server URLs, separated by semicolons as in the flag.
fn clusters(master: &Master) -> BTreeSet<String> {
    let flags = Manifests::live(master.env.fs, master.profile()).flags(Component::Apiserver);
    let entries = flags.named("etcd-servers-overrides").flat_map(|flag| flag.entries());
    entries.filter_map(|entry| Some(entry.split_once('#')?.1.trim().into())).collect()
}

/// The apiserver uses one client certificate for all its etcd clusters, so this does too.
async fn voters(
    master: &Master,
    servers: &str,
    cluster_state: &ClusterState,
) -> Result<Vec<Voter>, String> {
    let endpoints = servers.split(';').map(Into::into).collect();
    let ask = async {
        let etcd =
            Etcd::new(master.env, &EtcdAccess { endpoints, ..master.etcd_access() }, Vec::new())?;
        etcd.refresh_members().await?;
        Ok(peers::voters(&etcd, cluster_state, &[]).await)
    };
    ask.await.map_err(|error: crate::cluster::Error| cause::chain(&error))
}

pub async fn checks(
    master: &Master,
    cluster_state: &ClusterState,
    allow_outage: bool,
) -> Vec<Check> {
    let mut checks = Vec::new();
    for servers in clusters(master) {
        let check = match voters(master, &servers, cluster_state).await {
            Ok(voters) => quorum::quorum(&master.settings.node, &voters, allow_outage),
            Err(reason) if names_this_host(master.env.net, &servers).await => {
                Check::new(CheckId::Quorum, Verdict::Unknown, "its members cannot be listed")
                    .evidence(reason.lines().map(Into::into))
            }
            Err(_) => continue,
        };
        checks
            .push(Check { summary: format!("the etcd at {servers}: {}", check.summary), ..check });
    }
    checks
}

/// The additional clusters that have a healthy member on this host.
pub async fn with_healthy_local_member(master: &Master) -> BTreeSet<String> {
    let mut served = BTreeSet::new();
    for servers in clusters(master) {
        let voters = voters(master, &servers, &ClusterState::default()).await.unwrap_or_default();
        served.extend(voters.iter().any(|it| it.local && it.health.is_ok()).then_some(servers));
    }
    served
}

async fn names_this_host(net: &dyn Network, servers: &str) -> bool {
    let urls = join_all(servers.split(';').map(|url| PeerUrl::resolve(net, "", url))).await;
    urls.into_iter().flatten().any(|url| net.is_local(url.address.ip()))
}
