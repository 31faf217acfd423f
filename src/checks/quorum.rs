//! Whether this master may go down: a step may not take etcd below quorum, or stop the last working
//! copy of a component. What is already broken never blocks its own repair.

use super::{Check, CheckId, Verdict};
use crate::change::Component;
use crate::observe::peers::{CopyStatus, Voter};

const ALLOW_OUTAGE: &str = "Pass --allow-outage to accept the outage.";

pub fn quorum(node: &str, voters: &[Voter], allow_outage: bool) -> Check {
    let check = |verdict, summary: String| Check::new(CheckId::Quorum, verdict, summary);
    let (total, needed) = (voters.len(), voters.len() / 2 + 1);
    let Some(local) = voters.iter().find(|voter| voter.local) else {
        return check(Verdict::Pass, format!("{node} runs no etcd voter"));
    };
    let others = || voters.iter().filter(|voter| !voter.local);
    let answering = others().filter(|voter| voter.health.is_ok()).count();
    let lost: Vec<_> =
        others().filter(|voter| voter.health.is_err() || voter.marked_down).collect();
    let left = total - 1 - lost.len();
    let evidence = lost.iter().map(|voter| match &voter.health {
        Err(reason) => format!("{}: {reason}", voter.label),
        Ok(()) => format!("{}: counted as down since its lock was released by force", voter.label),
    });
    // Either quorum is gone, or the voters cannot be reached at their advertised URLs.
    if local.health.is_err() && answering == 0 {
        let reasons = voters
            .iter()
            .filter_map(|voter| Some(format!("{}: {}", voter.label, voter.health.as_ref().err()?)));
        return check(Verdict::Unknown, "no etcd voter answers".into()).evidence(reasons);
    }
    let tally = format!("{left} of {total} voters; quorum needs {needed}");
    if left >= needed {
        let verdict = if lost.is_empty() { Verdict::Pass } else { Verdict::Warn };
        return check(verdict, format!("restarting etcd on {node} leaves {tally}"))
            .evidence(evidence);
    }
    // A voter answers only as part of a quorum. If the others that answer are too few for one, the
    // local member must be voting, whatever its own probe said.
    let local_votes = local.health.is_ok() || answering < needed;
    if !local_votes {
        return check(
            Verdict::Warn,
            format!("etcd on {node} is already down, so this can only help"),
        );
    }
    let summary = format!("restarting etcd on {node} would leave {tally}");
    if total <= 2 && lost.is_empty() {
        return unavoidable_outage(CheckId::Quorum, summary, allow_outage);
    }
    let next = match lost.iter().find(|voter| voter.health.is_err()) {
        Some(voter) => format!("Bring {} back, then run this again.", voter.name),
        None => {
            "Run `quorate recover` on that master, or `quorate lock fence` if it cannot act.".into()
        }
    };
    check(Verdict::Fail, summary).evidence(evidence).next(next)
}

/// Refuses to restart the only voter whose peer port is reachable. The others work only because
/// they dial it, and without it they cannot reach each other.
pub fn only_reachable_voter(node: &str, voters: &[Voter]) -> Option<Check> {
    let serving = voters.iter().filter(|voter| voter.health.is_ok());
    let (own, others): (Vec<_>, Vec<_>) = serving.partition(|voter| voter.local);
    let not_listening =
        others.iter().map(|v| Some(format!("{}: {}", v.label, v.peer_listener.as_ref().err()?)));
    let not_listening: Vec<_> =
        not_listening.collect::<Option<_>>().filter(|_| others.len() > 1 && !own.is_empty())?;
    let summary = format!(
        "restarting etcd on {node} would cost quorum: the other voters reach each other only through it"
    );
    Some(
        Check::new(CheckId::Quorum, Verdict::Fail, summary)
            .evidence(not_listening)
            .next("Correct listen-peer-urls on one of them first."),
    )
}

pub fn last_copy(
    node: &str,
    component: Component,
    works_here: bool,
    elsewhere: &[CopyStatus],
    allow_outage: bool,
) -> Check {
    let check = |verdict, summary: String| Check::new(component, verdict, summary);
    if let Some(CopyStatus::Up(source)) =
        elsewhere.iter().find(|copy| matches!(copy, CopyStatus::Up(_)))
    {
        return check(Verdict::Pass, format!("another copy works: {source}"));
    }
    if !works_here {
        return check(
            Verdict::Warn,
            format!("it is already down on {node}, so this can only help"),
        );
    }
    if elsewhere.is_empty() {
        return unavoidable_outage(
            component,
            format!("{node} runs the only {component}"),
            allow_outage,
        );
    }
    let evidence = elsewhere.iter().map(
        |(CopyStatus::Up(why) | CopyStatus::Down(why) | CopyStatus::Unknown(why))| why.clone(),
    );
    let refusal = if elsewhere.iter().any(|copy| matches!(copy, CopyStatus::Unknown(_))) {
        check(Verdict::Unknown, format!("no other master is known to have a working {component}"))
    } else {
        check(Verdict::Fail, format!("{node} runs the last working {component}"))
    };
    refusal.evidence(evidence).next(format!("Repair {component} on another master first."))
}

