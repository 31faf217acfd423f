//! Carrying a master's diary into the job's record in etcd. It can be repeated, and never does work.

use super::state::Diary;
use super::store::Book;
use super::{Job, schedule};
use crate::observe::master::Master;
use crate::protocol::job_record::Shared;
use crate::protocol::records::{Board, Write};
use crate::protocol::run::event::Fault;
use crate::protocol::run::goal::job_identity;

pub fn is_owed(diary: &Diary, node: &str, shared: Option<&Shared>) -> bool {
    let mut told = shared.cloned().unwrap_or_default();
    diary.tell(node, &mut told);
    diary.unpublished || Some(&told) != shared
}

/// With the job, it also draws the values for `R` unless some master has.
pub async fn publish(master: &Master, book: &Book, job: Option<&Job>) -> Result<(), Fault> {
    amend(master, book, job, |_, _, _| ()).await.map(drop)
}

/// Publishes, and lets `decide` change the record in the same transaction.
pub(super) async fn amend<T>(
    master: &Master,
    book: &Book,
    job: Option<&Job>,
    decide: impl Fn(&Diary, &mut Shared, &Board) -> T,
) -> Result<(Shared, T), Fault> {
    let (ledger, dice) = (master.ledger().await?, [(); 6].map(|()| master.env.clock.random()));
    let attempt = |board: &Board| {
        // Read after the board, so that a claim on the board is never news to the diary.
        let (mut diary, old) = (book.read()?, board.jobs.get(&book.name));
        if diary.resolved.is_none() {
            let mut dice = dice.into_iter();
            let pick = |range: std::ops::RangeInclusive<u32>| {
                range.start() + dice.next().unwrap_or(0) % (range.end() - range.start() + 1)
            };
            diary.resolved = Some(schedule::resolve(&diary.expression, pick));
        }
        let mut shared = old.cloned().unwrap_or_default();
        diary.tell(&master.settings.node, &mut shared);
        let (answer, mut writes) = (decide(&diary, &mut shared, board), Vec::new());
        if old != Some(&shared) {
            writes.push(Write::Job { name: book.name.clone(), shared: shared.clone().into() });
        }
        if diary.unpublished && diary.switch.suspended_by.is_none() {
            writes.push(Write::Forgive { change: ledger.key.pseudonym(&job_identity(&book.name)) });
        }
        Ok::<_, Fault>((writes, (shared, answer)))
    };
    let written = ledger.update(|board| match attempt(board) {
        Ok((writes, answer)) => (writes, Ok(answer)),
        Err(fault) => (Vec::new(), Err(fault)),
    });
    let (shared, answer) = written.await??;
    book.update(|diary| match job {
        Some(job) => diary.follow(job, Some(&shared), master.env.now()),
        None => diary.unpublished &= diary.switch != shared.switch,
    })?;
    Ok((shared, answer))
}
