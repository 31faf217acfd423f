//! Shared control-plane endpoints, such as a load balancer, and whether they route to this master.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use http::Uri;
use serde_json::Value;
use tokio::time::sleep;

use super::local::Node;
use super::masters;
use crate::change::Component;
use crate::cluster::api::Api;
use crate::cluster::http::REQUEST_TIMEOUT;
use crate::host::{detect, process};
use crate::ports::Fs;
use crate::profile::Profile;
use crate::profile::config::Settings;
use crate::protocol::run::baseline::Endpoint;
use crate::text::unbracket;

/// Requests sent concurrently, so that a least-connections balancer also spreads them.
const BATCH_SIZE: usize = 4;
/// With this many, a balancer that picks among five masters at random misses this one in about one
/// check in a thousand.
const MAX_BATCHES: usize = 8;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Which masters answered through an endpoint.
#[derive(Default)]
struct Answers {
    this_master: bool,
    other_master: bool,
    failure: Option<String>,
}

/// The endpoint that `quorate health` checks.
pub fn main_url(settings: &Settings, node: &Node) -> Option<String> {
    let given = settings.balancer.endpoint.as_ref().map(|url| url.trim_end_matches('/').into());
    given.or_else(|| match &settings.profile.endpoint_variable {
        Some(variable) => {
            from_variable(node.env.fs, &settings.profile, variable, node.apiserver().port())
        }
        None => node.api.as_ref().ok().map(|api| api.kubeconfig_server.clone()),
    })
}

fn from_variable(fs: &dyn Fs, profile: &Profile, variable: &str, port: u16) -> Option<String> {
    let environment = detect::environment(fs, &profile.environment).ok()?;
    Some(match environment.value(variable).filter(|host| !host.is_empty())? {
        host if let Ok(address) = host.parse() => {
            format!("https://{}", SocketAddr::new(address, port))
        }
        host => format!("https://{host}:{port}"),
    })
}

/// The state of the shared endpoints before a restart.
#[derive(Default)]
pub struct EndpointBaseline {
    pub answering: Vec<Endpoint>,
    /// An error for each endpoint that did not answer. Some balancers refuse connections from their
    /// own backends.
    pub unreachable: Vec<String>,
    /// Why it will be impossible to verify that this master is back in the pool, where that is
    /// expected.
    pub unverifiable: Option<String>,
}

impl EndpointBaseline {}

/// Records which endpoints answer now. Failed requests are retried, so that one lost reply does not
/// leave an endpoint unverified after the restart.
pub async fn record_baseline(settings: &Settings, node: &Node) -> EndpointBaseline {
    let Ok(api) = &node.api else { return EndpointBaseline::default() };
    let own = match own_identity(api, node).await {
        Err(_) => own_identity(api, node).await,
        known => known,
    };
    let check_url = async |url: String| {
        let balances = |answers: &Answers| answers.this_master && answers.other_master;
        let mut answers = sample(api, &url, own.as_deref().ok(), balances).await;
        if answers.failure.is_some() && !balances(&answers) {
            sleep(RETRY_INTERVAL).await;
            let again = sample(api, &url, own.as_deref().ok(), balances).await;
            answers.this_master |= again.this_master;
            answers.other_master |= again.other_master;
        }
        (Endpoint { is_load_balanced: balances(&answers), url }, answers)
    };
    let mut baseline = EndpointBaseline::default();
    for (endpoint, answers) in
        join_all(urls(settings, node, api).await.into_iter().map(check_url)).await
    {
        if answers.this_master || answers.other_master {
            baseline.answering.push(endpoint);
            continue;
        }
        let reason =
            format!("{} does not answer: {}", endpoint.url, answers.failure.unwrap_or_default());
        if settings.balancer.endpoint.is_some() && main_url(settings, node) == Some(endpoint.url) {
            baseline.unverifiable = Some(reason);
        } else {
            baseline.unreachable.push(reason);
        }
    }
    let unknown = own.err().filter(|_| !baseline.answering.is_empty());
    let unknown = unknown.map(|why| format!("its apiserver does not give its address: {why}"));
    EndpointBaseline { unverifiable: baseline.unverifiable.take().or(unknown), ..baseline }
}

