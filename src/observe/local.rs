//! Checks this master's components through the process itself, its health endpoint, and its pod's
//! probes. The mirror pod is never used.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use super::leader;
use crate::cause;
use crate::change::{Component, Flags, Setting};
use crate::cluster::api::{Api, Lease, NodeView};
use crate::cluster::etcd::{Etcd, Member};
use crate::cluster::http::{Http, REQUEST_TIMEOUT};
use crate::host::manifests::Manifests;
use crate::host::process::Process;
use crate::manifest::{Container, Probe, ProbeAction, is_expanded};
use crate::ports::{Env, Network};
use crate::protocol::run::baseline::OldInstances;
use crate::text::unbracket;

#[derive(Debug, Clone)]
pub struct ComponentStatus {
    /// The process that runs with the arguments in the manifest.
    pub process: Option<Process>,
    /// Whether the only running process is an old one: it has other arguments, or is being
    /// replaced.
    pub has_only_old_process: bool,
    pub health: Result<(), String>,
    pub probes: Result<(), ProbeFailure>,
}

impl ComponentStatus {
    /// Whether the health endpoint passes, whichever arguments the process has.
    pub fn is_healthy(&self) -> bool {
        self.health.is_ok()
    }

    /// Succeeds if the health endpoint and the pod's probes pass.
    pub fn check_health_and_probes(&self) -> Result<(), String> {
        self.health.clone().and(self.probes.clone().map_err(|failure| failure.reason))
    }

    /// Succeeds if the process matches the manifest, is healthy, and passes the kubelet's probes.
    pub fn check_running_as_intended(&self) -> Result<(), String> {
        match (&self.process, self.has_only_old_process) {
            (Some(_), _) => self.check_health_and_probes(),
            (None, true) => Err("the old process still runs".into()),
            (None, false) => Err("no process".into()),
        }
    }
}

impl OldInstances {
    fn includes(&self, process: &Process) -> bool {
        // A process whose pod can no longer be read is exiting.
        let in_pod = |uid: &String| process.pod_uid().is_none_or(|own| own == *uid);
        self.processes.contains(&process.identity)
            || self.pods.get(&process.component).is_some_and(in_pod)
    }
}

/// A snapshot of this master. A client that could not be created holds the error instead.
pub struct Node {
    pub env: Env,
    pub live_manifests: Manifests,
    pub processes: Vec<Process>,
    pub retired: OldInstances,
    /// Probes that are not run, by component and probe kind.
    pub skipped_probes: BTreeSet<(Component, String)>,
    /// The address of the Node object, cached once the API has returned it.
    pub node_address: Rc<Cell<Option<IpAddr>>>,
    pub http: Http,
    pub api: Result<Rc<Api>, String>,
    pub etcd: Result<Rc<Etcd>, String>,
}

impl Node {
    pub fn member(&self) -> Option<Member> {
        self.etcd.as_ref().ok()?.members().into_iter().find(|it| it.is_local(self.env.net))
    }

    /// Whether etcd runs on the masters (stacked), rather than as an external cluster.
    pub fn is_stacked(&self) -> bool {
        let apiserver = self.live_manifests.flags(Component::Apiserver);
        // A template that failed to render leaves no manifest.
        let may_be = apiserver.last("etcd-servers").is_none()
            || uses_only_local_etcd(self.env.net, &apiserver);
        self.member().is_some() && (may_be || self.live_manifests.find(Component::Etcd).is_some())
    }

    /// The components that this master should run. etcd may run outside a pod.
    pub fn components(&self) -> BTreeSet<Component> {
        let here = |component: &Component| {
            self.live_manifests.find(*component).is_some()
                || (*component == Component::Etcd && self.member().is_some())
        };
        Component::CONTROL_PLANE.into_iter().filter(here).collect()
    }

    /// The address of this master's own apiserver.
    pub fn apiserver(&self) -> SocketAddr {
        let mut flags = self.live_manifests.flags(Component::Apiserver);
        // The kubelet expands `$(VAR)`, so only the process's arguments show the real value.
        if flags.last("bind-address").is_some_and(is_expanded)
            && let Some(it) = self.processes.iter().find(|it| it.component == Component::Apiserver)
        {
            flags = Flags::parse(&it.args);
        }
        SocketAddr::new(bind_address(&flags), secure_port(Component::Apiserver, &flags))
    }

    /// The apiserver on another master. All masters are assumed to use the same port.
    pub fn apiserver_at(&self, address: IpAddr) -> SocketAddr {
        SocketAddr::new(address, self.apiserver().port())
    }

    pub async fn own_node(&self) -> Result<(Rc<Api>, NodeView), String> {
        let none = || {
            format!(
                "no Node {} has an address of this host",
                self.live_manifests.node_name(self.env,)
            )
        };
        Ok((self.api.clone()?, self.find_own_node().await?.ok_or_else(none)?))
    }

