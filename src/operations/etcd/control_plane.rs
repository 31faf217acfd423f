//! Stopping this host's member and what caches its data, so that they stay stopped, and starting
//! them again.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::local_member::LocalMember;
use super::{Context, failure};
use crate::change::Component::{self, Apiserver, ControllerManager, Etcd, Scheduler};
use crate::cluster::etcd::Etcd as Client;
use crate::engine::steps::POLL_INTERVAL;
use crate::host::manifests::Manifests;
use crate::host::{agents, own_processes, parked};
use crate::journal::etcd::recovery::{Recovery, Stopped};
use crate::operations::encryption::retired::Reinstated;
use crate::ports::Signal;
use crate::ports::units::UnitState;
use crate::protocol::run::event::Fault;

/// etcd comes last: it waits for its clients to go.
const API: [Component; 3] = [Scheduler, ControllerManager, Apiserver];
/// They have nothing to save, and an apiserver would wait for its watches.
const API_GRACE: Duration = Duration::from_secs(2);
/// It hands over its leadership, and writes its database out.
const ETCD_GRACE: Duration = Duration::from_secs(15);
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

impl Context<'_> {
    /// Records its intent, and stops the member. With `api`, it stops the other components too.
    pub(super) async fn stop(
        &self,
        member: &LocalMember,
        recovery: &mut Recovery,
        api: bool,
    ) -> Result<(), Fault> {
        let (env, stopped) = (self.master.env, &mut recovery.stopped);
        for unit in &self.master.profile().agents.units {
            if !stopped.agents.contains(unit) && env.units.state(unit).await? == UnitState::Running
            {
                stopped.agents.push(unit.clone());
            }
        }
        (stopped.member, stopped.unit) = (true, member.unit().map(Into::into));
        stopped.api |= api && !self.manifests(&API).is_empty();
        self.save(recovery)?;

        let stopped = &recovery.stopped;
        let agents = Vec::from_iter(stopped.agents.iter().map(String::as_str));
        let units = [&agents[..], member.unit().as_slice()].concat();
        if !units.is_empty() {
            agents::hold(env, &units).await?;
        }
        for unit in agents {
            env.units.stop(unit, self.master.settings.timeouts.agents).await?;
        }
        let api = if stopped.api { &API[..] } else { &[] };
        let manifests = self.manifests(&[api, &[Etcd]].concat());
        manifests.iter().try_for_each(|path| parked::park(env.fs, path))?;
        // It may be about to start a container that keeps crashing. A new one also has no back-off.
        if !manifests.is_empty() {
            self.restart_kubelet().await?;
        }
        self.end_processes(api, API_GRACE).await?;
        match member.unit() {
            Some(unit) => Ok(env.units.stop(unit, self.master.settings.timeouts.agents).await?),
            None => self.end_processes(&[Etcd], ETCD_GRACE).await,
        }
    }

    pub(super) async fn start_member(&self, member: &LocalMember) -> Result<(), Fault> {
        let env = self.master.env;
        self.manifests(&[Etcd]).iter().try_for_each(|path| parked::unpark(env.fs, path))?;
        let Some(unit) = member.unit() else { return Ok(()) };
        agents::release_hold(env, &[unit]).await?;
        // Its job ends only once the member has quorum, and the caller waits for that itself.
        let started = env.units.start(unit, Duration::from_secs(5)).await;
        match env.units.state(unit).await? {
            UnitState::Running => Ok(()),
            _ => Ok(started?),
        }
    }

    /// Starts all but the member. The kubelet has a cache of the API too.
    pub(super) async fn start_the_rest(&self, stopped: &Stopped) -> Result<(), Fault> {
        let env = self.master.env;
        if stopped.api {
            self.manifests(&API).iter().try_for_each(|path| parked::unpark(env.fs, path))?;
            self.restart_kubelet().await?;
        }
        if !stopped.agents.is_empty() {
            agents::release_hold(env, &Vec::from_iter(stopped.agents.iter().map(String::as_str)))
                .await?;
        }
        for unit in stopped.agents.iter().rev() {
            env.units.start(unit, self.master.settings.timeouts.agents).await?;
        }
        Ok(())
    }

    /// Restored data may be from before a rotation. The apiserver must still be stopped.
    pub(super) async fn reinstate_keys(&self, etcd: &Rc<Client>) -> Result<(), Fault> {
        let find = async || Reinstated::find(self.master, etcd).await;
        let Some(it) = self.retry(self.master.settings.timeouts.cluster, find).await? else {
            return Ok(());
        };
        it.write(self.master.env.fs)?;
        it.describe_missing().inspect(|warning| self.log.note(warning));
        if !it.keys.is_empty() {
            self.log.note(&format!(
                "the restored data needs the retired {}, which is back in {}; once every master \
                 is back, run `quorate rotate encryption-key`",
                crate::list(it.keys),
                it.path.display()
            ));
        }
        Ok(())
    }

    /// As `start_the_rest`, and waits until they work. The inner error says what does not: that is
    /// for a change to repair, which an open recovery would prevent.
    pub(super) async fn start_api(&self, stopped: &Stopped) -> Result<Result<(), Fault>, Fault> {
        if !stopped.api {
            return self.start_the_rest(stopped).await.map(Ok);
        }
        let start = self.start_the_rest(stopped);
        self.step("start the apiserver, the controller-manager and the scheduler", start).await?;
        let all_work = async || {
            let node = self.master.node().await;
            for component in node.components() {
                let works = node.component_status(component).await.check_running_as_intended();
                works.map_err(|reason| format!("{component}: {reason}"))?;
            }
            Ok(())
        };
        let proof = self.step(
            "prove that they work",
            self.retry(self.master.settings.timeouts.verify, all_work),
        );
        let advice = |fault: Fault| {
            failure(format!(
                "etcd is back, but this master is not healthy: {}\nSee `quorate doctor`.",
                fault.message
            ))
        };
        Ok(proof.await.map_err(advice))
    }

    fn manifests(&self, components: &[Component]) -> Vec<PathBuf> {
        let sources =
            Manifests::live(self.master.env.fs, self.master.profile()).sources.into_iter();
        let wanted = sources.filter(|it| components.iter().any(|c| it.pod.container(*c).is_some()));
        wanted.map(|source| source.path).collect()
    }

    async fn restart_kubelet(&self) -> Result<(), Fault> {
        let (units, kubelet) = (self.master.env.units, &self.master.profile().kubelet);
        if units.state(kubelet).await? == UnitState::Running {
            units.reset(kubelet).await;
            units.restart(kubelet, self.master.settings.timeouts.agents).await?;
        }
        Ok(())
    }

    /// Returns once two looks in a row have found none.
    async fn end_processes(&self, components: &[Component], grace: Duration) -> Result<(), Fault> {
        let (env, began) = (self.master.env, Instant::now());
        let live = Manifests::live(env.fs, self.master.profile());
        let (mut told, mut clear_looks) = (Vec::new(), 0);
        while clear_looks < 2 && !components.is_empty() {
            let mut running = own_processes::own(env, &live, None);
            running.retain(|process| components.contains(&process.component));
            clear_looks = if running.is_empty() { clear_looks + 1 } else { 0 };
            for process in running {
                if began.elapsed() >= grace + KILL_TIMEOUT {
                    return Err(failure(format!("{} does not stop", process.component)));
                } else if began.elapsed() >= grace {
                    process.signal(Signal::SIGKILL);
                } else if !told.contains(&process.identity) {
                    process.signal(Signal::SIGTERM);
                    told.push(process.identity);
                }
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}