/// The endpoint URLs in the settings, the kubeconfigs and kubeadm's ConfigMap, except those that
/// point directly at one master's apiserver.
async fn urls(settings: &Settings, node: &Node, api: &Api) -> BTreeSet<String> {
    let port = node.apiserver().port();
    let kubelet = async {
        Api::open(node.env, process::kubelet_flag(node.env.processes, "kubeconfig")?.as_ref())
            .await
            .ok()
    };
    let kubeadm = async { api.control_plane_endpoint().await.ok()? };
    let kubeadm = tokio::time::timeout(REQUEST_TIMEOUT, kubeadm).await.ok().flatten().map(|host| {
        let has_port = host.parse::<Uri>().is_ok_and(|url| url.port().is_some());
        if has_port { format!("https://{host}") } else { format!("https://{host}:{port}") }
    });
    let named = [main_url(settings, node), kubelet.await.map(|api| api.kubeconfig_server), kubeadm];

    let peers = masters::find(node).await.unwrap_or_default().peers;
    let hosts: Vec<_> = peers.iter().map(|peer| peer.address).chain(node.address()).collect();
    let mut urls = BTreeSet::new();
    for url in named.into_iter().flatten().chain([api.kubeconfig_server.clone()]) {
        let Ok(parsed) = url.parse::<Uri>() else { continue };
        let host = unbracket(parsed.host().unwrap_or_default());
        let is_a_master = host == "localhost"
            || host
                .parse()
                .is_ok_and(|ip: std::net::IpAddr| ip.is_loopback() || hosts.contains(&ip));
        if !is_a_master || parsed.port_u16().unwrap_or(443) != port {
            urls.insert(url);
        }
    }
    urls
}

impl Endpoint {
    /// Succeeds once the endpoint answers again, and routes to this master if it did so before.
    pub async fn check_restored(&self, node: &Node) -> Result<(), String> {
        let (api, url) = (node.api.clone()?, &self.url);
        let own = match self.is_load_balanced {
            true => Some(own_identity(&api, node).await?),
            false => None,
        };
        let is_enough = |answers: &Answers| {
            answers.this_master || answers.other_master && !self.is_load_balanced
        };
        match sample(&api, url, own.as_deref(), is_enough).await {
            answers if is_enough(&answers) => Ok(()),
            Answers { other_master: true, .. } => Err(format!("{url} leads only to other masters")),
            Answers { failure, .. } => {
                Err(format!("{url} does not answer: {}", failure.unwrap_or_default()))
            }
        }
    }

    /// Succeeds once the endpoint routes only to other masters. An endpoint that routed to a single
    /// master, such as a virtual address, only has to answer.
    pub async fn check_master_removed(&self, node: &Node) -> Result<(), String> {
        let (api, url) = (node.api.clone()?, &self.url);
        if !self.is_load_balanced {
            return self.check_restored(node).await;
        }
        let own = match own_identity(&api, node).await {
            Ok(own) => own,
            Err(why) if node.component_status(Component::Apiserver).await.is_healthy() => {
                return Err(why);
            }
            // An apiserver that is down takes no connections anyway.
            Err(_) => return Ok(()),
        };
        match sample(&api, url, Some(&own), |answers| answers.this_master).await {
            Answers { this_master: true, .. } => Err(format!("{url} still leads to this master")),
            Answers { other_master: true, .. } => Ok(()),
            Answers { .. } => Err(format!("{url} leads to no other master")),
        }
    }
}

/// Sends batches of requests through an endpoint and notes which masters answer. A reply says
/// nothing about this master unless it is known which apiserver sent it.
async fn sample(
    api: &Api,
    url: &str,
    own: Option<&str>,
    is_enough: impl Fn(&Answers) -> bool,
) -> Answers {
    let mut answers = Answers::default();
    for _ in 0..MAX_BATCHES {
        for answer in join_all([url; BATCH_SIZE].map(|url| identity(api, url))).await {
            match answer {
                Ok(identity) if Some(&*identity) == own => answers.this_master = true,
                Ok(_) => answers.other_master = true,
                Err(reason) => answers.failure = Some(reason),
            }
        }
        if is_enough(&answers) || !answers.this_master && !answers.other_master {
            break;
        }
    }
    answers
}

async fn own_identity(api: &Api, node: &Node) -> Result<String, String> {
    identity(api, &format!("https://{}", node.apiserver())).await
}

/// The address that the answering apiserver gives as its own.
async fn identity(api: &Api, url: &str) -> Result<String, String> {
    let reply = api.http.get(&format!("{url}/api"), &[], REQUEST_TIMEOUT).await?;
    reply.healthy()?;
    let versions: Value = serde_json::from_str(&reply.body).unwrap_or_default();
    let address = versions["serverAddressByClientCIDRs"][0]["serverAddress"].as_str();
    address.map(Into::into).ok_or("the reply is not from an apiserver".into())
}
