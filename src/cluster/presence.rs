//! The leased key that shows a run or an agent to be alive, and gives a run its place in the queue.
//! It never decides who holds the lock.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_local};

use super::Error;
use super::state_store::Ledger;
use crate::protocol::records::Write;

const TTL: Duration = Duration::from_secs(10);

pub struct Presence {
    ledger: Rc<Ledger>,
    lease: Rc<Cell<i64>>,
    keeper: JoinHandle<()>,
}

impl Presence {
    /// `who` makes the record for a lease.
    pub async fn announce(
        ledger: Rc<Ledger>,
        who: impl Fn(i64) -> Write + 'static,
    ) -> Result<Self, Error> {
        let lease = Rc::new(Cell::new(publish(&ledger, &who).await?));
        let keeper = spawn_local(keep(ledger.clone(), who, lease.clone()));
        Ok(Self { ledger, lease, keeper })
    }

    pub fn lease(&self) -> i64 {
        self.lease.get()
    }

    /// Leaves at once, so that the next in the queue need not wait for the lease to expire.
    pub async fn withdraw(self) {
        self.keeper.abort();
        let _ = tokio::time::timeout(TTL / 2, self.ledger.etcd.revoke(self.lease.get())).await;
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.keeper.abort();
    }
}

async fn publish(ledger: &Ledger, who: &impl Fn(i64) -> Write) -> Result<i64, Error> {
    let lease = ledger.etcd.grant(TTL).await?;
    if ledger.update(|board| (vec![who(lease)], board.rejected.is_empty())).await? {
        // It only lets another cluster say why it is refused, and the next run tries again.
        let _ = ledger.tenant.record(&ledger.etcd).await;
    }
    Ok(lease)
}

async fn keep(ledger: Rc<Ledger>, who: impl Fn(i64) -> Write, lease: Rc<Cell<i64>>) {
    // One thread does all the work, and may be held up by it for longer than a lease lasts.
    let beat = ledger.etcd.renew_when_late(lease.get(), TTL / 2);
    loop {
        tokio::time::sleep(TTL / 4).await;
        // A pause or an outage can outlast the lease.
        if matches!(ledger.etcd.renew(lease.get()).await, Ok(false))
            && let Ok(fresh) = publish(&ledger, &who).await
        {
            lease.set(fresh);
        }
        let _ = beat.send(lease.get());
    }
}
