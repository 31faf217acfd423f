//! Records what works through an apiserver before it is restarted.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use futures_util::future::join_all;

use super::probe::Failure;
use super::{Apiserver, HEALTH_PATHS, Loss};
use crate::cluster::api::items;
use crate::protocol::run::baseline::{Ability, Trial};

/// The capabilities that work now; those that already fail are left out. An error means that they
/// could not be determined.
pub async fn note(
    server: Apiserver<'_>,
    peers: &[IpAddr],
    kubeconfig: Option<PathBuf>,
    (node, own_address): (&str, Option<IpAddr>),
) -> Result<Vec<Ability>, String> {
    let unknown = |what: &'static str| move |failure: Failure| format!("{what}: {failure}");
    let (own, others) = tokio::join!(
        server.cluster_uid(),
        join_all(peers.iter().map(|peer| server.at(*peer).cluster_uid()))
    );
    if has_strayed(&own, &others) {
        return Ok(Vec::new());
    }
    let mut abilities =
        vec![Ability::SameData { uid: own.map_err(unknown("reading kube-system"))? }];
    match server.read_secrets().await {
        Ok(()) => abilities.push(Ability::SecretsDecrypt),
        Err(Failure::Status(500, _)) => {}
        Err(failure) => return Err(unknown("reading Secrets")(failure)),
    }

    let mut own = vec![Ability::Refused { token: None }];
    let addresses = [Ipv4Addr::LOCALHOST.into()].into_iter().chain(own_address);
    own.extend(addresses.map(|ip| Ability::Listens { address: server.at(ip).address }));
    own.extend(HEALTH_PATHS.map(|path| Ability::AnonymousHealth { path: path.into() }));
    own.extend(kubeconfig.map(|kubeconfig| Ability::Kubelet { kubeconfig }));
    match server.issue_token().await {
        Ok((token, expires)) => {
            let accepted =
                join_all(peers.iter().map(|peer| server.at(*peer).accepts(&token))).await;
            // If no other master accepts this apiserver's tokens, a repair should invalidate them.
            let is_foreign =
                accepted.iter().any(|result| matches!(result, Err(Failure::Status(401, _))))
                    && !accepted.iter().any(Result::is_ok);
            let peers = peers.iter().zip(accepted).filter_map(|(peer, ok)| ok.ok().map(|()| *peer));
            own.push(Ability::NewToken { peers: peers.collect() });
            own.push(Ability::Refused { token: Some(token.clone()) });
            own.extend((!is_foreign).then_some(Ability::OldToken { token, expires }));
        }
        // Without a controller-manager the account does not exist, and an old apiserver issues no
        // tokens.
        Err(Failure::Status(404, _)) => {}
        Err(failure) => return Err(unknown("asking for a token")(failure)),
    }
    let mut proxied = aggregated(server).await.map_err(unknown("listing the aggregated APIs"))?;
    proxied.push(Ability::Proxies { path: format!("/api/v1/nodes/{node}/proxy/healthz") });

    let candidates = [own, proxied].concat();
    let tried = join_all(candidates.iter().map(|ability| server.attempt(ability))).await;
    for (ability, tried) in candidates.into_iter().zip(tried) {
        match tried {
            Ok(()) => abilities.push(ability),
            Err(Loss::Unanswered(reason)) if ability.is_local() => return Err(reason),
            Err(_) => {}
        }
    }
    let trial = Trial::note(server).await.map_err(unknown("listing the webhooks"))?;
    abilities.extend(trial.map(Ability::Webhooks));
    Ok(abilities)
}

/// Whether the other masters agree on the cluster's identity and this apiserver does not. If so,
/// nothing that it serves needs to be preserved.
pub(super) fn has_strayed(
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

async fn aggregated(server: Apiserver<'_>) -> Result<Vec<Ability>, Failure> {
    let services = server.object("/apis/apiregistration.k8s.io/v1/apiservices").await?;
    let specs = items(&services["items"]).map(|service| &service["spec"]);
    let abilities = specs.filter(|spec| spec["service"].is_object()).filter_map(|spec| {
        let path = format!("/apis/{}/{}", spec["group"].as_str()?, spec["version"].as_str()?);
        Some(Ability::Proxies { path })
    });
    Ok(abilities.collect())
}
