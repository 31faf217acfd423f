//! Bringing back a master whose certificates have expired. Until most masters have been renewed,
//! etcd may have no quorum, so there is no lock to take and no health to prove. Expired certificates
//! are nothing to go back to, so only a renewal that itself fails is undone.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, sleep, timeout};

use super::{EVERY_CERTIFICATE, Renew, is_ours_to_renew, kubelet, list_by_expiry, readers};
use crate::change::Component::{self, Apiserver, ControllerManager, Etcd, Scheduler};
use crate::cluster::certificates::{expiry_in, to_pem};
use crate::engine::steps::{Executor, Operation, POLL_INTERVAL};
use crate::journal::etcd::known_cluster::KnownCluster;
use crate::journal::run::Run;
use crate::observe::master::Master;
use crate::observe::proposal::Proposal;
use crate::plan::Plan;
use crate::ports::{Env, Signal};
use crate::protocol::run::event::{Direction, Event, Fault, Step};
use crate::targets;

/// etcd reads its certificates again for each connection, and may be part of a working quorum.
const RESTARTED: [Component; 3] = [Apiserver, ControllerManager, Scheduler];
const GRACE: Duration = Duration::from_secs(5);

pub enum Health {
    Works,
    /// etcd has no quorum until these members have been renewed too.
    WaitsFor(Vec<String>),
    Broken(String),
}

/// The expired certificates, if this master is down. An ordinary renewal cannot run then.
pub async fn expired_on_broken_master(master: &Master) -> Vec<PathBuf> {
    let own = list_by_expiry(master).await.into_iter().filter(|it| is_ours_to_renew(master, it));
    let all = own.map(|it| (it.path, it.expires)).chain(kubelet::client_certificates(master.env));
    let expired = Vec::from_iter(all.filter(|it| it.1 <= master.env.now()).map(|(path, _)| path));
    if expired.is_empty() || why_down(master).await.is_none() { Vec::new() } else { expired }
}

pub struct Revive;

#[async_trait(?Send)]
impl Operation for Revive {
    async fn plan(&self, master: &Master, _: bool) -> Result<Proposal, Fault> {
        let renewal = super::plan_renewal_now(master, &targets::facts(master).await?).await?;
        let plan =
            Plan { side_files: renewal.side_files, disrupts: RESTARTED.into(), ..Plan::default() };
        Ok(Proposal::new(master, plan, None))
    }

    fn changes_master(&self) -> bool {
        false
    }

    fn label(&self, step: Step, run: &Run, usual: Option<String>) -> Option<String> {
        match (step, run.state.direction) {
            (Step::Restart, Direction::Forward) => Some("restart what uses them".into()),
            (Step::Verify, Direction::Forward) => Some("wait for the control plane".into()),
            (Step::Restart | Step::Verify, Direction::Undo) => None,
            _ => Renew { days: EVERY_CERTIFICATE }.label(step, run, usual),
        }
    }

    async fn write(&self, executor: &mut Executor<'_>, run: &mut Run) -> Result<(), Fault> {
        Renew { days: EVERY_CERTIFICATE }.write(executor, run).await
    }

    async fn restart(&self, executor: &mut Executor<'_>, run: &mut Run) -> Result<(), Fault> {
        if run.state.direction == Direction::Undo {
            return Ok(());
        }
        run.record(Event::Disrupting)?;
        let (node, began) = (executor.master.node().await, Instant::now());
        let is_etcd_stale = super::verify_served_certificate(&node, Etcd).await.is_err();
        let is_due = |it: Component| RESTARTED.contains(&it) || it == Etcd && is_etcd_stale;
        let old = Vec::from_iter(node.processes.iter().filter(|it| is_due(it.component)));
        old.iter().for_each(|process| process.signal(Signal::SIGTERM));
        while old.iter().any(|process| process.is_alive()) && began.elapsed() < GRACE {
            sleep(POLL_INTERVAL).await;
        }
        old.iter().for_each(|process| process.signal(Signal::SIGKILL));
        // The containers have been crashing, and only a new kubelet forgets their back-off.
        super::restart_kubelet(executor).await;
        if let Err(fault) = readers::restart_other_readers(executor, run).await {
            executor.log.note(&fault.message);
        }
        Ok(())
    }

    /// It only waits. The command reports what it then finds.
    async fn verify(&self, executor: &mut Executor<'_>, run: &mut Run) -> Result<(), Fault> {
        let began = Instant::now();
        while run.state.direction == Direction::Forward
            && began.elapsed() < executor.timeouts().verify
            && let Health::Broken(reason) = health(executor.master).await
        {
            executor.log.detail(&reason);
            sleep(POLL_INTERVAL * 4).await;
        }
        Ok(())
    }
}

pub async fn health(master: &Master) -> Health {
    // The clients that exist have the old credentials.
    let master = Master::new(master.env, master.settings.clone());
    let Some(reason) = why_down(&master).await else {
        return super::prove_all_served(&master.node().await)
            .await
            .map_or_else(Health::Broken, |()| Health::Works);
    };
    let (peers, mut missing) = (other_members(&master).await, Vec::new());
    for (name, socket) in &peers {
        missing.extend(awaits_renewal(master.env, *socket).await.then(|| name.clone()));
    }
    let node = master.node().await;
    let has_etcd = node.processes.iter().any(|it| it.component == Etcd)
        && node.component_status(Etcd).await.health.is_err();
    match has_etcd && missing.len() * 2 > peers.len() {
        true => Health::WaitsFor(missing),
        false => Health::Broken(reason),
    }
}

/// After a reboot, a kubelet with an expired certificate starts no member at all. A host that does
/// not answer has some other fault.
async fn awaits_renewal(env: Env, peer: SocketAddr) -> bool {
    match timeout(GRACE, env.net.connect_tcp(peer)).await {
        Ok(Ok(_)) => {
            let served = env.clients.served_certificate(&format!("https://{peer}")).await;
            let pem = served.map(|der| to_pem("CERTIFICATE", &der)).unwrap_or_default();
            expiry_in(env.fs, "/".as_ref(), pem.as_bytes()).is_some_and(|(at, _)| at <= env.now())
        }
        Ok(Err(error)) => error.kind() == ErrorKind::ConnectionRefused,
        Err(_) => false,
    }
}

async fn why_down(master: &Master) -> Option<String> {
    let node = master.node().await;
    for component in node.components() {
        if let Err(reason) = node.component_status(component).await.check_running_as_intended() {
            return Some(format!("{component}: {reason}"));
        }
    }
    None
}

/// The other members' names and peer addresses. Without a quorum, etcd may not list them.
async fn other_members(master: &Master) -> BTreeSet<(String, SocketAddr)> {
    let listed = async { master.etcd().await.ok()?.peer_urls().await.ok() }.await;
    let listed =
        listed.map(|all| Vec::from_iter(all.into_iter().map(|it| (it.member, it.address))));
    let known = || {
        let members = KnownCluster::load(master.env.fs, &master.settings.state_dir)?.members;
        Some(members.into_iter().filter_map(|it| Some((it.member.name, it.socket?))).collect())
    };
    let all = listed.or_else(known).unwrap_or_default().into_iter();
    all.filter(|(_, socket)| !master.env.net.is_local(socket.ip())).collect()
}
