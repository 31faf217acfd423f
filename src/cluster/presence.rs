//! The leased key that shows a run or an agent to be alive, and gives a run its place in the queue.
//! It never decides who holds the lock.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_local};

use super::Error;
use super::state_store::StateStore;
use crate::protocol::records::Write;

const TTL: Duration = Duration::from_secs(10);

pub struct Presence {
    state_store: Rc<StateStore>,
    lease: Rc<Cell<i64>>,
    keep_alive_task: JoinHandle<()>,
}

impl Presence {
    /// `who` builds the record to write for a given lease id.
    pub async fn announce(
        state_store: Rc<StateStore>,
        who: impl Fn(i64) -> Write + 'static,
    ) -> Result<Self, Error> {
        let lease = Rc::new(Cell::new(publish(&state_store, &who).await?));
        let keeper = spawn_local(keep_alive(state_store.clone(), who, lease.clone()));
        Ok(Self { state_store, lease, keep_alive_task: keeper })
    }

    pub fn lease(&self) -> i64 {
        self.lease.get()
    }

    /// Revokes the lease, so that the next in the queue need not wait for it to expire.
    pub async fn withdraw(self) {
        self.keep_alive_task.abort();
        let _ = tokio::time::timeout(TTL / 2, self.state_store.etcd.revoke_lease(self.lease.get()))
            .await;
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.keep_alive_task.abort();
    }
}

async fn publish(state_store: &StateStore, who: &impl Fn(i64) -> Write) -> Result<i64, Error> {
    let lease = state_store.etcd.grant_lease(TTL).await?;
    if state_store
        .update(|cluster_state| (vec![who(lease)], cluster_state.unreadable.is_empty()))
        .await?
    {
        // A failure is ignored: the record only explains to another cluster why it is refused, and
        // the next run tries again.
        let _ = state_store.tenant.record(&state_store.etcd).await;
    }
    Ok(lease)
}

async fn keep_alive(state_store: Rc<StateStore>, who: impl Fn(i64) -> Write, lease: Rc<Cell<i64>>) {
    // The runtime has one thread, which may be blocked for longer than the lease's TTL. Another
    // thread renews the lease when that happens.
    let heartbeat = state_store.etcd.renew_when_late(lease.get(), TTL / 2);
    loop {
        tokio::time::sleep(TTL / 4).await;
        // A pause or an outage can outlast the lease.
        if matches!(state_store.etcd.renew_lease(lease.get()).await, Ok(false))
            && let Ok(fresh) = publish(&state_store, &who).await
        {
            lease.set(fresh);
        }
        let _ = heartbeat.send(lease.get());
    }
}
