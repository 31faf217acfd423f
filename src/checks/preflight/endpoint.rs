//! Reports how clients reach this master, and how its restart will affect them.

use crate::change::{Component, Flags, Guard};
use crate::checks::{Check, CheckId, Verdict};
use crate::observe::endpoint::{self, EndpointBaseline};
use crate::observe::local::Node;
use crate::observe::open_requests;
use crate::profile::config::Settings;
use crate::protocol::run::baseline::Endpoint;

pub async fn checks(settings: &Settings, node: &Node, takes_out: bool) -> Vec<Check> {
    let mut running = node.processes.iter().filter(|it| it.component == Component::Apiserver);
    let flags = Flags::parse(running.next().map_or(&[], |process| &process.args));
    let noted = endpoint::record_baseline(settings, node).await;
    let silent = noted.unreachable.iter().map(|reason| {
        let summary = "this master cannot reach an endpoint, so that endpoint will not be verified";
        Check::new(CheckId::Endpoint, Verdict::Warn, summary).evidence([reason.clone()])
    });
    let answering = noted.answering.iter().map(|endpoint| describe(endpoint, &flags, takes_out));
    answering.chain(silent).chain(noted.refusal()).collect()
}

fn describe(
    Endpoint { url, is_load_balanced: balances_here }: &Endpoint,
    flags: &Flags,
    takes_out: bool,
) -> Check {
    let check = |verdict, summary: String| Check::new(CheckId::Endpoint, verdict, summary);
    if !balances_here {
        let summary =
            format!("{url} does not balance requests to this master, so it only has to answer");
        return check(Verdict::Pass, summary);
    }
    let summary = format!(
        "{url} sends requests to this apiserver; quorate waits until it is back in the pool"
    );
    if takes_out || !open_requests::shutdown_delay(flags).is_zero() {
        return check(Verdict::Pass, summary);
    }
    check(Verdict::Warn, summary).evidence([
        "Requests can fail until the balancer notices that the apiserver has stopped.".into(),
        "To prevent that, have it check /readyz and roll out the recipe graceful-shutdown, which \
         sets --shutdown-delay-duration. Or set balancer.takeOut."
            .into(),
    ])
}

impl EndpointBaseline {
    pub fn refusal(&self) -> Option<Check> {
        let summary = "quorate would not be able to verify that clients reach this master again";
        Some(Check::guard(Guard::Endpoint, summary).evidence([self.unverifiable.clone()?]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn graceful_shutdown_is_advised_unless_a_shutdown_delay_or_take_out_is_set() {
        let advises = |delay: &str, takes_out| {
            let endpoint = Endpoint { url: "https://api".into(), is_load_balanced: true };
            let flags = Flags::parse(&[format!("--shutdown-delay-duration={delay}")]);
            describe(&endpoint, &flags, takes_out).evidence.concat().contains("graceful-shutdown")
        };
        assert!(advises("0s", false) && !advises("10s", false) && !advises("0s", true));
    }
}
