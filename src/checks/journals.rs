//! Whether every journal on this master can be read.

use super::{Check, CheckId, Verdict};
use crate::journal::damage::DamagedRun;
use crate::journal::store::RunStore;

/// For `health`. `None` if every journal can be read.
pub fn check(store: &RunStore) -> Option<Check> {
    let damaged = match store.damaged() {
        Ok(damaged) => damaged,
        Err(error) => {
            let check =
                Check::new(CheckId::Journals, Verdict::Unknown, "the runs cannot be listed");
            return Some(check.evidence([crate::cause::chain(&error)]));
        }
    };
    let worst = damaged.iter().min_by_key(|run| run.ended)?;
    let verdict = if worst.ended { Verdict::Warn } else { Verdict::Fail };
    let check = Check::new(CheckId::Journals, verdict, "a run's journal is damaged");
    Some(
        check
            .evidence(damaged.iter().map(DamagedRun::to_string))
            .next(worst.advice().replace('\n', " ")),
    )
}
