//! Deciding when a rollout waits for a changed controller-manager or scheduler to become leader.
//! Some flags crash only the leader, and a standby passes every other check.

use std::collections::BTreeSet;

use super::{NodePhase, NodeStatus, Phase, Rollout};
use crate::change::Component;

/// Any unchanged copy may win an election by chance, so several hand-overs may be needed.
const HAND_OVERS_PER_MASTER: usize = 4;

impl Rollout {
    /// Whether a master's copy lacks the change, so that its leading would prove nothing.
    pub fn is_unchanged(&self, status: &NodeStatus, component: Component) -> bool {
        self.is_pending(status, component) || self.is_exempt(status, component)
    }

    /// Whether a master's copy is still to be changed in this pass.
    fn is_pending(&self, status: &NodeStatus, component: Component) -> bool {
        status.review.leader_elected.contains(&component)
            && !status.applied_passes.contains(&self.pass)
    }

    /// Whether conditions exempt this master's copy from edits that another master's copy gets in
    /// addition to all of this one's.
    fn is_exempt(&self, status: &NodeStatus, component: Component) -> bool {
        let left_out = |status: &NodeStatus| {
            BTreeSet::from_iter(
                status.review.exempt.iter().copied().filter(|(of, _)| *of == component),
            )
        };
        let mut changing =
            self.nodes.iter().filter(|other| other.review.leader_elected.contains(&component));
        let own = left_out(status);
        changing.any(|other| left_out(other).is_subset(&own) && left_out(other) != own)
    }

    /// Whether a master has a copy that can win the election.
    fn is_candidate(&self, status: &NodeStatus, component: Component) -> bool {
        status.review.healthy.contains(&component)
            || status.review.leader_elected.contains(&component)
                && !self.is_pending(status, component)
    }

    /// A component for which a changed copy must now be seen to lead. That is so when the next turn
    /// would change the last unchanged copy, the rollout is about to pause at the canary, or the
    /// only unchanged copies left are exempt.
    pub(super) fn unproven_leader(&self, at_canary: bool) -> Option<Component> {
        let next = self.nodes.iter().find(|status| status.phase == NodePhase::Pending);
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
        Component::CONTROL_PLANE
            .into_iter()
            .filter(|component| !self.proven_leaders.contains(component))
            .find(is_due)
    }

    /// Whether leaders go first in this pass, and one of them has had its turn.
    pub fn is_changing_leaders_first(&self) -> bool {
        !self.rolling_back
            && self.nodes.iter().any(|s| s.review.keeps_leadership && s.phase == NodePhase::Done)
    }

    /// The master that should go before `node`, given the hosts that now lead. If a standby has won
    /// the lease, changing it next gives a changed copy another chance to win with no extra
    /// restart.
    pub fn leader_to_go_first(&self, node: &str, hosts: &[String]) -> Option<String> {
        let leads = |status: &&NodeStatus| {
            status.phase == NodePhase::Pending
                && hosts.iter().any(|h| h.eq_ignore_ascii_case(&status.review.host))
        };
        self.nodes
            .iter()
            .find(leads)
            .map(|status| status.node.clone())
            .filter(|first| first != node)
    }

    /// Every master takes part: a copy that was down at the review may have started since, and won.
    pub(super) fn begin_election(&mut self, component: Component) {
        self.hand_overs = 0;
        self.enter(Phase::Lead(component), |_| true);
    }

    /// The failure message, once the limit on hand-overs has been reached.
    pub(super) fn hand_over_limit_error(&self) -> Option<String> {
        let (Phase::Lead(component), count) = (self.phase, self.hand_overs) else { return None };
        (count >= HAND_OVERS_PER_MASTER * self.nodes.len()).then(|| {
            format!("no changed {component} won any of {count} elections, so none was seen to lead")
        })
    }
}
