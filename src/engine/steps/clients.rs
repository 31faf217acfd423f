//! Holding a restarted apiserver to what its clients could do before.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::SignedDuration;
use tokio::time::{Instant, sleep};

use super::{Executor, TICK, broke};
use crate::change::{Component, Guard};
use crate::checks::Check;
use crate::host::process;
use crate::journal::run::Run;
use crate::observe::clients::{self, Apiserver, Proof};
use crate::observe::local::Node;
use crate::observe::masters;
use crate::observe::startup::Progress;
use crate::plan::Plan;
use crate::profile::config::Timeouts;
use crate::protocol::run::baseline::{self, Ability};
use crate::protocol::run::event::{Direction, Fault, Planned};
use crate::protocol::run::goal::Work;

const APISERVER: Component = Component::Apiserver;
/// An answer may be lost in an election, or to a moment's load.
const TRIES: u32 = 3;
const UNANSWERED: Duration = Duration::from_secs(30);
/// A token must not expire between one look and the next.
const EXPIRY_MARGIN: SignedDuration = SignedDuration::from_mins(10);

impl Executor<'_> {
    pub(super) async fn note_clients(
        &self,
        run: &Run,
        node: &Node,
        plan: &Plan,
    ) -> Result<Vec<Ability>, Fault> {
        let (options, goal) = (&run.start.options, &run.start.goal);
        // The node's state is not the one to keep, or nothing could bring that back.
        let pointless = !run.start.inherits.is_empty()
            || matches!(goal.work(), Some(Work::Command { .. }))
            || options.accepts(Guard::Clients);
        let Some(api) = node.api.as_ref().ok().filter(|_| !pointless) else {
            return Ok(Vec::new());
        };
        let is_ready = is_ready(node).await;
        let nothing_works = || {
            self.log.note("the apiserver does not serve now, so nothing is asked of its clients");
            Ok(Vec::new())
        };
        // One that is not ready may still serve clients, and its successor is held to that.
        if !is_ready && !plan.restarts.contains(&APISERVER) {
            return nothing_works();
        }
        self.log.detail("noting what works through the apiserver");
        let server = Apiserver { api, address: node.apiserver() };
        let masters = masters::find(node).await.unwrap_or_default();
        let peers: Vec<_> = masters.peers.iter().map(|peer| peer.address).collect();
        let kubeconfig =
            process::kubelet_flag(self.master.env.processes, "kubeconfig").map(Into::into);
        let (name, mut tries) = (node.live.node_name(self.master.env), 1);
        let reason = loop {
            match clients::note(server, &peers, kubeconfig.clone(), (&name, node.address())).await {
                Ok(mut abilities) => {
                    abilities.retain(|ability| !ability.guards().any(|g| options.accepts(g)));
                    let reverts = goal.is_revert();
                    abilities.retain(|ability| !reverts || !ability.may_be_reverted());
                    return Ok(abilities);
                }
                Err(_) if !is_ready => return nothing_works(),
                Err(reason) if tries == TRIES => break reason,
                Err(_) => tries += 1,
            }
            sleep(TICK * 4).await;
        };
        let summary = "what works through the apiserver cannot be noted, so it could not be proven";

        let check = Check::guard(Guard::Clients, summary)
            .evidence([reason])
            .next("If quorate has an account of its own, apply its rbac.yaml again.");
        self.refuse_unprovable(run, check).map(|()| Vec::new())
    }
}

/// One failed look may be an election in etcd, and must not cost the whole proof.
async fn is_ready(node: &Node) -> bool {
    for _ in 0..TRIES {
        let status = node.sight(APISERVER).await;
        if status.works() || status.process.is_none() && !status.stale {
            return status.works();
        }
        sleep(TICK * 8).await;
    }
    false
}

