//! The apiserver's authentication file, which it reads again while it runs. It rejects one that has
//! the word `rejected` in it.

use std::time::Duration;

use jiff::Timestamp;

use super::World;
use crate::change::Component::Apiserver;

const INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Authentication {
    /// The text that it works with.
    pub loaded: String,
    tried: String,
    next_look: Duration,
    last_success: Option<Timestamp>,
    last_failure: Option<Timestamp>,
}

impl World {
    pub(super) fn tick_reload(&mut self, master: usize) {
        let (now, machine) = (self.now(), &self.masters[master]);
        let process =
            machine.processes.get(&Apiserver).filter(|it| it.authentication.next_look <= now);
        let named = process.and_then(|it| {
            it.argv.iter().find_map(|it| it.strip_prefix("--authentication-config="))
        });
        let Some(text) = named.and_then(|path| machine.disk.read(path)) else { return };
        let clock = self.wall_clock(master);
        let own = &mut self.masters[master].processes.get_mut(&Apiserver).unwrap().authentication;
        let is_first = own.next_look.is_zero();
        own.next_look = now + INTERVAL;
        match (text == own.tried, text.contains("rejected")) {
            (true, _) => {}
            (false, true) if is_first => {
                return self.end_process(master, Apiserver, Some("Error: bad file"));
            }
            (false, true) => own.last_failure = Some(clock),
            (false, false) => {
                (own.loaded, own.last_success) = (text.clone(), Some(clock).filter(|_| !is_first))
            }
        }
        own.tried = text;
    }
}

impl Authentication {
    /// The file is valid, and no token is accepted with it.
    pub(super) fn locks_out(&self) -> bool {
        self.loaded.contains("lockout")
    }

    pub(super) fn metrics(&self) -> String {
        const NAME: &str = "apiserver_authentication_config_controller";
        let times = [("success", self.last_success), ("failure", self.last_failure)];
        let times = times.into_iter().filter_map(|(status, at)| {
            let seconds = at?.as_duration().as_secs_f64();
            Some(format!(
                "{NAME}_automatic_reload_last_timestamp_seconds{{status=\"{status}\"}} {seconds}\n"
            ))
        });
        let hash = crate::sha256(self.loaded.as_bytes());
        times
            .chain([format!(
                "{NAME}_last_config_info{{apiserver_id_hash=\"a\",hash=\"sha256:{hash}\"}} 1\n"
            )])
            .collect()
    }
}
