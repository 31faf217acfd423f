//! Ids for runs, rollouts and job attempts. They sort by time.

use jiff::Timestamp;

use crate::ports::Clock;

pub fn new_id(clock: &dyn Clock, at: Timestamp) -> String {
    format!("{}-{:08x}", at.strftime("%Y%m%d-%H%M%S"), clock.random())
}