    /// This master's Node object. A Node whose addresses all belong to another host is ignored,
    /// because a wrong name would drain another machine.
    pub async fn find_own_node(&self) -> Result<Option<NodeView>, String> {
        let (api, name) = (self.api.clone()?, self.live_manifests.node_name(self.env));
        let found = api.node(&name).await.map_err(|error| cause::chain(&error))?;
        let is_here = |found: &NodeView| {
            found.addresses.is_empty()
                || found.addresses.iter().copied().any(|it| self.env.net.is_local(it))
        };
        Ok(found.filter(is_here))
    }

    /// The running kubelet's `/configz`, asked for through the API as `kubectl logs` would be.
    pub async fn kubelet_config(&self) -> Result<serde_json::Value, String> {
        let (api, own) = self.own_node().await?;
        api.kubelet_config(&own.name).await.map_err(|error| cause::chain(&error))
    }

    /// The address by which the other masters know this one.
    pub fn address(&self) -> Option<IpAddr> {
        let running =
            self.processes.iter().filter(|process| process.component == Component::Apiserver);
        let mut flags = running
            .map(|p| Flags::parse(&p.args))
            .chain([self.live_manifests.flags(Component::Apiserver)]);
        let advertised = flags.find_map(|flags| flags.last("advertise-address")?.parse().ok());
        // Prefer the etcd member's address: apiservers may advertise a shared virtual address, but
        // etcd members cannot.
        self.member().and_then(|member| member.address).or(advertised)
    }

    pub async fn component_status(&self, component: Component) -> ComponentStatus {
        let container = self.live_manifests.find(component).map(|(_, container)| container);
        let intended = container.and_then(Container::arguments).map(|args| Flags::parse(&args));
        let running = || self.processes.iter().filter(|process| process.component == component);
        let as_intended = |process: &&Process| {
            intended.as_ref().is_none_or(|flags| flags_match(&Flags::parse(&process.args), flags))
                && !self.retired.includes(process)
        };
        let process = running().filter(as_intended).min_by_key(|process| process.age).cloned();
        let stale = process.is_none() && running().next().is_some();

        let health = match process.as_ref().or(running().next()) {
            Some(process) => self.health(component, &Flags::parse(&process.args)).await,
            // etcd outside a pod may run under any name.
            None if component == Component::Etcd => {
                self.health(component, &Flags::parse(&[])).await
            }
            None => Err("no process".into()),
        };
        let probes = match container.filter(|_| health.is_ok()) {
            Some(container) => self.run_probes(component, container).await,
            None => Ok(()),
        };
        ComponentStatus { process, has_only_old_process: stale, health, probes }
    }

    /// Why a component is unhealthy or has run for less than `settle`. `None` if it has settled.
    pub async fn unsettled_reason(&self, component: Component, settle: Duration) -> Option<String> {
        let status = self.component_status(component).await;
        let young = status.process.is_some_and(|process| process.age < settle);
        let reason = status.health.err().or(young.then(|| "just started".into()))?;
        Some(format!("{component}: {reason}"))
    }

    /// The component's leader-election Lease. `None` if it does not use leader election.
    pub async fn lease(&self, component: Component) -> Option<Result<Option<Lease>, String>> {
        let (namespace, name) =
            leader::lease_name(component, &self.live_manifests.flags(component))?;
        let read = async {
            self.api.clone()?.lease(&namespace, &name).await.map_err(|e| cause::chain(&e))
        };
        Some(read.await)
    }

    pub async fn metrics(&self, component: Component, flags: &Flags) -> Option<String> {
        let server = SocketAddr::new(bind_address(flags), secure_port(component, flags));
        let http = &self.api.as_ref().ok()?.for_components;
        let reply =
            http.get(&format!("https://{server}/metrics"), &[], REQUEST_TIMEOUT).await.ok()?;
        (reply.status == 200).then_some(reply.body)
    }

    async fn health(&self, component: Component, flags: &Flags) -> Result<(), String> {
        let server = SocketAddr::new(bind_address(flags), secure_port(component, flags));
        let outcome = match component {
            Component::Etcd => {
                let member = self.member().ok_or("this master is not among etcd's members")?;
                return self.etcd.clone()?.health(&member).await;
            }
            Component::Apiserver => self.api.clone()?.health(server).await,
            // Its health port is optional. What it reports through the API proves it.
            Component::Kubelet => Ok(()),
            _ => self.healthz(component, flags, server.ip()).await.flatten(),
        };
        outcome.map_err(|reason| format!("{server}: {reason}"))
    }

    /// Checks the health endpoint of a controller-manager or scheduler. The outer error means that
    /// it did not answer; the inner error, that it answered and is unhealthy.
    pub async fn healthz(
        &self,
        component: Component,
        flags: &Flags,
        address: IpAddr,
    ) -> Result<Result<(), String>, String> {
        let (scheme, port) = match secure_port(component, flags) {
            0 => {
                let usual = if component == Component::Scheduler { 10251 } else { 10252 };
                ("http", flags.last("port").and_then(|port| port.parse().ok()).unwrap_or(usual))
            }
            port => ("https", port),
        };
        let server = SocketAddr::new(address, port);
        let ask = async |path| {
            self.http.get(&format!("{scheme}://{server}{path}"), &[], REQUEST_TIMEOUT).await
        };
        let mut reply = None;
        for path in
            health_paths(self.live_manifests.find(component).map(|(_, container)| container))
        {
            if !matches!(reply.insert(ask(path).await?).status, 401 | 403 | 404) {
                break;
            }
        }
        Ok(reply.map_or(Ok(()), |reply| reply.healthy()))
    }
}

