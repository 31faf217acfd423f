//! When a rollout stops to see a changed controller-manager or scheduler lead. Some flags kill only
//! the leader, and a standby passes every other proof.

use std::collections::BTreeSet;

use super::{NodePhase, NodeStatus, Phase, Rollout};
use crate::change::Component;

/// The winner of an election is a matter of chance, and may be any of the unchanged copies.
const HAND_OVERS_PER_MASTER: usize = 4;

impl Rollout {
    /// Whether a master's copy would prove nothing by leading.
    pub fn is_unchanged(&self, status: &NodeStatus, component: Component) -> bool {
        self.is_pending(status, component) || self.is_exempt(status, component)
    }

    /// Whether a master's copy is still to be changed in this pass.
    fn is_pending(&self, status: &NodeStatus, component: Component) -> bool {
        status.review.elects.contains(&component) && !status.changed.contains(&self.pass)
    }

    /// Whether conditions give another master's copy all the edits of this one's, and more.
    fn is_exempt(&self, status: &NodeStatus, component: Component) -> bool {
        let left_out = |status: &NodeStatus| {
            BTreeSet::from_iter(
                status.review.exempt.iter().copied().filter(|(of, _)| *of == component),
            )
        };
        let mut changing =
            self.nodes.iter().filter(|other| other.review.elects.contains(&component));
        let own = left_out(status);
        changing.any(|other| left_out(other).is_subset(&own) && left_out(other) != own)
    }

    /// Whether a master has a copy that can win the election.
    fn is_candidate(&self, status: &NodeStatus, component: Component) -> bool {
        status.review.works.contains(&component)
            || status.review.elects.contains(&component) && !self.is_pending(status, component)
    }

    /// A component whose changed copy has to lead now: the next turn would take the last unchanged
    /// one, a person is about to judge the canary, or only exempt copies are left unchanged.
    pub(super) fn unproven_leader(&self, at_canary: bool) -> Option<Component> {
        let next = self.nodes.iter().find(|status| status.mark == NodePhase::Due);
        let is_due = |&component: &Component| {
            let candidates =
                self.nodes.iter().filter(|status| self.is_candidate(status, component));
            let (unchanged, changed): (Vec<_>, Vec<_>) =
                candidates.partition(|status| self.is_unchanged(status, component));
            let pending = unchanged.iter().filter(|status| self.is_pending(status, component));
            !changed.is_empty()
                && !unchanged.is_empty()
                && next.is_none_or(|next| at_canary || pending.eq([&next]))
        };
        Component::ALL.into_iter().filter(|component| !self.led.contains(component)).find(is_due)
    }

    /// Whether leaders go first in this pass, and one of them has had its turn.
    pub fn follows_leaders(&self) -> bool {
        !self.rolling_back
            && self.nodes.iter().any(|s| s.review.keeps_lead && s.mark == NodePhase::Done)
    }

    /// Who should go before `node`, given the hosts that lead. If a standby has got the lease, its
    /// own turn is one more chance for a changed copy to win, at the cost of no further restart.
    pub fn leader_to_go_first(&self, node: &str, hosts: &[String]) -> Option<String> {
        let leads = |status: &&NodeStatus| {
            status.mark == NodePhase::Due
                && hosts.iter().any(|h| h.eq_ignore_ascii_case(&status.review.host))
        };
        self.nodes
            .iter()
            .find(leads)
            .map(|status| status.node.clone())
            .filter(|first| first != node)
    }

    /// Every master watches it. A copy that was down at the review may have come up since, and won.
    pub(super) fn begin_election(&mut self, component: Component) {
        self.hand_overs = 0;
        self.enter(Phase::Lead(component), |_| true);
    }

    /// Why no further leader is ended, once enough have been.
    pub(super) fn out_of_hand_overs(&self) -> Option<String> {
        let (Phase::Lead(component), count) = (self.phase, self.hand_overs) else { return None };
        (count >= HAND_OVERS_PER_MASTER * self.nodes.len()).then(|| {
            format!("no changed {component} won any of {count} elections, so none was seen to lead")
        })
    }
}
