//! Reading a large range a page at a time.

use super::{Error, Etcd, prefix_end};
use crate::ports::etcd::wire;

/// Keys per page. It is small because one value may exceed a megabyte.
const PAGE_SIZE: usize = 50;

/// The keys under a prefix that ends in a slash. Each page is read at the latest revision, so that
/// a compaction cannot interrupt the listing.
pub struct Pages<'a> {
    etcd: &'a Etcd,
    next: Option<Vec<u8>>,
    end: Vec<u8>,
}

impl Etcd {
    pub fn pages(&self, prefix: &str) -> Pages<'_> {
        Pages { etcd: self, next: Some(prefix.into()), end: prefix_end(prefix) }
    }
}

impl Pages<'_> {
    pub async fn next(&mut self) -> Result<Option<Vec<wire::KeyValue>>, Error> {
        let Some(key) = self.next.take() else { return Ok(None) };
        let (range_end, limit) = (self.end.clone(), PAGE_SIZE as i64);
        let request = &wire::RangeRequest { key, range_end, limit, ..Default::default() };
        let page = self
            .etcd
            .call_any_member(async |member| member.range(request.clone()).await)
            .await?
            .kvs;
        self.next = page.get(PAGE_SIZE - 1).map(|last| [&last.key[..], &[0]].concat());
        Ok(Some(page))
    }
}