fn unavoidable_outage(id: impl Into<CheckId>, summary: String, allowed: bool) -> Check {
    if allowed {
        Check::new(id, Verdict::Warn, format!("{summary}; the outage is allowed"))
    } else {
        Check::new(id, Verdict::Fail, summary).next(ALLOW_OUTAGE)
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Fail, Pass, Unknown, Warn};
    use super::*;

    /// The first is local. `+` is healthy, `-` is down, `m` is healthy and marked down, and `x` is
    /// healthy and cannot be dialled.
    fn voters(states: &str) -> Vec<Voter> {
        let voter = |(index, state): (usize, char)| Voter {
            name: format!("m{}", index + 1),
            label: format!("m{}", index + 1),
            local: index == 0,
            health: if state == '-' { Err("connection refused".into()) } else { Ok(()) },
            peer_listener: if state == 'x' { Err("nothing listens".into()) } else { Ok(()) },
            marked_down: state == 'm',
        };
        states.chars().enumerate().map(voter).collect()
    }

    fn judge(states: &str, allow_outage: bool) -> Check {
        quorum("m1", &voters(states), allow_outage)
    }

    #[test]
    fn a_restart_that_would_lose_quorum_names_the_dead_member() {
        let check = judge("++-", false);
        assert_eq!(
            check.summary,
            "restarting etcd on m1 would leave 1 of 3 voters; quorum needs 2"
        );
        assert_eq!(check.evidence, ["m3: connection refused"]);
        assert_eq!(check.verdict, Fail);
    }

    #[test]
    fn five_members_tolerate_one_more_failure_than_three() {
        let verdicts = ["+++", "++++-", "+++--", "+++-"].map(|s| judge(s, false).verdict);
        assert_eq!(verdicts, [Pass, Warn, Fail, Fail]);
    }

    #[test]
    fn a_marked_member_counts_as_down_however_healthy_it_looks() {
        assert_eq!(judge("++m", false).verdict, Fail);
    }

    #[test]
    fn a_broken_member_may_repair_itself() {
        assert_eq!(["-++", "-+m"].map(|s| judge(s, false).verdict), [Pass, Warn]);
    }

    #[test]
    fn silence_from_every_voter_does_not_prove_that_quorum_is_lost() {
        assert_eq!(judge("---", false).verdict, Unknown);
    }

    #[test]
    fn a_slow_local_member_is_not_taken_for_a_broken_one() {
        assert_eq!(judge("-+-", false).verdict, Fail);
    }

    #[test]
    fn allow_outage_covers_only_an_outage_that_cannot_be_avoided() {
        assert_eq!(["+", "++"].map(|s| judge(s, false).verdict), [Fail, Fail]);
        assert_eq!(["+", "++", "++-"].map(|s| judge(s, true).verdict), [Warn, Warn, Fail]);
    }

    #[test]
    fn the_only_reachable_member_may_not_restart_but_the_others_may() {
        let blocks = |states| only_reachable_voter("m1", &voters(states)).is_some();
        assert_eq!(["+xx", "x+x", "++x"].map(blocks), [true, false, false]);
    }

    #[test]
    fn the_last_working_copy_is_never_stopped() {
        let judge = |here, copies: &[CopyStatus], allow| {
            last_copy("m1", Component::Scheduler, here, copies, allow).verdict
        };
        let (up, down) = (CopyStatus::Up(String::new()), CopyStatus::Down(String::new()));
        let all_down = [down.clone(), down.clone()];
        assert_eq!(judge(true, &[down.clone(), up], false), Pass);
        assert_eq!(judge(true, &[down, CopyStatus::Unknown(String::new())], true), Unknown);
        assert_eq!(judge(true, &all_down, true), Fail);
        assert_eq!(judge(false, &all_down, false), Warn);
        assert_eq!((judge(true, &[], false), judge(true, &[], true)), (Fail, Warn));
    }
}
