//! The order in which a rollout changes the masters, which is the order of `Rollout::nodes`.

use super::{NodePhase, NodeStatus, Rollout};

impl Rollout {
    pub(super) fn next_master(&self) -> Option<&NodeStatus> {
        self.nodes.iter().find(|status| status.phase != NodePhase::Done)
    }

    /// Sets the order for a pass. A leader that keeps its lease through a restart goes first,
    /// because it then proves the change as leader at once. Any other leader goes last, so that
    /// leadership moves only once, to a master that is already changed.
    pub(super) fn order_masters(&mut self) {
        self.nodes.sort_by_key(|status| {
            let review = &status.review;
            (
                !review.keeps_leadership,
                review.leader_count,
                review.exempt.len(),
                status.node.clone(),
            )
        });
    }

    /// Moves `node` ahead of the other masters that are still due.
    pub(super) fn put_first(&mut self, node: &str) {
        self.nodes.sort_by_key(|status| status.phase == NodePhase::Pending && status.node != node);
    }

    pub(super) fn put_absent_last(&mut self, is_alive: impl Fn(&str) -> bool) {
        self.nodes
            .sort_by_key(|status| status.phase == NodePhase::Pending && !is_alive(&status.node));
    }

    /// A rollback begins with the master that was changed last.
    pub(super) fn reverse_order(&mut self) {
        self.nodes.reverse();
    }
}
