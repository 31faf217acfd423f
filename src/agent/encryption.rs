//! Republishes which encryption keys the apiserver has loaded, since it may be restarted without
//! quorate.

use std::time::Duration;

use super::Agent;
use crate::observe::encryption::running;

const PUBLISH_INTERVAL: Duration = Duration::from_secs(60);

pub(super) async fn run_loop(agent: &Agent) {
    loop {
        if let Ok(master) = agent.master() {
            running::publish_if_encrypting(&master).await;
        }
        tokio::time::sleep(PUBLISH_INTERVAL).await;
    }
}
