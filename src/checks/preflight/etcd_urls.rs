//! Refuses a change after which etcd would not listen where its peers or its apiserver connect.

use futures_util::future::join_all;

use crate::change::{Component, Guard};
use crate::checks::{Check, CheckId, Verdict};
use crate::cluster::etcd::PeerUrl;
use crate::manifest::Pod;
use crate::observe::local::Node;
use crate::plan::Plan;
use crate::ports::Network;

const PEER_URLS: &str = "listen-peer-urls";
const CLIENT_URLS: &str = "listen-client-urls";

pub async fn checks(node: &Node, plan: &Plan) -> Vec<Check> {
    let Some(etcd) = plan.intended.get(&Component::Etcd) else { return Vec::new() };
    let abandoned = async |flag, dialled: &[PeerUrl]| {
        let (before, after) = (
            listeners(node.env.net, &etcd.old_pod, flag).await,
            listeners(node.env.net, &etcd.pod, flag).await,
        );
        dropped_url(dialled, &before, &after).map(|url| url.url.clone())
    };
    let changes = |flag| etcd.old_pod.etcd_setting(flag) != etcd.pod.etcd_setting(flag);
    let mut checks = Vec::new();
    if changes(PEER_URLS)
        && let Ok(client) = &node.etcd
        && let Ok(mut urls) = client.peer_urls().await
        && client.members().len() > 1
    {
        urls.retain(|url| node.env.net.is_local(url.address.ip()));
        checks.extend(abandoned(PEER_URLS, &urls).await.map(|url| {
            let summary = format!("the other members reach this one at {url}, and it would no longer listen there");
            Check::guard(Guard::EtcdPeers, summary).next(
                "To move it, listen on both URLs, run `etcdctl member update` with the new one, and then drop the old.",
            )
        }));
    }
    if changes(CLIENT_URLS) {
        let live = node.live_manifests.flags(Component::Apiserver);
        let flags = plan.intended.get(&Component::Apiserver).map_or(&live, |new| &new.flags);
        let servers = flags.effective("etcd-servers").into_iter().flat_map(|flag| flag.entries());
        let mut urls = resolve(node.env.net, servers).await;
        urls.retain(|url| node.env.net.is_local(url.address.ip()));
        checks.extend(abandoned(CLIENT_URLS, &urls).await.map(|url| {
            let summary = format!(
                "the apiserver reaches etcd at {url}, and etcd would no longer listen there"
            );
            Check::new(CheckId::EtcdSettings, Verdict::Fail, summary)
                .next("Keep that URL, or change the apiserver's etcd-servers too.")
        }));
    }
    checks
}

async fn listeners(net: &dyn Network, pod: &Pod, flag: &str) -> Vec<PeerUrl> {
    let default = if flag == PEER_URLS { "http://localhost:2380" } else { "http://localhost:2379" };
    resolve(net, pod.etcd_setting(flag).as_deref().unwrap_or(default).split(',')).await
}

async fn resolve<'a>(net: &dyn Network, urls: impl Iterator<Item = &'a str>) -> Vec<PeerUrl> {
    join_all(urls.map(|url| PeerUrl::resolve(net, "", url.trim())))
        .await
        .into_iter()
        .flatten()
        .collect()
}

/// A dialled URL that etcd listens on now, if it would listen on none of them afterwards. If it
/// listens on none now, either a proxy is in between or this change is the repair.
fn dropped_url<'a>(
    dialled: &'a [PeerUrl],
    before: &[PeerUrl],
    after: &[PeerUrl],
) -> Option<&'a PeerUrl> {
    let serves = |listeners: &[PeerUrl], url: &PeerUrl| {
        listeners.iter().any(|listener| {
            let (bound, wanted) = (listener.address.ip(), url.address.ip());
            (listener.https, listener.address.port()) == (url.https, url.address.port())
                && (bound == wanted || bound.is_unspecified())
        })
    };
    let kept = dialled.iter().any(|url| serves(after, url));
    dialled.iter().find(|url| serves(before, url)).filter(|_| !kept)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::ENV;

    const OWN: &str = "https://192.0.2.11:2380";

    async fn is_dropped(before: &str, after: &str) -> bool {
        let (before, after) =
            (resolve(ENV.net, before.split(',')).await, resolve(ENV.net, after.split(',')).await);
        dropped_url(&resolve(ENV.net, [OWN].into_iter()).await, &before, &after).is_some()
    }

    #[tokio::test]
    async fn another_port_address_or_scheme_is_out_of_the_peers_reach() {
        for after in ["https://192.0.2.11:2390", "https://127.0.0.1:2380", "http://192.0.2.11:2380"]
        {
            assert!(is_dropped(OWN, after).await, "{after}");
        }
    }

    #[tokio::test]
    async fn a_second_listener_a_wildcard_address_and_a_repair_keep_etcd_reachable() {
        assert!(!is_dropped(OWN, &format!("https://192.0.2.11:2390,{OWN}")).await);
        assert!(!is_dropped(OWN, "https://0.0.0.0:2380").await);
        assert!(!is_dropped("https://192.0.2.11:2390", OWN).await);
    }
}
