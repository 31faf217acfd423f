//! Checks whether the agent may begin a change: the maintenance windows, and the operator's
//! `blocker` command.

use serde_json::json;

use super::Agent;
use super::hook::call;
use crate::list;
use crate::profile::window::Window;

/// `windows` are the rollout's. If the rollout and the host both have windows, one of each must be
/// open.
pub(super) async fn check(agent: &Agent, windows: &[Window], change: &str) -> Result<(), String> {
    // Reload the configuration, since a change freeze may have just been added to it.
    let master = agent.master().map_err(|fault| fault.message)?;
    let settings = &master.settings.agent;
    for windows in [windows, settings.windows.as_deref().unwrap_or_default()] {
        let open: Vec<_> = windows
            .iter()
            .map(|window| window.is_open(agent.env.now()))
            .collect::<Result<_, _>>()?;
        if !open.is_empty() && !open.contains(&true) {
            return Err(format!(
                "waiting for the window {}",
                list(windows.iter().map(|window| &window.0))
            ));
        }
    }
    let Some(argv) = &settings.blocker else { return Ok(()) };
    let input = json!({
        "apiVersion": "quorate/v1",
        "kind": "Intent",
        "node": master.settings.node,
        "change": change,
    });
    call(agent.env.exec, argv, &input).await.map_err(|reason| format!("blocked: {reason}"))
}
