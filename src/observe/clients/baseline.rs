//! Records what works through an apiserver before it is restarted.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use futures_util::future::join_all;

use super::probe::Failure;
use super::{Apiserver, CapabilityLoss, HEALTH_PATHS};
use crate::cluster::api::items;
use crate::protocol::run::baseline::{Capability, WebhookCheck};

/// The capabilities that work now; those that already fail are left out. An error means that they
/// could not be determined.
pub async fn record_baseline(
    server: Apiserver<'_>,
    peers: &[IpAddr],
    kubeconfig: Option<PathBuf>,
    (node, own_address): (&str, Option<IpAddr>),
) -> Result<Vec<Capability>, String> {
    let unknown = |what: &'static str| move |failure: Failure| format!("{what}: {failure}");
    let (own, others) = tokio::join!(
        server.cluster_uid(),
        join_all(peers.iter().map(|peer| server.at(*peer).cluster_uid()))
    );
    if serves_another_cluster(&own, &others) {
        return Ok(Vec::new());
    }
    let mut abilities =
        vec![Capability::SameData { uid: own.map_err(unknown("reading kube-system"))? }];
    match server.read_secrets().await {
        Ok(()) => abilities.push(Capability::SecretsDecrypt),
        Err(Failure::Status(500, _)) => {}
        Err(failure) => return Err(unknown("reading Secrets")(failure)),
    }

    let mut own = vec![Capability::Refused { token: None }];
    let addresses = [Ipv4Addr::LOCALHOST.into()].into_iter().chain(own_address);
    own.extend(addresses.map(|ip| Capability::Listens { address: server.at(ip).address }));
    own.extend(HEALTH_PATHS.map(|path| Capability::AnonymousHealth { path: path.into() }));
    own.extend(kubeconfig.map(|kubeconfig| Capability::Kubelet { kubeconfig }));
    match server.issue_token().await {
        Ok((token, expires)) => {
            let accepted =
                join_all(peers.iter().map(|peer| server.at(*peer).accepts(&token))).await;
            // If no other master accepts this apiserver's tokens, a repair should invalidate them.
            let is_foreign =
                accepted.iter().any(|result| matches!(result, Err(Failure::Status(401, _))))
                    && !accepted.iter().any(Result::is_ok);
            let peers = peers.iter().zip(accepted).filter_map(|(peer, ok)| ok.ok().map(|()| *peer));
            own.push(Capability::NewToken { peers: peers.collect() });
            own.push(Capability::Refused { token: Some(token.clone()) });
            own.extend((!is_foreign).then_some(Capability::OldToken { token, expires }));
        }
        // Without a controller-manager the account does not exist, and an old apiserver issues no
        // tokens.
        Err(Failure::Status(404, _)) => {}
        Err(failure) => return Err(unknown("asking for a token")(failure)),
    }
    let mut proxied =
        aggregated_apis(server).await.map_err(unknown("listing the aggregated APIs"))?;
    proxied.push(Capability::Proxies { path: format!("/api/v1/nodes/{node}/proxy/healthz") });

    let candidates = [own, proxied].concat();
    let tried = join_all(candidates.iter().map(|ability| server.check_capability(ability))).await;
    for (ability, tried) in candidates.into_iter().zip(tried) {
        match tried {
            Ok(()) => abilities.push(ability),
            Err(CapabilityLoss::Unanswered(reason)) if ability.is_local() => return Err(reason),
            Err(_) => {}
        }
    }
    let trial =
        WebhookCheck::record_baseline(server).await.map_err(unknown("listing the webhooks"))?;
    abilities.extend(trial.map(Capability::Webhooks));
    Ok(abilities)
}

/// Whether the other masters agree on the cluster's identity and this apiserver does not. If so,
/// nothing that it serves needs to be preserved.
pub(super) fn serves_another_cluster(
    own: &Result<String, Failure>,
    others: &[Result<String, Failure>],
) -> bool {
    let mut others = others.iter().flatten();
    let Some(theirs) = others.next().filter(|first| others.all(|other| other == *first)) else {
        return false;
    };
    match own {
        Ok(own) => own != theirs,
        Err(failure) => matches!(failure, Failure::Status(401 | 403 | 404, _)),
    }
}

async fn aggregated_apis(server: Apiserver<'_>) -> Result<Vec<Capability>, Failure> {
    let services = server.object("/apis/apiregistration.k8s.io/v1/apiservices").await?;
    let specs = items(&services["items"]).map(|service| &service["spec"]);
    let abilities = specs.filter(|spec| spec["service"].is_object()).filter_map(|spec| {
        let path = format!("/apis/{}/{}", spec["group"].as_str()?, spec["version"].as_str()?);
        Some(Capability::Proxies { path })
    });
    Ok(abilities.collect())
}