/// The health paths to try, starting with the one that the pod's probes use. A new scheduler may
/// lack `/healthz`, and an old one lacks `/livez`.
fn health_paths(container: Option<&Container>) -> Vec<&'static str> {
    let mut paths = vec!["/healthz", "/livez"];
    let asks_livez =
        |probe: &Probe| matches!(&probe.action, ProbeAction::Http { path, .. } if path == "/livez");
    if container.is_some_and(|container| container.probes.iter().any(asks_livez)) {
        paths.reverse();
    }
    paths
}

/// Whether the apiserver depends on this host's etcd member alone.
pub fn uses_only_local_etcd(net: &dyn Network, apiserver: &Flags) -> bool {
    let is_local = |url: &str| {
        let host =
            url.trim().parse::<http::Uri>().ok().and_then(|url| url.host().map(str::to_owned));
        host.is_some_and(|host| {
            host == "localhost" || unbracket(&host).parse().is_ok_and(|it| net.is_local(it))
        })
    };
    let mut servers = apiserver.named("etcd-servers").flat_map(|flag| flag.entries()).peekable();
    servers.peek().is_some() && servers.all(is_local)
}

/// Whether a process has exactly a manifest's flags, ignoring values that the kubelet expands.
fn flags_match(process: &Flags, manifest: &Flags) -> bool {
    process.names().chain(manifest.names()).all(|name| {
        let setting = Setting::Flag(name.into());
        let intended = manifest.read(&setting);
        intended.iter().any(|value| is_expanded(value)) || process.read(&setting) == intended
    })
}

/// Where a process on this master can be reached.
pub fn bind_address(flags: &Flags) -> IpAddr {
    let bound = flags.last("bind-address").and_then(|address| address.parse::<IpAddr>().ok());
    bound.filter(|address| !address.is_unspecified()).unwrap_or(Ipv4Addr::LOCALHOST.into())
}

pub fn secure_port(component: Component, flags: &Flags) -> u16 {
    flags.last("secure-port").and_then(|port| port.parse().ok()).unwrap_or(match component {
        Component::Etcd => 2379,
        Component::Apiserver => 6443,
        Component::ControllerManager => 10257,
        Component::Scheduler => 10259,
        Component::Kubelet => 10250,
    })
}

#[derive(Debug, Clone)]
pub struct ProbeFailure {
    pub kind: &'static str,
    pub reason: String,
    /// How long the kubelet would let this probe fail. Zero for a failure that waiting will not
    /// fix.
    pub tolerance: Duration,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::ENV;

    fn flags(line: &str) -> Flags {
        Flags::parse(&line.split(' ').map(Into::into).collect::<Vec<_>>())
    }

    #[test]
    fn a_process_with_an_extra_or_missing_flag_does_not_match_the_manifest() {
        assert!(flags_match(&flags("--a=1 --b"), &flags("--b --a 1")));
        assert!(!flags_match(&flags("--a=1 --b"), &flags("--a=1")));
        assert!(!flags_match(&flags("--a=1"), &flags("--a=1 --b")));
        assert!(flags_match(&flags("--a=192.0.2.1"), &flags("--a=$(POD_IP)")));
    }

    #[test]
    fn the_path_of_the_pods_own_probe_is_asked_first() {
        let first = |probe: &str| {
            let text = format!("kind: Pod\nspec: {{containers: [{{livenessProbe: {{{probe}}}}}]}}");
            health_paths(crate::manifest::Pod::parse(&text).unwrap().containers.first())[0]
        };
        assert_eq!(first("httpGet: {port: 10259, path: /livez}"), "/livez");
        assert_eq!(first("tcpSocket: {port: 10259}"), "/healthz");
    }

    #[test]
    fn an_apiserver_with_a_remote_etcd_endpoint_does_not_depend_on_the_local_member() {
        let depends =
            |servers| uses_only_local_etcd(ENV.net, &flags(&format!("--etcd-servers={servers}")));
        assert!(depends("https://127.0.0.1:2379") && depends("http://localhost:2379"));
        assert!(!depends("https://127.0.0.1:2379,https://192.0.2.12:2379"));
    }

    #[test]
    fn a_component_is_asked_where_its_own_flags_make_it_listen() {
        let bound = flags("--bind-address=192.0.2.1 --secure-port=443");
        assert_eq!(bind_address(&bound).to_string(), "192.0.2.1");
        assert_eq!(secure_port(Component::Apiserver, &bound), 443);
        assert_eq!(bind_address(&flags("--bind-address=::")).to_string(), "127.0.0.1");
    }
}
