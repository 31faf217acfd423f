//! Data directories: how a member starts from one or without one, and what etcd's tools do to them.

use std::path::{Path, PathBuf};

use prost::Message;
use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};

use super::{Etcd, Membership, Registration};
use crate::adapters::sim::{Port, World, or_hang};
use crate::change::Component;
use crate::ports::etcd::wire::{self, KeyValue};

pub const DATABASE: &str = "/var/lib/etcd/member/snap/db";
const NAMESPACE: &[u8] = b"/registry/namespaces/kube-system";
/// As a bbolt database begins.
const HEADER: &[u8; 20] = b"0123456789abcdef\xed\xda\x0c\xed";
const FIRST_ID: u64 = 1;

impl Etcd {
    pub(super) fn snapshot(&self) -> Vec<u8> {
        let header = Some(wire::ResponseHeader { revision: self.revision, ..Default::default() });
        let database =
            wire::RangeResponse { header, kvs: self.keys.values().cloned().collect(), count: 0 }
                .encode_to_vec();
        let database = [&HEADER[..], &database].concat();
        [&database, digest(&SHA256, &database).as_ref()].concat()
    }
}

impl World {
    /// A cluster of all the masters, which has only what an apiserver writes first.
    fn found_etcd(&mut self) -> usize {
        let value = format!("{:08}-0000-0000-0000-000000000000", self.etcds.len()).into();
        let namespace = KeyValue {
            key: NAMESPACE.into(),
            value,
            create_revision: 1,
            mod_revision: 1,
            version: 1,
            lease: 0,
        };
        let members = self.all().map(|master| Registration {
            id: master as u64 + 1,
            master,
            ..Default::default()
        });
        let (keys, members) = ([(NAMESPACE.into(), namespace)].into(), members.collect());
        self.etcds.push(Etcd {
            id: FIRST_ID,
            members,
            keys,
            revision: 1,
            raft_index: 1,
            ..Etcd::default()
        });
        self.etcds.len() - 1
    }

    pub(in crate::adapters::sim) fn install_etcd(&mut self) {
        let cluster = self.found_etcd();
        for master in self.all() {
            self.write_database(
                master,
                DATABASE.as_ref(),
                Membership { cluster, id: master as u64 + 1 },
            );
            ["/usr/bin/etcd", "/usr/bin/etcdutl"]
                .iter()
                .for_each(|it| self.masters[master].disk.install(it, ""));
        }
    }

    fn write_database(
        &mut self,
        master: usize,
        path: &Path,
        Membership { cluster, id }: Membership,
    ) {
        self.masters[master].disk.install(path, &format!("{cluster} {id}"));
    }

    fn read_database(&self, master: usize, path: &Path) -> Option<Membership> {
        let text = self.masters[master].disk.read(path)?;
        let (cluster, id) = text.split_once(' ')?;
        Some(Membership { cluster: cluster.parse().ok()?, id: id.parse().ok()? })
    }

