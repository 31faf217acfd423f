//! Removing the plaintext copies that remain after re-encryption: in etcd's history, in the free
//! pages of its database, which every later snapshot would copy, and in quorate's snapshots.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::Instant;

use crate::cause;
use crate::checks::snapshot_space;
use crate::cluster::Error;
use crate::cluster::etcd::{Etcd, Member};
use crate::cluster::presence::Presence;
use crate::engine::steps::save_snapshot;
use crate::host::files;
use crate::observe::master::Master;
use crate::observe::peers;
use crate::ports::SetupError;
use crate::ports::fs::Open;
use crate::protocol::lock;
use crate::protocol::records::{self, Claimant, Lock};
use crate::protocol::run::event::RunOptions;

/// An etcd key and the numbers that follow it are shorter than this.
const MAX_ENTRY_HEADER_BYTES: usize = 1024;

pub struct PlaintextCleanup<'a> {
    pub master: &'a Master,
    /// The etcd prefixes under which every value must be encrypted.
    pub prefixes: Vec<String>,
    /// The identity used in the lock queue. Its `run` also names the new snapshot.
    pub claimant: Claimant,
    pub lock_wait: Duration,
    pub options: RunOptions,
}

impl PlaintextCleanup<'_> {
    /// Returns whether it found plaintext. A member on another host with an agent is left to that one.
    pub async fn run(&self) -> Result<bool, String> {
        let etcd = self.master.etcd().await.map_err(|error| cause::chain(&error))?;
        let mut members = etcd.members();
        let agents =
            self.master.cluster_state().await.map_err(|error| cause::chain(&error))?.agents;
        let has_agent =
            |member: &Member| agents.iter().any(|agent| agent.address == member.address);
        members.retain(|it| it.is_local(self.master.env.net) || !has_agent(it));
        let mut found = !self.snapshots_with_plaintext().await?.is_empty();
        for member in &members {
            found = found || self.holds_plaintext(&etcd, member).await?;
        }
        if found {
            let presence =
                self.await_front_of_queue(&etcd).await.map_err(|error| cause::chain(&error))?;
            let removed = self.remove(&etcd, &members).await;
            presence.withdraw().await;
            removed?;
        }
        Ok(found)
    }

    async fn remove(&self, etcd: &Etcd, members: &[Member]) -> Result<(), String> {
        for member in members {
            if self.holds_plaintext(etcd, member).await? {
                tracing::warn!("compacting etcd and defragmenting {}", member.label());
                etcd.compact(member, etcd.status(member).await?.revision).await?;
                etcd.defragment(member).await?;
                if self.holds_plaintext(etcd, member).await? {
                    return Err(format!("{} still holds unencrypted values", member.label()));
                }
            }
        }
        self.replace_snapshots().await?;
        match self.snapshots_with_plaintext().await?.first() {
            Some(path) => Err(format!("{} still holds unencrypted values", path.display())),
            None => Ok(()),
        }
    }

    /// The old snapshots are deleted only after the new one is verified.
    async fn replace_snapshots(&self) -> Result<(), String> {
        let (outdated, store) = (self.snapshots_with_plaintext().await?, &self.master.store);
        let Some(newest) = outdated.first() else { return Ok(()) };
        let name = newest.file_name().unwrap_or_default().to_string_lossy();
        let sequence = name.split('-').next().unwrap_or_default();
        let (node, draft) = (self.master.node().await, store.snapshot_draft());
        let room = self.options.apply_accepted_guards(
            snapshot_space::SnapshotSpace::measure(self.master, &node).await?.check(),
        );
        if room.blocks() {
            let clear = crate::list(outdated.iter().map(|path| path.display()));
            return Err(format!(
                "{}\nFree disk space, or delete the snapshots that hold unencrypted values: {clear}",
                room.summary
            ));
        }
        let path = store.snapshots().join(format!("{sequence}-{}.db", self.claimant.run));
        let saved = save_snapshot(&node, &draft, &path).await;
        let remove = |path: &PathBuf| {
            files::remove(self.master.env.fs, path).map_err(|error| cause::chain(&error))
        };
        remove(&draft)?;
        saved?;
        outdated.iter().filter(|old| **old != path).try_for_each(remove)
    }

    /// Waits to be first in the lock queue, since a member cannot serve while it is defragmented.
    /// That blocks every run and every other master and, unlike the lock, ends if this agent dies.
    async fn await_front_of_queue(&self, etcd: &Etcd) -> Result<Presence, Error> {
        let (state_store, began) = (self.master.state_store().await?, Instant::now());
        let run = format!("{}-{}", self.claimant.run, self.claimant.node);
        let who = Claimant { run: run.clone(), ..self.claimant.clone() };
        let present = move |lease| records::Write::RegisterRun { who: who.clone(), lease };
        let presence = Presence::announce(state_store.clone(), present).await?;
        loop {
            let obstacle = match state_store.read().await {
                Err(error) => cause::chain(&error),
                Ok(cluster_state) if cluster_state.lock != Lock::Free => {
                    lock::describe(&cluster_state, self.master.env.now())
                }
                Ok(cluster_state)
                    if cluster_state.live_runs.first().is_none_or(|first| first.run != run) =>
                {
                    "another master is ahead in the queue".into()
                }
                Ok(cluster_state) => {
                    let voters = peers::voters(etcd, &cluster_state, &[]).await;
                    match voters.iter().find(|it| it.health.is_err() || it.marked_down) {
                        Some(voter) => format!("{} is down", voter.label),
                        None => return Ok(presence),
                    }
                }
            };
            if began.elapsed() >= self.lock_wait {
                return Err(Error::Setup(SetupError::Other(format!(
                    "etcd cannot be defragmented: {obstacle}"
                ))));
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn holds_plaintext(&self, etcd: &Etcd, member: &Member) -> Result<bool, String> {
        let mut search = PlaintextScanner::new(&self.prefixes);
        let read = etcd.snapshot(member, &mut search).await;
        read.map(|()| search.found).map_err(|why| format!("{}: {why}", member.label()))
    }

    async fn snapshots_with_plaintext(&self) -> Result<Vec<PathBuf>, String> {
        let all =
            snapshot_space::newest_first(self.master.env.fs, &self.master.store.snapshots(), None);
        let (all, folders) = (all.map_err(|error| cause::chain(&error))?, self.prefixes.clone());
        let fs = self.master.env.fs;
        let read = move || {
            let mut clear = Vec::new();
            for path in all {
                let mut search = PlaintextScanner::new(&folders);
                fs.open(&path, Open::Read)
                    .and_then(|mut file| io::copy(&mut file, &mut search))
                    .map_err(|error| format!("{}: {error}", path.display()))?;
                clear.extend(search.found.then_some(path));
            }
            Ok(clear)
        };
        self.master.env.exec.off_thread(read).await
    }
}

/// Scans a database's raw bytes, free pages included, for a plaintext value under some prefixes.
struct PlaintextScanner<'a> {
    prefixes: &'a [String],
    tail: Vec<u8>,
    found: bool,
}

impl<'a> PlaintextScanner<'a> {
    fn new(folders: &'a [String]) -> Self {
        Self { prefixes: folders, tail: Vec::new(), found: false }
    }
}

impl Write for PlaintextScanner<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.found {
            self.tail.extend(bytes);
            let slashes = self.tail.iter().enumerate().filter(|(_, byte)| **byte == b'/');
            self.found = slashes.map(|(at, _)| &self.tail[at..]).any(|rest| {
                self.prefixes.iter().any(|folder| rest.starts_with(folder.as_bytes()))
                    && value_after_key(rest)
                        .is_some_and(|value| value.starts_with(b"k8s\0") || value.starts_with(b"{"))
            });
            self.tail.drain(..self.tail.len().saturating_sub(MAX_ENTRY_HEADER_BYTES));
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// etcd stores a protobuf of the key, two revisions, a version, and the value after its length.
fn value_after_key(bytes: &[u8]) -> Option<&[u8]> {
    let end = bytes.iter().take(MAX_ENTRY_HEADER_BYTES).position(u8::is_ascii_control)?;
    [0x10, 0x18, 0x20, 0x2a].iter().try_fold(&bytes[end..], |rest, tag| {
        let mut rest = rest.strip_prefix(&[*tag])?;
        prost::encoding::decode_varint(&mut rest).ok().map(|_| rest)
    })
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::ports::etcd::wire::KeyValue;

    #[test]
    fn only_plaintext_under_the_prefix_is_found_whatever_the_chunk_size() {
        let folders = ["/registry/secrets/".to_owned()];
        for (key, value, clear) in [
            ("/registry/secrets/default/a", &b"k8s\0\n\x0c"[..], true),
            ("/registry/secrets/default/a", b"{\"kind\"", true),
            ("/registry/secrets/default/a", b"k8s:enc:aescbc:v1:k:", false),
            ("/registry/secrets/default/deleted", b"", false),
            ("/registry/pods/default/a", b"k8s\0 /registry/secrets/", false),
        ] {
            let mut entry = KeyValue { key: key.into(), value: value.into(), ..Default::default() };
            (entry.create_revision, entry.mod_revision, entry.version) = (16, 70_000, 2);
            let mention = [&[b'/'; 2980][..], b"get /registry/secrets/"].concat();
            let bytes = [mention, entry.encode_to_vec(), vec![0; 9]].concat();
            for size in [7, 3010, 9000] {
                let mut search = PlaintextScanner::new(&folders);
                bytes.chunks(size).for_each(|chunk| search.write_all(chunk).unwrap());
                assert_eq!(search.found, clear, "{key} in pieces of {size}");
            }
        }
    }
}
