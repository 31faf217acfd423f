//! Refusing settings that a component would not start with, before anything restarts.

use crate::change::Component;
use crate::checks::{Check, CheckId, Verdict};
use crate::observe::local::Node;
use crate::plan::Intended;
use crate::profile::Profile;
use crate::targets::{self, rehearsal::Rehearsal};

pub async fn check(
    profile: &Profile,
    node: &Node,
    component: Component,
    intended: &Intended,
) -> Check {
    let check = |verdict, summary: String| Check::new(CheckId::Rehearsal, verdict, summary);
    let is_service = intended.pod.is_service();
    let what = if is_service { "settings" } else { "arguments" };
    let target = targets::of(profile, component, is_service);
    match target.rehearse(node, component, intended).await {
        Ok(Rehearsal::Accepted) => {
            check(Verdict::Pass, format!("{component} accepts its new {what}"))
        }
        Ok(Rehearsal::Rejected { summary, complaint, suggestion }) => Check {
            next: suggestion.map(|name| format!("Did you mean {name}?")),
            ..check(Verdict::Fail, summary).evidence(complaint)
        },
        // A service only warns of a variable or a field that it does not know, so no proof would
        // catch a typo.
        Err(reason) => check(
            if is_service { Verdict::Unknown } else { Verdict::Warn },
            format!("the new {what} of {component} could not be rehearsed"),
        )
        .evidence([reason]),
    }
}
