//! Running a pod's own probes as the kubelet would.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::election::LeaderEvidence;
use super::local::{Node, ProbeFailure};
use crate::change::Component;
use crate::cluster::addresses;
use crate::cluster::http::REQUEST_TIMEOUT;
use crate::host::{files, process};
use crate::manifest::{Container, Probe, ProbeAction};
use crate::yaml;

const API_TIMEOUT: Duration = Duration::from_secs(1);

impl Node {
    /// Runs the container's probes, except the skipped ones, and returns the first failure.
    pub(super) async fn run_probes(
        &self,
        component: Component,
        container: &Container,
    ) -> Result<(), ProbeFailure> {
        let startup = container.probes.iter().find(|probe| probe.kind == "startup");
        for probe in &container.probes {
            if !self.skipped_probes.contains(&(component, probe.kind.into())) {
                self.probe(component, probe, startup.filter(|first| *first != probe)).await?;
            }
        }
        Ok(())
    }

    /// The kind (startup, liveness or readiness) of each probe that fails now.
    pub async fn failing_probes(&self, component: Component) -> Vec<String> {
        let mut failing = Vec::new();
        for probe in self.live_manifests.find(component).into_iter().flat_map(|(_, it)| &it.probes)
        {
            failing.extend(self.probe(component, probe, None).await.err().map(|it| it.kind.into()));
        }
        failing
    }

    /// The address that the kubelet probes when a probe names no host and the pod uses the host
    /// network.
    pub async fn pod_address(&self) -> IpAddr {
        let flag = process::kubelet_flag(self.env.processes, "node-ip");
        let given = flag.and_then(|list| list.split(',').next()?.parse::<IpAddr>().ok());
        if let Some(given) = given.filter(|address| !address.is_unspecified()) {
            return given;
        }
        // On a host with two networks, the Node's address may differ from the one that the
        // apiserver advertises.
        let ask = async {
            let (_, own) = self.own_node().await.ok()?;
            own.addresses.into_iter().find(|address| self.env.net.is_local(*address))
        };
        if self.node_address.get().is_none_or(|known| !self.env.net.is_local(known)) {
            self.node_address
                .set(tokio::time::timeout(API_TIMEOUT, Box::pin(ask)).await.ok().flatten());
        }
        let advertised = self.address().filter(|address| self.env.net.is_local(*address));
        self.node_address.get().or(advertised).unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// Runs one probe. The kubelet runs the other probes only after `startup` has passed, so the
    /// startup probe's tolerance is added to theirs.
    async fn probe(
        &self,
        component: Component,
        probe: &Probe,
        startup: Option<&Probe>,
    ) -> Result<(), ProbeFailure> {
        let mut target = match probe.action.target() {
            Some((Some(host), port)) if host.contains(':') => format!("[{host}]:{port}"),
            Some((Some(host), port)) => format!("{host}:{port}"),
            Some((None, port)) => SocketAddr::new(self.pod_address().await, port).to_string(),
            None => return Ok(()),
        };
        let (began, mut is_busy) = (Instant::now(), false);
        let outcome = if let ProbeAction::Http { https, path, headers, .. } = &probe.action {
            target = format!("{}://{target}{path}", if *https { "https" } else { "http" });
            let reply = self.http.get(&target, headers, REQUEST_TIMEOUT).await;
            if let Ok(reply) = &reply {
                if reply.failing().eq(["sched-handler-sync"])
                    && self.is_unready_standby(component).await
                {
                    return Ok(());
                }
                is_busy = matches!(reply.status, 429 | 500..);
            }
            reply.and_then(|reply| reply.healthy())
        } else {
            addresses::accepts(self.env.net, &target)
                .await
                .then_some(())
                .ok_or("no connection".into())
        };
        outcome.map_err(|reason| ProbeFailure {
            kind: probe.kind,
            reason: format!("its {} probe, {target}: {reason}", probe.kind),
            tolerance: match is_busy || began.elapsed() >= REQUEST_TIMEOUT {
                true => {
                    probe.failure_timeout
                        + startup.map(|first| first.failure_timeout).unwrap_or_default()
                }
                false => Duration::ZERO,
            },
        })
    }

    /// Whether this is a standby with `delayCacheUntilActive` in its config file. It fills its
    /// caches only when it becomes leader, so it is not ready until then.
    async fn is_unready_standby(&self, component: Component) -> bool {
        let text = self
            .live_manifests
            .host_file(component, "config")
            .and_then(|path| files::read(self.env.fs, &path).ok());
        let config: Value = text.and_then(|text| yaml::read(&text).ok()).unwrap_or_default();
        config["delayCacheUntilActive"] == true
            && self.leadership(component, LeaderEvidence::MetricsOrHostName).await.is_none()
    }
}
