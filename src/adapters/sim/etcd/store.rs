//! A cluster's keys, leases and watches.

use tokio::sync::mpsc::UnboundedSender;

use crate::adapters::sim::World;
use crate::ports::etcd::wire::request_op::Request;
use crate::ports::etcd::wire::{self, KeyValue};
use crate::ports::etcd::{Error, Result};

pub struct Watch {
    pub client: usize,
    pub member: usize,
    pub range: wire::watch_request::Create,
    pub events: UnboundedSender<()>,
}

pub fn contains(start: &[u8], end: &[u8], key: &[u8]) -> bool {
    match end {
        [] => key == start,
        [0] => key >= start,
        _ => (start..end).contains(&key),
    }
}

impl World {
    pub(super) fn commit(&mut self, cluster: usize, request: &wire::TxnRequest) -> Result<bool> {
        let requests = || request.success.iter().filter_map(|operation| operation.request.as_ref());
        let puts = || {
            requests().filter_map(|it| if let Request::Put(put) = it { Some(put) } else { None })
        };
        let etcd = &mut self.etcds[cluster];
        etcd.raft_index += 1;
        let revision_of = |key| etcd.keys.get(key).map_or(0, |entry| entry.mod_revision);
        if etcd.is_full && puts().next().is_some() {
            return Err(Error::NoSpace);
        } else if request.compare.iter().any(|it| Some(revision_of(&it.key)) != it.mod_revision) {
            return Ok(false);
        } else if puts().any(|put| put.lease != 0 && !etcd.leases.contains_key(&put.lease)) {
            return Err(Error::Failed("etcdserver: requested lease not found".into()));
        }
        let (revision, mut changed) = (etcd.revision + 1, Vec::new());
        for request in requests() {
            match request {
                Request::Put(wire::PutRequest { key, value, lease }) => {
                    let new = || KeyValue {
                        key: key.clone(),
                        create_revision: revision,
                        ..KeyValue::default()
                    };
                    let entry = etcd.keys.entry(key.clone()).or_insert_with(new);
                    (entry.version, entry.mod_revision) = (entry.version + 1, revision);
                    (entry.value, entry.lease) = (value.clone(), *lease);
                    changed.push(key.clone());
                }
                Request::Delete(range) => {
                    let gone = etcd
                        .keys
                        .extract_if(.., |key, _| contains(&range.key, &range.range_end, key));
                    changed.extend(gone.map(|(key, _)| key));
                }
            }
        }
        self.publish(cluster, &changed);
        Ok(true)
    }

    pub(super) fn revoke(&mut self, cluster: usize, id: i64) -> bool {
        self.etcds[cluster].raft_index += 1;
        let gone = self.etcds[cluster].keys.extract_if(.., |_, entry| entry.lease == id);
        let gone = Vec::from_iter(gone.map(|(key, _)| key));
        self.publish(cluster, &gone);
        self.etcds[cluster].leases.remove(&id).is_some()
    }

    fn publish(&mut self, cluster: usize, changed: &[Vec<u8>]) {
        self.etcds[cluster].revision += i64::from(!changed.is_empty());
        for Watch { client, member, range, events } in &self.etcds[cluster].watches {
            let is_touched = changed.iter().any(|key| contains(&range.key, &range.range_end, key));
            if is_touched && self.etcd_serves(*member) && self.can_reach(*client, *member) {
                let _ = events.send(());
            }
        }
    }
}