/// How long an ability may go without an answer.
fn answer_timeout(
    timeouts: Timeouts,
    direction: Direction,
    restarts: &BTreeSet<Component>,
    drained: bool,
) -> Duration {
    // An apiserver that outlives its etcd is ready again before it serves every resource. Each has a
    // connection of its own, which backs off for up to two minutes.
    let reconnects = restarts.contains(&Component::Etcd) && !restarts.contains(&APISERVER);
    match direction {
        // A rollback has nothing better to go to.
        Direction::Undo => timeouts.verify,
        Direction::Forward if reconnects => timeouts.verify,
        // The very pod that serves a webhook may have gone down.
        Direction::Forward if drained => timeouts.cluster,
        Direction::Forward => timeouts.cluster.min(UNANSWERED),
    }
}

/// The proof for one go at verifying.
pub(super) struct ClientProof {
    abilities: Vec<Ability>,
    proof: Proof,
    timeout: Duration,
    /// The process that is being asked, and whether all has been shown for it.
    process: Option<baseline::Identity>,
    shown: bool,
}

impl ClientProof {
    pub fn new(live: &Executor, run: &Run, planned: &Planned) -> Self {
        let mut abilities = planned.clients.clone();
        let state = &run.state;
        // Until its own stage, the old apiserver need not get on with the new etcd.
        let comes_later = !planned.restarts.contains(&APISERVER)
            && state.planned.as_ref().is_some_and(|whole| whole.restarts.contains(&APISERVER));
        abilities.retain(|ability| match (state.direction, ability) {
            _ if !planned.disrupts.contains(&APISERVER) => false,
            (_, Ability::OldToken { expires, .. }) if *expires < run.env.now() + EXPIRY_MARGIN => {
                false
            }
            (Direction::Forward, _) => !comes_later,
            // A person has looked, and the token's account may have been made anew meanwhile.
            (Direction::Undo, Ability::OldToken { .. }) => !state.second_try,
            (Direction::Undo, _) => ability.is_local(),
        });
        let drained = live.profile().restart.is_some() || state.rebooted;
        let timeout = answer_timeout(live.timeouts(), state.direction, &planned.restarts, drained);
        Self { abilities, proof: Proof::new(timeout), timeout, process: None, shown: false }
    }

    /// What is still waited for. It is asked from the moment that the apiserver serves, so that
    /// harm does not last for the settle time.
    pub async fn look(&mut self, node: &Node) -> Result<Option<String>, Fault> {
        let Some(api) = node.api.as_ref().ok().filter(|_| !self.abilities.is_empty()) else {
            return Ok(None);
        };
        let status = node.sight(APISERVER).await;
        let process = status.process.as_ref().map(|process| process.identity);
        if process != self.process || !status.works() {
            (self.proof, self.process, self.shown) = (Proof::new(self.timeout), process, false);
        }
        if let Err(reason) = status.health {
            return Ok(Some(format!("{APISERVER}: {reason}")));
        } else if self.shown {
            return Ok(None);
        }
        let losses = Apiserver { api, address: node.apiserver() }.losses(&self.abilities).await;
        match self.proof.observe(Instant::now(), &losses) {
            Progress::Done => {
                self.shown = true;
                Ok(None)
            }
            Progress::Waiting(reason) => Ok(Some(format!("{APISERVER}: {reason}"))),
            Progress::Failed(reasons) => {
                Err(broke(format!("{APISERVER} runs, but not for its clients: {reasons}")))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::built_in;
    use crate::profile::config::Fragment;

    #[test]
    fn only_a_restarted_apiserver_on_the_way_forward_must_answer_soon() {
        let settings = Fragment::default().settle_on(built_in("kubeadm"), "m1", "/".as_ref());
        let timeouts = settings.unwrap().timeouts;
        let timeout =
            |direction, restarted| answer_timeout(timeouts, direction, &[restarted].into(), false);
        let longest_back_off = Duration::from_secs(144);
        assert_eq!(timeout(Direction::Forward, APISERVER), UNANSWERED);
        assert!(timeout(Direction::Forward, Component::Etcd) > longest_back_off);
        assert!(timeout(Direction::Undo, APISERVER) > longest_back_off);
    }
}
