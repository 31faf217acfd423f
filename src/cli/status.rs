//! `status`: this master, its peers and the lock. It shows what it can even during an outage.

use serde_json::{Value, json};

use super::failure::Failure;
use super::output::{BAD, BOLD, GOOD, Report, WARNING, paint, table, word};
use super::progress::Progress;
use super::{history, lock, rollout, run_result, session};
use crate::agent::client::{Client, FollowResult};
use crate::cause;
use crate::change::Component;
use crate::host::agents;
use crate::journal::etcd::recovery::Recovery;
use crate::journal::store::Scan;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::observe::masters;
use crate::observe::peers::{self, CopyStatus, PeerSurvey};
use crate::ports::units::UnitState;
use crate::protocol::records::ClusterState;
use crate::protocol::rollout::Phase;
use crate::protocol::run::event::Direction;

struct Row {
    name: String,
    local: bool,
    components: Vec<(Component, CopyStatus)>,
}

/// Follows the rollout or the agent's run in progress. If there is none, prints the status.
pub async fn follow(master: &Master) -> Result<Report, Failure> {
    let cluster_state = master.cluster_state().await;
    if let Some(newest) = cluster_state
        .as_ref()
        .ok()
        .and_then(|it| it.rollouts.recent.last())
        .filter(|rollout| !matches!(rollout.phase, Phase::Ended(_)))
    {
        return rollout::follow(master, &newest.id).await;
    }
    let reply = match Client::connect(master.env.net).await {
        Some(agent) => agent.follow(&Progress::new(master.env)).await,
        None => FollowResult::NoRun,
    };
    match reply {
        // Without etcd, a rollout may be under way or may have failed.
        FollowResult::NoRun => match cluster_state {
            Ok(_) => status(master).await,
            Err(error) => Err(error.into()),
        },
        FollowResult::Disconnected => Err(session::agent_disconnected()),
        FollowResult::Finished(result) => {
            run_result::report_ended(master, result?, Direction::Forward).await
        }
    }
}

pub async fn status(master: &Master) -> Result<Report, Failure> {
    let (name, profile) = (&master.settings.node, &master.profile().name);
    let (node, cluster_state) =
        (master.node().await, master.cluster_state().await.map_err(|error| cause::chain(&error)));
    let rows = rows(name, &node, cluster_state.as_ref().unwrap_or(&ClusterState::default())).await;
    let units = units(master).await;
    let (Scan { runs, damaged, .. }, alive) = (master.store.scan(Some)?, master.store.is_busy());
    let open = runs.iter().rfind(|run| run.state.is_open());

    let mut text = format!("{} ({profile})\n\n{}", paint(BOLD, name), grid(&rows));
    for unit in &units {
        let held =
            if unit["held"] == true { paint(WARNING, ", held by quorate") } else { String::new() };
        text += &format!("{}: {}{held}\n", word(&unit["unit"]), word(&unit["state"]));
    }
    if let Some(run) = open.or(runs.last()) {
        let which = if open.is_some() { "open" } else { "last" };
        text += &format!(
            "{which} run {} ({}): {}\n",
            run.start.run,
            run.start.goal.title(),
            run_result::outcome_with_step(run, alive)
        );
        if open.is_some() && !alive {
            text += &format!(
                "  See `quorate history {}`, then run `quorate recover`.\n",
                run.start.run
            );
        }
    }
    text.extend(damaged.iter().map(history::damaged_run_warning));
    let recovery = Recovery::unfinished(master.env.fs, &master.settings.state_dir);
    text.extend(recovery.iter().map(|open| match alive {
        true => format!("{}\n", paint(WARNING, &open.summary)),
        false => format!("{}\n  To finish, run `{}`.\n", paint(BAD, &open.summary), open.command),
    }));
    text += &cluster_state.as_ref().map_or_else(
        |reason| format!("the lock cannot be read: {}\n", reason.replace('\n', "\n  ")),
        |cluster_state| lock::text(master.env.clock, cluster_state),
    );

    let agent_is_running = Client::connect(master.env.net).await.is_some();
    let live_agents: Vec<_> = cluster_state
        .iter()
        .flat_map(|cluster_state| &cluster_state.agents)
        .map(|agent| &agent.node)
        .collect();
    text += if agent_is_running { "the agent is running" } else { "the agent is not running" };
    text += &if live_agents.is_empty() {
        "\n".into()
    } else {
        format!("; live agents: {}\n", crate::list(&live_agents))
    };
    let newest = cluster_state
        .iter()
        .flat_map(|cluster_state| &cluster_state.rollouts.recent)
        .rfind(|rollout| !rollout.options.dry_run);
    text.extend(newest.map(|newest| rollout::headline(newest) + "\n"));

    let json = json!({
        "node": name,
        "agentRuns": agent_is_running,
        "liveAgents": live_agents,
        "rollout": newest.map(|r| json!({"id": r.id, "change": r.change, "state": r.state()})),
        "profile": profile,
        "masters": rows.iter().map(Row::json).collect::<Vec<_>>(),
        "agents": units,
        "openRun": open.map(|run| run_result::summary(run, alive)),
        "lastRun": runs.last().map(|run| run_result::summary(run, alive)),
        "etcdRecovery": recovery,
        "damaged": history::damaged_runs_json(&damaged),
        "lock": cluster_state.as_ref().map_or_else(|reason| json!({
            "state": "unknown",
            "reason": reason,
        }), lock::json),
    });
    Ok(Report::new("Status", json, text))
}

