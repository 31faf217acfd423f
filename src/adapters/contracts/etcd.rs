use std::rc::Rc;
use std::time::Duration;

use futures_util::StreamExt;
use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};

use super::{Subject, eventually};
use crate::ports::etcd::EtcdMember;
use crate::ports::etcd::wire::request_op::Request;
use crate::ports::etcd::wire::{self, KeyValue};

/// The local member, and a prefix that no other test uses.
struct Keys(Rc<dyn EtcdMember>, String);

impl Keys {
    fn new(subject: &Subject) -> Self {
        let (access, env) = (subject.master().etcd_access(), subject.env);
        let member = env.clients.for_etcd(&access).unwrap().member(&access.endpoints[0]).unwrap();
        Self(member, format!("/contract-{}", env.clock.random()))
    }

    fn key(&self, name: &str) -> Vec<u8> {
        format!("{}/{name}", self.1).into()
    }

    fn end(&self) -> Vec<u8> {
        format!("{}0", self.1).into()
    }

    /// Writes, if the key was last changed at `revision`.
    async fn put_if(&self, name: &str, revision: i64, lease: i64) -> bool {
        let (key, target) = (self.key(name), wire::compare::Target::Mod.into());
        let compare =
            vec![wire::Compare { target, key: key.clone(), mod_revision: Some(revision) }];
        let request = Some(Request::Put(wire::PutRequest { key, value: name.into(), lease }));
        self.0
            .txn(wire::TxnRequest { compare, success: vec![wire::RequestOp { request }] })
            .await
            .unwrap()
    }

    async fn range(&self, limit: i64) -> wire::RangeResponse {
        let (key, range_end) = (self.key(""), self.end());
        self.0
            .range(wire::RangeRequest { key, range_end, limit, ..Default::default() })
            .await
            .unwrap()
    }

    async fn all(&self) -> Vec<KeyValue> {
        self.range(0).await.kvs
    }

    async fn clear(&self) {
        let request = Some(Request::Delete(wire::DeleteRangeRequest {
            key: self.key(""),
            range_end: self.end(),
        }));
        let delete =
            wire::TxnRequest { compare: vec![], success: vec![wire::RequestOp { request }] };
        assert!(self.0.txn(delete).await.unwrap() && self.all().await.is_empty());
    }
}

pub async fn a_transaction_commits_only_if_its_comparisons_hold(subject: Subject<'_>) {
    let keys = Keys::new(&subject);
    assert!(keys.put_if("a", 0, 0).await && !keys.put_if("a", 0, 0).await);
    let first = keys.all().await.remove(0);
    assert_eq!((first.version, first.create_revision), (1, first.mod_revision));
    assert!(
        keys.put_if("a", first.mod_revision, 0).await
            && !keys.put_if("a", first.mod_revision, 0).await
    );
    let second = keys.all().await.remove(0);
    assert_eq!((second.version, second.create_revision), (2, first.create_revision));

    // The seal relies on this: a key that is created again never has its old position.
    keys.clear().await;
    assert!(keys.put_if("a", 0, 0).await);
    let third = keys.all().await.remove(0);
    assert!(third.version == 1 && third.create_revision > second.mod_revision);
    keys.clear().await;
}

pub async fn a_range_is_ordered_and_counts_past_its_limit(subject: Subject<'_>) {
    let keys = Keys::new(&subject);
    for name in ["c", "a", "b"] {
        assert!(keys.put_if(name, 0, 0).await);
    }
    let page = keys.range(2).await;
    assert_eq!(Vec::from_iter(page.kvs.iter().map(|it| &it.value)), [b"a", b"b"]);
    assert!(page.count == 3 && page.header.unwrap().revision >= page.kvs[1].mod_revision);
    keys.clear().await;
}

pub async fn a_key_ends_with_its_lease(subject: Subject<'_>) {
    let keys = Keys::new(&subject);
    let long = keys.0.grant_lease(Duration::from_secs(600)).await.unwrap();
    let short = keys.0.grant_lease(Duration::from_secs(5)).await.unwrap();
    assert!(keys.put_if("short", 0, short).await && keys.put_if("long", 0, long).await);
    eventually("the short lease to expire", async || keys.all().await.len() == 1).await;
    assert!(!keys.0.renew_lease(short).await.unwrap() && keys.0.renew_lease(long).await.unwrap());
    keys.0.revoke_lease(long).await.unwrap();
    assert!(keys.all().await.is_empty() && keys.0.revoke_lease(long).await.is_err());
}

pub async fn a_watch_reports_a_write_in_its_range(subject: Subject<'_>) {
    let keys = Keys::new(&subject);
    let range = wire::watch_request::Create { key: keys.key(""), range_end: keys.end() };
    let mut events = keys.0.watch(range).await.unwrap();
    assert!(keys.put_if("a", 0, 0).await);
    assert_eq!(tokio::time::timeout(Duration::from_secs(60), events.next()).await, Ok(Some(())));
    keys.clear().await;
}

pub async fn a_member_knows_itself_its_leader_and_its_data(subject: Subject<'_>) {
    let Keys(member, _) = Keys::new(&subject);
    let (members, status) = (member.member_list().await.unwrap(), member.status().await.unwrap());
    let header = status.header.unwrap();
    let is_member = |id| members.iter().any(|it| it.id == id && !it.client_urls.is_empty());
    assert!(is_member(header.member_id) && is_member(status.leader));
    assert!(
        status.db_size >= status.db_size_in_use && status.raft_index >= status.raft_applied_index
    );
    assert!(member.metrics().await.unwrap().contains("etcd_server_quota_backend_bytes "));
    assert_eq!(member.alarm(wire::AlarmRequest::default()).await, Ok(vec![]));
    assert_eq!(
        member.hash(header.revision).await.unwrap(),
        member.hash(header.revision).await.unwrap()
    );

    let mut snapshot = Vec::new();
    member.snapshot(&mut snapshot).await.unwrap();
    let (database, sum) = snapshot.split_at(snapshot.len() - SHA256_OUTPUT_LEN);
    assert_eq!(digest(&SHA256, database).as_ref(), sum);
}
