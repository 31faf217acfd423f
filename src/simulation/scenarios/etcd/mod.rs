//! Backups of etcd, and the ways to bring it back.

mod backup;
mod kills;
mod rejoin;
mod restore;

use super::harness::*;
use crate::adapters::sim::DATABASE;

const BEFORE: &str = "/registry/configmaps/default/before";
const AFTER: &str = "/registry/configmaps/default/after";
const REJOIN: &str = "etcd rejoin --yes";
const FROM_MEMBER: &str = "etcd restore --from-member --yes";

fn put(key: &str) {
    with(|world| world.put_key(key, Some(b"x")));
}

fn has(key: &str) -> bool {
    with(|world| world.etcd().keys.contains_key(key.as_bytes()))
}

impl Host {
    /// Its member then starts again with no data.
    fn wipe(self) {
        with(|world| {
            world.masters[self.0].disk.remove("/var/lib/etcd/member".as_ref(), None).unwrap();
            let folder = world.masters[self.0].disk.find("/var/lib/etcd".as_ref()).unwrap();
            world.masters[self.0].disk.sync(folder);
            world.end_process(self.0, Etcd, None);
        });
    }

    /// As on a new disk.
    fn forget_all(self) {
        with(|world| world.masters[self.0].disk.remove(format!("{STATE}/etcd").as_ref(), None))
            .unwrap();
    }

    /// As kubeadm's first master does when it has lost its data.
    fn found_alone(self) {
        let manifest = self.manifest(Etcd);
        let others = String::from_iter(
            self.others().map(|it| format!(",{it}=https://192.0.2.1{}:2380", it.0 + 1)),
        );
        self.set_manifest(Etcd, &manifest.replace(&others, ""));
        self.wipe();
    }

    /// Returns its id.
    async fn back_up(self) -> String {
        self.run("etcd backup").await.exits(0)["id"].as_str().unwrap().into()
    }

    /// The databases that have been set aside.
    fn old_data(self) -> Vec<String> {
        let folders =
            with(|world| world.masters[self.0].disk.list("/var/lib/etcd".as_ref())).unwrap();
        let old = folders.iter().filter(|it| it.to_string_lossy().contains("member.old-"));
        old.filter_map(|it| self.read(&format!("{}/snap/db", it.display()))).collect()
    }

    fn database(self) -> String {
        self.read(DATABASE).unwrap()
    }
}

/// Once every agent has seen the cluster.
async fn remembered() {
    eventually("the members to be known", async || {
        all().all(|it| it.exists(&format!("{STATE}/etcd/cluster.json")))
    })
    .await;
}

/// Every master is a voter of one cluster, all of it works, and nothing is left open.
async fn require_whole() {
    let is_whole = |world: &mut World| {
        let voters =
            world.etcd().members.iter().filter(|it| !it.is_learner && !it.is_corrupt).count();
        let first = world.etcd_member(0).map(|it| it.0);
        let works = |master: usize| {
            Component::CONTROL_PLANE.iter().all(|it| world.works(master, *it))
                && world.etcd_member(master).map(|it| it.0) == first
        };
        voters == world.masters.len()
            && world.etcd().members.len() == voters
            && world.all().all(works)
    };
    assert!(until(120, is_whole).await, "the cluster is not whole");
    assert!(M1.is_lock_free().await);
    for host in all() {
        assert!(
            !host.exists(&format!("{STATE}/etcd/recovery.json"))
                && !host.exists("/var/lib/etcd/quorate-restore"),
            "{host}"
        );
    }
}
