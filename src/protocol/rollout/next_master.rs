//! The order in which a rollout changes the masters. It is the order of the rollout's own list.

use super::{Mark, Rollout, Seat};

impl Rollout {
    pub(super) fn next_master(&self) -> Option<&Seat> {
        self.seats.iter().find(|seat| seat.mark != Mark::Done)
    }

    /// Sets the order for a pass. A leader that keeps the lead through its restart goes first,
    /// because it proves the change as it takes it. Any other leader goes last, so that it hands
    /// over only once, to a master that is done.
    pub(super) fn order_masters(&mut self) {
        self.seats.sort_by_key(|seat| {
            let review = &seat.review;
            (!review.keeps_lead, review.leads, review.exempt.len(), seat.node.clone())
        });
    }

    /// Moves `node` ahead of the other masters that are still due.
    pub(super) fn put_first(&mut self, node: &str) {
        self.seats.sort_by_key(|seat| seat.mark == Mark::Due && seat.node != node);
    }

    pub(super) fn put_absent_last(&mut self, is_alive: impl Fn(&str) -> bool) {
        self.seats.sort_by_key(|seat| seat.mark == Mark::Due && !is_alive(&seat.node));
    }

    /// A rollback begins with the master that was changed last.
    pub(super) fn reverse_order(&mut self) {
        self.seats.reverse();
    }
}
