//! Keeping the record of the apiserver's keys true, after restarts that quorate did not make.

use std::time::Duration;

use super::Agent;
use crate::observe::encryption::running;

const PERIOD: Duration = Duration::from_secs(60);

pub(super) async fn keep(agent: &Agent) {
    loop {
        if let Ok(master) = agent.master() {
            running::publish_if_encrypting(&master).await;
        }
        tokio::time::sleep(PERIOD).await;
    }
}
