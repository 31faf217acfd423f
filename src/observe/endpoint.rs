//! The addresses that clients share, such as a load balancer's, and whether they lead to this master.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use http::Uri;
use serde_json::Value;
use tokio::time::sleep;

use super::local::Node;
use super::masters;
use crate::cluster::api::Api;
use crate::cluster::http::PATIENCE;
use crate::host::{detect, process};
use crate::ports::Fs;
use crate::profile::Profile;
use crate::profile::config::Settings;
use crate::protocol::run::baseline::Endpoint;
use crate::text::unbracket;

/// Requests that are sent together, so that a balancer which counts connections spreads them too.
const BATCH: usize = 4;
/// A balancer that picks one of five masters by chance misses this one once in a thousand looks.
const BATCHES: usize = 8;
const RETRY: Duration = Duration::from_secs(1);

/// Who answered through an endpoint.
#[derive(Default)]
struct Answers {
    this_master: bool,
    another: bool,
    failure: Option<String>,
}

/// The one that `health` asks.
pub fn main_url(settings: &Settings, node: &Node) -> Option<String> {
    let given = settings.balancer.endpoint.as_ref().map(|url| url.trim_end_matches('/').into());
    given.or_else(|| match &settings.profile.endpoint_variable {
        Some(variable) => {
            from_variable(node.env.fs, &settings.profile, variable, node.apiserver().port())
        }
        None => node.api.as_ref().ok().map(|api| api.configured.clone()),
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

/// How clients come in now.
#[derive(Default)]
pub struct Noted {
    pub answering: Vec<Endpoint>,
    /// Each with the reason. Some balancers take no connections from their own servers.
    pub silent: Vec<String>,
    /// Why this master's return could not be proven, although that is expected.
    pub unprovable: Option<String>,
}

impl Noted {}

/// One lost answer must not cost the proof, so whatever fails is asked again.
pub async fn note(settings: &Settings, node: &Node) -> Noted {
    let Ok(api) = &node.api else { return Noted::default() };
    let own = match own_identity(api, node).await {
        Err(_) => own_identity(api, node).await,
        known => known,
    };
    let look = async |url: String| {
        let balances = |seen: &Answers| seen.this_master && seen.another;
        let mut seen = sample(api, &url, own.as_deref().ok(), balances).await;
        if seen.failure.is_some() && !balances(&seen) {
            sleep(RETRY).await;
            let again = sample(api, &url, own.as_deref().ok(), balances).await;
            seen.this_master |= again.this_master;
            seen.another |= again.another;
        }
        (Endpoint { balances_here: balances(&seen), url }, seen)
    };
    let mut noted = Noted::default();
    for (endpoint, seen) in join_all(urls(settings, node, api).await.into_iter().map(look)).await {
        if seen.this_master || seen.another {
            noted.answering.push(endpoint);
            continue;
        }
        let reason =
            format!("{} does not answer: {}", endpoint.url, seen.failure.unwrap_or_default());
        if settings.balancer.endpoint.is_some() && main_url(settings, node) == Some(endpoint.url) {
            noted.unprovable = Some(reason);
        } else {
            noted.silent.push(reason);
        }
    }
    let unknown = own.err().filter(|_| !noted.answering.is_empty());
    let unknown = unknown.map(|why| format!("its apiserver does not give its address: {why}"));
    Noted { unprovable: noted.unprovable.take().or(unknown), ..noted }
}

/// From the settings, the kubeconfigs and kubeadm's record, less those that are one master's own.
async fn urls(settings: &Settings, node: &Node, api: &Api) -> BTreeSet<String> {
    let port = node.apiserver().port();
    let kubelet = async {
        Api::open(node.env, process::kubelet_flag(node.env.processes, "kubeconfig")?.as_ref())
            .await
            .ok()
    };
    let kubeadm = async { api.control_plane_endpoint().await.ok()? };
    let kubeadm = tokio::time::timeout(PATIENCE, kubeadm).await.ok().flatten().map(|host| {
        let has_port = host.parse::<Uri>().is_ok_and(|url| url.port().is_some());
        if has_port { format!("https://{host}") } else { format!("https://{host}:{port}") }
    });
    let named = [main_url(settings, node), kubelet.await.map(|api| api.configured), kubeadm];

    let peers = masters::find(node).await.unwrap_or_default().peers;
    let hosts: Vec<_> = peers.iter().map(|peer| peer.address).chain(node.address()).collect();
    let mut urls = BTreeSet::new();
    for url in named.into_iter().flatten().chain([api.configured.clone()]) {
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
    /// Whether it does again what it did before.
    pub async fn is_restored(&self, node: &Node) -> Result<(), String> {
        let (api, url) = (node.api.clone()?, &self.url);
        let own = match self.balances_here {
            true => Some(own_identity(&api, node).await?),
            false => None,
        };
        let is_enough = |seen: &Answers| seen.this_master || seen.another && !self.balances_here;
        match sample(&api, url, own.as_deref(), is_enough).await {
            seen if is_enough(&seen) => Ok(()),
            Answers { another: true, .. } => Err(format!("{url} leads only to other masters")),
            Answers { failure, .. } => {
                Err(format!("{url} does not answer: {}", failure.unwrap_or_default()))
            }
        }
    }

    /// Whether it does without this master. One that led to a single master need only answer.
    pub async fn is_left(&self, node: &Node) -> Result<(), String> {
        let (api, url) = (node.api.clone()?, &self.url);
        if !self.balances_here {
            return self.is_restored(node).await;
        }
        // One that is down takes no connections.
        let Ok(own) = own_identity(&api, node).await else { return Ok(()) };
        match sample(&api, url, Some(&own), |seen| seen.this_master).await {
            Answers { this_master: true, .. } => Err(format!("{url} still leads to this master")),
            Answers { another: true, .. } => Ok(()),
            Answers { .. } => Err(format!("{url} leads to no other master")),
        }
    }
}

/// With others in the pool, an answer says nothing of this master unless it is known whose it is.
async fn sample(
    api: &Api,
    url: &str,
    own: Option<&str>,
    is_enough: impl Fn(&Answers) -> bool,
) -> Answers {
    let mut seen = Answers::default();
    for _ in 0..BATCHES {
        for answer in join_all([url; BATCH].map(|url| identity(api, url))).await {
            match answer {
                Ok(identity) if Some(&*identity) == own => seen.this_master = true,
                Ok(_) => seen.another = true,
                Err(reason) => seen.failure = Some(reason),
            }
        }
        if is_enough(&seen) || !seen.this_master && !seen.another {
            break;
        }
    }
    seen
}

async fn own_identity(api: &Api, node: &Node) -> Result<String, String> {
    identity(api, &format!("https://{}", node.apiserver())).await
}

/// The address that the answering apiserver gives as its own.
async fn identity(api: &Api, url: &str) -> Result<String, String> {
    let reply = api.http.get(&format!("{url}/api"), &[], PATIENCE).await?;
    reply.healthy()?;
    let versions: Value = serde_json::from_str(&reply.body).unwrap_or_default();
    let address = versions["serverAddressByClientCIDRs"][0]["serverAddress"].as_str();
    address.map(Into::into).ok_or("the answer is no apiserver's".into())
}