    /// As a member is about to listen. The error is its last words.
    pub(in crate::adapters::sim) fn open_etcd_data(
        &mut self,
        master: usize,
    ) -> Result<(), &'static str> {
        let membership = match self.read_database(master, DATABASE.as_ref()) {
            None if self.masters[master].disk.find(DATABASE.as_ref()).is_ok() => {
                return Err("panic: a bad page");
            }
            None => self.bootstrap(master)?,
            Some(membership) => membership,
        };
        let etcd = &mut self.etcds[membership.cluster];
        let own = etcd.members.iter_mut().find(|it| it.id == membership.id && it.master == master);
        own.ok_or("the member has been permanently removed")?.has_started = true;
        if etcd.is_restored {
            self.current_etcd = self.current_etcd.max(membership.cluster);
        }
        self.write_database(master, DATABASE.as_ref(), membership);
        self.masters[master].processes.get_mut(&Component::Etcd).unwrap().membership =
            Some(membership);
        Ok(())
    }

    fn bootstrap(&mut self, master: usize) -> Result<Membership, &'static str> {
        let process = &self.masters[master].processes[&Component::Etcd];
        let setting = |name: &str| {
            let flag = process.argv.iter().find_map(|it| it.strip_prefix(&format!("--{name}=")));
            flag.or(process
                .environment
                .get(&format!("ETCD_{}", name.to_uppercase().replace('-', "_")))
                .map(|it| &**it))
        };
        let reached = self.all().filter(|other| *other != master && self.can_reach(master, *other));
        let clusters = Vec::from_iter(reached.filter_map(|other| Some(self.etcd_member(other)?.0)));
        let listed = |cluster: &usize| {
            Some((*cluster, self.etcds[*cluster].members.iter().find(|it| it.master == master)?))
        };
        let found = clusters.iter().find_map(listed);
        if setting("initial-cluster-state") == Some("existing") {
            let (cluster, own) = found.ok_or("Error: cannot fetch cluster info from peer urls")?;
            let named = setting("initial-cluster").unwrap_or_default().split(',').count();
            return match (named == self.etcds[cluster].members.len(), own.has_started) {
                (false, _) => Err("Error: member count is unequal"),
                (_, true) => Err("panic: tocommit is out of range"),
                _ => Ok(Membership { cluster, id: own.id }),
            };
        }
        if setting("initial-cluster").is_some_and(|it| !it.contains(',')) {
            let cluster = self.found_etcd();
            self.etcds[cluster].members.retain(|it| it.master == master);
            return Ok(Membership { cluster, id: master as u64 + 1 });
        }
        match found {
            Some((cluster, own)) if !own.has_started && own.id == master as u64 + 1 => {
                Ok(Membership { cluster, id: own.id })
            }
            Some(_) => Err("Error: member has already been bootstrapped"),
            None => Ok(Membership { cluster: self.found_etcd(), id: master as u64 + 1 }),
        }
    }

    fn restore_snapshot(
        &mut self,
        master: usize,
        folder: &Path,
        args: &[String],
    ) -> Result<(), &'static str> {
        let disk = &self.masters[master].disk;
        let file = &disk.inodes
            [disk.find(&folder.join(&args[2])).map_err(|_| "Error: no such file")?]
        .content;
        let (database, claimed) = file.split_at(file.len().saturating_sub(SHA256_OUTPUT_LEN));
        let found = wire::RangeResponse::decode(database.get(HEADER.len()..).unwrap_or_default())
            .ok()
            .filter(|_| digest(&SHA256, database).as_ref() == claimed);
        let found = found.ok_or("Error: expected another sha256")?;
        let revision = found.header.unwrap_or_default().revision
            + flag(args, "bump-revision").map_or(0, |it| it.parse().unwrap());
        let keys = found.kvs.into_iter().map(|it| (it.key.clone(), it)).collect();
        let membership =
            self.found_alone(master, Etcd { keys, revision, is_restored: true, ..Etcd::default() });
        self.write_database(master, &database_in(folder, args), membership);
        Ok(())
    }

    fn found_alone(&mut self, master: usize, etcd: Etcd) -> Membership {
        let (cluster, id) = (self.etcds.len(), 100 * self.etcds.len() as u64);
        self.etcds.push(Etcd {
            id,
            members: vec![Registration { id, master, ..Default::default() }],
            raft_index: 1,
            ..etcd
        });
        Membership { cluster, id }
    }

    fn open_scratch(
        &mut self,
        master: usize,
        folder: &Path,
        args: &[String],
    ) -> Option<Membership> {
        let found = self.read_database(master, &database_in(folder, args))?;
        let Etcd { keys, revision, .. } = &self.etcds[found.cluster];
        Some(match args.iter().any(|it| it == "--force-new-cluster") {
            true => self.found_alone(
                master,
                Etcd { keys: keys.clone(), revision: *revision, ..Etcd::default() },
            ),
            false => found,
        })
    }
}

fn flag<'a>(args: &'a [String], name: &str) -> Option<&'a str> {
    args.iter().find_map(|it| it.strip_prefix(&format!("--{name}=")))
}

fn database_in(folder: &Path, args: &[String]) -> PathBuf {
    folder.join(flag(args, "data-dir").unwrap()).join("member/snap/db")
}

struct Running(Port);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.query(|world, _| world.programs[self.0.0].scratch_etcd = None);
    }
}

/// Returns the exit code and the output. A server runs until the future is dropped.
pub async fn run_tool(port: Port, folder: &Path, args: &[String]) -> (i32, &'static str) {
    match args[0].as_str() {
        "--version" => (0, "etcd Version: 3.6.5"),
        "snapshot" if args[2] == "--help" => (0, "--initial-cluster-token --bump-revision"),
        "snapshot" => {
            let restored =
                or_hang(port.effect("restore", |world, master| {
                    world.restore_snapshot(master, folder, args)
                }));
            restored.await.map_or_else(|words| (1, words), |()| (0, ""))
        }
        _ => {
            let start = |world: &mut World, master| {
                let membership = world.open_scratch(master, folder, args)?;
                world.programs[port.0].scratch_etcd.replace(membership);
                Some(())
            };
            match or_hang(port.effect("scratch", start)).await {
                Some(()) => {
                    let _running = Running(port);
                    std::future::pending().await
                }
                None => (1, "panic: a bad page"),
            }
        }
    }
}
