//! Taking this master out of a load balancer, putting it back, and checking that clients reach it.

use std::collections::BTreeMap;

use tokio::time::{Instant, sleep};

use super::{Executor, POLL_INTERVAL, format_duration, planned, unhealthy_fault};
use crate::change::{Component, Guard};
use crate::host::command::Command;
use crate::journal::run::Run;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::observe::{endpoint, masters};
use crate::plan::Plan;
use crate::protocol::run::baseline::Endpoint;
use crate::protocol::run::event::{Cause, Direction, Event, Fault, Start, Step};
use crate::protocol::run::policy::Policy;
use crate::protocol::run::state::State;

/// A master that stays out of the pool keeps the lock, so one failed request is retried.
const PUT_BACK_TRIES: u32 = 3;
const COMMANDS: [&str; 2] = ["take-out", "put-back"];

impl Master {
    /// A single master stays in the pool: its clients, including its kubelet, have nowhere else to
    /// go.
    pub async fn takes_out(&self, plan: &Plan) -> bool {
        self.settings.balancer.take_out.is_some()
            && plan.disrupts.contains(&Component::Apiserver)
            && !masters::find(&self.node().await).await.is_ok_and(|found| found.peers.is_empty())
    }
}

impl Executor<'_> {
    /// Records the endpoints that answer. A master that needed a person may be out of the pool now,
    /// so what the inherited runs recorded about each endpoint counts too.
    pub(super) async fn baseline_endpoints(
        &self,
        run: &Run,
        node: &Node,
    ) -> Result<Vec<Endpoint>, Fault> {
        if run.start.options.accept.contains(&Guard::Endpoint) {
            return Ok(Vec::new());
        }
        let noted = endpoint::record_baseline(&self.master.settings, node).await;
        if let Some(check) = noted.refusal()
            && node.component_status(Component::Apiserver).await.check_running_as_intended().is_ok()
        {
            self.refuse_unverifiable(run, check)?;
        }
        let mut endpoints = noted.answering;
        let inherited = self.inherited_states(run)?.into_iter().flat_map(|state| state.planned);
        for earlier in inherited.flat_map(|planned| planned.endpoints) {
            if let Some(now) = endpoints.iter_mut().find(|now| now.url == earlier.url) {
                now.is_load_balanced |= earlier.is_load_balanced;
            }
        }
        Ok(endpoints)
    }

    pub(super) async fn take_out(&mut self, run: &mut Run) -> Result<(), Fault> {
        if !run.policy().skips_external_waits() {
            self.await_safe_to_disrupt(run, Step::TakeOut).await?;
        }
        run.record(Event::LeavingBalancer)?;
        let left = async {
            self.run_balancer_command(run, "take-out", &self.master.settings.balancer.take_out)
                .await?;
            // A repair does not wait for a balancer.
            let waits = !run.policy().skips_external_waits();
            let mut endpoints = planned(run)?.endpoints;
            endpoints
                .retain(|endpoint| waits && (endpoint.is_load_balanced || !run.state.allow_outage));
            let left = self
                .await_each(&endpoints, async |it, node| it.check_master_removed(node).await)
                .await;
            left.map_err(|why| Fault::refusal(format!("balancer.takeOut has run, but {why}")))
        };
        self.warn_if_must_proceed(run, left.await)
    }

    pub(super) async fn put_back(&mut self, run: &mut Run) -> Result<(), Fault> {
        let rolling_back = run.start.options.rolling_back;
        let is_back = match self.run_put_back_command(run).await {
            // To fail now would bring the failed change back.
            Err(fault) if rolling_back => {
                self.log.note(&fault.message);
                false
            }
            Err(fault) => return Err(fault),
            // A virtual IP may be unreachable because of another master that still has the change.
            Ok(()) => {
                self.await_endpoints(run).await?
                    || !planned(run)?.endpoints.iter().any(|endpoint| endpoint.is_load_balanced)
            }
        };
        if rolling_back && !is_back {
            run.record(Event::LeftOutOfBalancer)?;
        }
        Ok(())
    }

    async fn run_put_back_command(&self, run: &Run) -> Result<(), Fault> {
        let (command, mut tries) = (&self.master.settings.balancer.put_back, 1);
        while let Err(fault) = self.run_balancer_command(run, "put-back", command).await {
            if self.is_confirmed_in_pool(run).await? {
                self.log.note(&format!("this master is in the pool, although {}", fault.message));
                break;
            } else if tries == PUT_BACK_TRIES {
                return Err(fault);
            }
            sleep(self.timeouts().settle * tries).await;
            tries += 1;
        }
        Ok(())
    }

    /// Skipped where a failure would only be logged, since the put-back step has already waited.
    pub(super) async fn recheck_endpoints(&self, run: &Run) -> Result<(), Fault> {
        if planned(run)?.leaves_balancer && may_end_unreachable(&run.start, &run.state) {
            return Ok(());
        }
        self.await_endpoints(run).await.map(drop)
    }

    /// Waits until clients reach this master through each endpoint. Without this, a rollout could
    /// empty the pool with every apiserver healthy. Returns `false` if an endpoint is not restored
    /// but the run may end anyway.
    async fn await_endpoints(&self, run: &Run) -> Result<bool, Fault> {
        let endpoints = planned(run)?.endpoints;
        match self.await_each(&endpoints, async |it, node| it.check_restored(node).await).await {
            Ok(()) => Ok(true),
            Err(why) if may_end_unreachable(&run.start, &run.state) => {
                self.log.note(&why);
                Ok(false)
            }
            Err(why) => Err(unhealthy_fault(format!(
                "this master is healthy, but clients do not reach it through its endpoint: {why}\n\
                 See what the balancer checks, and where it sends its connections. If it is \
                 meant to leave this master out, pass --accept endpoint and --retry."
            ))),
        }
    }

    async fn is_confirmed_in_pool(&self, run: &Run) -> Result<bool, Fault> {
        let (node, mut seen) = (self.master.node().await, false);
        for endpoint in planned(run)?.endpoints.iter().filter(|endpoint| endpoint.is_load_balanced)
        {
            if endpoint.check_restored(&node).await.is_err() {
                return Ok(false);
            }
            seen = true;
        }
        Ok(seen)
    }

    async fn await_each(
        &self,
        endpoints: &[Endpoint],
        holds: impl AsyncFn(&Endpoint, &Node) -> Result<(), String>,
    ) -> Result<(), String> {
        let (began, limit) = (Instant::now(), self.timeouts().cluster);
        for endpoint in endpoints {
            while let Err(reason) = holds(endpoint, &self.master.node().await).await {
                if began.elapsed() >= limit {
                    return Err(format!("after {}, {reason}", format_duration(limit)));
                }
                self.log.detail(&reason);
                sleep(POLL_INTERVAL * 2).await;
            }
        }
        Ok(())
    }

    /// A take-out or put-back that an interrupted run left running must not take effect after its
    /// opposite.
    async fn await_other_balancer_commands(&self, run: &Run, own: &str) -> Result<(), Fault> {
        let named =
            |run: &Run, name| Command::named(self.master.env, &run.start.run, name, &run.directory);
        let others = COMMANDS.into_iter().filter(|name| *name != own);
        let mut earlier: Vec<_> = others.map(|name| named(run, name)).collect();
        for id in &run.start.inherits {
            let stuck = self.master.store.run(id)?;
            earlier.extend(COMMANDS.map(|name| named(&stuck, name)));
        }
        self.await_commands(earlier, self.timeouts().agents).await
    }

    /// Does nothing if no command is set, so removing the setting bypasses a balancer that is gone.
    async fn run_balancer_command(
        &self,
        run: &Run,
        name: &str,
        argv: &Option<Vec<String>>,
    ) -> Result<(), Fault> {
        let Some(argv) = argv else { return Ok(()) };
        self.await_other_balancer_commands(run, name).await?;
        let address = self.master.node().await.address().map(|address| address.to_string());
        let environment = BTreeMap::from([
            ("QUORATE_NODE".into(), run.start.node.clone()),
            ("QUORATE_ADDRESS".into(), address.unwrap_or_default()),
        ]);
        // A command that fails or hangs says nothing about the change, so the failure is not shared
        // with the other masters.
        let own =
            |message| Fault::new(Cause::Error, format!("the {name} command failed: {message}"));
        let ended = self.run_short_command(run, name, argv, &environment).await;
        ended
            .map_err(|fault| own(fault.message))?
            .map_err(|output| own(format!("see {}", output.display())))
    }
}