async fn rows(name: &str, node: &Node, cluster_state: &ClusterState) -> Vec<Row> {
    let mut own = Row { name: name.into(), local: true, components: Vec::new() };
    for component in node.components() {
        let status = node.component_status(component).await;
        let state = match (&status.health, &status.process) {
            (Err(reason), _) => CopyStatus::Down(format!("{name}: {reason}")),
            (Ok(()), Some(process)) => CopyStatus::Up(format!("pid {}", process.identity.pid)),
            (Ok(()), None) => {
                CopyStatus::Up("it does not run with the manifest's arguments".into())
            }
        };
        own.components.push((component, state));
    }
    let peers = masters::find(node).await.unwrap_or_default().peers;
    let mut rows: Vec<_> = peers
        .iter()
        .map(|peer| Row { name: peer.name.clone(), local: false, components: Vec::new() })
        .collect();
    let survey = PeerSurvey::new(node, cluster_state, &peers);
    let voters = async {
        match &node.etcd {
            Ok(etcd) => peers::voters(etcd, cluster_state, &[]).await,
            Err(_) => Vec::new(),
        }
    };
    let (voters, _) = tokio::join!(voters, survey.component_statuses(Component::Apiserver));
    for row in &mut rows {
        let voter = voters.iter().find(|voter| voter.name == row.name);
        row.components.extend(voter.map(|voter| match &voter.health {
            Ok(()) => (Component::Etcd, CopyStatus::Up(format!("{} answers", voter.label))),
            Err(reason) => {
                (Component::Etcd, CopyStatus::Down(format!("{}: {reason}", voter.label)))
            }
        }));
    }
    for component in [Component::Apiserver, Component::ControllerManager, Component::Scheduler] {
        for (row, copy) in rows.iter_mut().zip(survey.component_statuses(component).await) {
            row.components.push((component, copy));
        }
    }
    rows.insert(0, own);
    rows
}

async fn units(master: &Master) -> Vec<Value> {
    let mut units = Vec::new();
    for unit in &master.profile().agents.units {
        let state = match master.env.units.state(unit).await {
            Ok(UnitState::Missing) => "missing",
            Ok(UnitState::Running) => "running",
            Ok(UnitState::Stopping | UnitState::Stopped) => "stopped",
            Err(_) => "unknown",
        };
        units.push(
            json!({"unit": unit, "state": state, "held": agents::is_held(master.env.fs, unit)}),
        );
    }
    units
}

fn copy_state_parts(copy: &CopyStatus) -> (&'static str, anstyle::Style, &str) {
    match copy {
        CopyStatus::Up(why) => ("up", GOOD, why),
        CopyStatus::Down(why) => ("down", BAD, why),
        CopyStatus::Unknown(why) => ("unknown", WARNING, why),
    }
}

/// A line for each master, then the reason for whatever is not up.
fn grid(rows: &[Row]) -> String {
    let cells = |row: &Row| {
        let [etcd, api, controllers, scheduler] = Component::CONTROL_PLANE.map(|component| {
            let copy = row
                .components
                .iter()
                .find(|(other, _)| *other == component)
                .map(|(_, copy)| copy_state_parts(copy));
            copy.map_or("-".into(), |(state, style, _)| paint(style, state))
        });
        [
            row.name.clone() + if row.local { " (here)" } else { "" },
            etcd,
            api,
            controllers,
            scheduler,
        ]
    };
    let heading = ["MASTER", "ETCD", "APISERVER", "CONTROLLER-MANAGER", "SCHEDULER"];
    let unhealthy = rows
        .iter()
        .flat_map(|row| &row.components)
        .filter(|(_, copy)| !matches!(copy, CopyStatus::Up(_)));
    let reasons: String = unhealthy
        .map(|(component, copy)| format!("  {component}: {}\n", copy_state_parts(copy).2))
        .collect();
    format!("{}{reasons}\n", table(heading, &rows.iter().map(cells).collect::<Vec<_>>()))
}

impl Row {
    fn json(&self) -> Value {
        let entry = |(component, copy): &(Component, CopyStatus)| {
            let (state, _, detail) = copy_state_parts(copy);
            (component.to_string(), json!({"state": state, "detail": detail}))
        };
        let components: serde_json::Map<_, _> = self.components.iter().map(entry).collect();
        json!({"name": self.name, "local": self.local, "components": components})
    }
}
