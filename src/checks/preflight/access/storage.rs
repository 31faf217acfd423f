//! Whether the apiserver would still serve the same objects.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use super::Transition;
use super::config::Config;
use crate::change::Guard;
use crate::checks::Check;
use crate::cluster::etcd::Member;
use crate::observe::local::Node;

const SERVERS: &str = "etcd-servers";
const MOVE_DATA_ADVICE: &str = "Changing this setting does not move any data. Keep it as it is; to move a \
    cluster, stop every apiserver and copy the data with etcd's own tools.";

pub fn check_data_location(&Transition { before, after, .. }: &Transition) -> Vec<Check> {
    let mut checks = Vec::new();
    let [old, new] = [before, after].map(prefix);
    if old != new {
        let summary = format!(
            "the cluster's objects are under /{old} in etcd, so with --etcd-prefix=/{new} the \
             apiserver would serve none of them"
        );
        checks.push(Check::guard(Guard::Storage, summary).next(MOVE_DATA_ADVICE));
    }
    let [old, new] = [before, after].map(overrides);
    let stays = |resource: &&str| {
        let (was, is) = (old.get(resource), new.get(resource));
        was.zip(is).is_some_and(|(was, is)| was.iter().any(|server| is.contains(server)))
    };
    // Events expire after an hour, and moving them to a separate etcd is the usual reason for the
    // flag.
    let mut resources = old.keys().chain(new.keys()).filter(|name| !name.ends_with("/events"));
    if let Some(moved) = resources.find(|resource| !stays(resource)) {
        let summary = format!("the apiserver would look for {moved} in another etcd");
        checks.push(Check::guard(Guard::Storage, summary).next(MOVE_DATA_ADVICE));
    }
    checks
}

fn prefix<'a>(config: &'a Config) -> &'a str {
    config.flags.last("etcd-prefix").unwrap_or("/registry").trim_matches('/')
}

/// The servers for each `GROUP/RESOURCE`.
fn overrides<'a>(config: &'a Config) -> BTreeMap<&'a str, Vec<&'a str>> {
    let entries = config.list("etcd-servers-overrides").into_iter();
    let entries = entries.filter_map(|entry| entry.split_once('#'));
    entries.map(|(resource, servers)| (resource, servers.split(';').collect())).collect()
}

/// Asks each server that is new to the apiserver which cluster it belongs to.
pub async fn check_new_etcd_servers(
    node: &Node,
    before: &Config<'_>,
    after: &Config<'_>,
) -> Option<Check> {
    let (etcd, known) = (node.etcd.as_ref().ok()?, before.list(SERVERS));
    let members = etcd.members();
    let is_new = |url: &&str| !known.contains(url) && members.iter().all(|m| m.endpoint != *url);
    let added: Vec<_> = after.list(SERVERS).into_iter().filter(is_new).collect();
    added.first()?;
    let statuses = join_all(members.iter().map(|member| etcd.status(member))).await;
    let ours = statuses.into_iter().flatten().next()?.cluster;
    for url in added {
        let server = Member { name: url.into(), endpoint: url.into(), address: None, voter: true };
        match etcd.status(&server).await {
            Ok(status) if status.cluster == ours => {}
            Ok(_) => {
                let summary = format!("{url} is another etcd cluster, with other data");
                return Some(Check::guard(Guard::Storage, summary).next(MOVE_DATA_ADVICE));
            }
            Err(reason) => {
                let summary = format!("{url} is not known to be a member of this etcd cluster");
                let check = Check::guard(Guard::Storage, summary).evidence([reason]);
                return Some(check.next("Correct it, or start that member first."));
            }
        }
    }
    None
}