/// Whether the run may end although clients do not reach this master. A repair or a rollout's
/// rollback is never undone because of the balancer. A run's own rollback has nothing to undo, so a
/// master that quorate took out of the pool keeps the lock until a person has checked it.
fn may_end_unreachable(start: &Start, state: &State) -> bool {
    let took_out = state.planned.as_ref().is_some_and(|planned| planned.leaves_balancer);
    Policy::of_run(start, state).may_end_out_of_pool()
        || state.direction == Direction::Undo && (!took_out || state.is_manual_retry)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::ENV;
    use crate::change::tests::recipe;
    use crate::journal::store::RunStore;
    use crate::protocol::run::event::{Planned, RunOptions};
    use crate::protocol::run::goal::Goal;

    fn may_end(rolling_back: bool, direction: Direction, takes_out: bool) -> bool {
        let folder = tempfile::tempdir().unwrap();
        let goal = Goal::Apply(recipe("graceful-shutdown").into());
        let options = RunOptions { rolling_back, ..RunOptions::default() };
        let store = RunStore::new(ENV, folder.path().into());
        let mut run = store.begin("m1", "root", goal, options, None, None).unwrap();
        run.state.direction = direction;
        run.state.planned = Some(Planned { leaves_balancer: takes_out, ..Planned::default() });
        may_end_unreachable(&run.start, &run.state)
    }

    #[test]
    fn a_balancer_failure_can_roll_back_a_change_but_never_undoes_a_rollback() {
        assert!(!may_end(false, Direction::Forward, false));
        assert!(may_end(true, Direction::Forward, true));
        assert!(may_end(false, Direction::Undo, false));
        assert!(!may_end(false, Direction::Undo, true));
    }
}
