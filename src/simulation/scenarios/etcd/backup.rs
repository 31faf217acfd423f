//! Taking, proving, keeping and copying backups, and the jobs that look after etcd.

use std::time::Duration;

use age::secrecy::ExposeSecret;
use tokio::time::sleep;

use super::*;

const BACKUPS: &str = "/var/lib/quorate/etcd/backups";

fn bytes(host: Host, path: &str) -> Vec<u8> {
    with(|world| {
        let disk = &world.masters[host.0].disk;
        disk.inodes[disk.find(path.as_ref()).unwrap()].content.clone()
    })
}

fn write_bytes(host: Host, path: &str, content: &[u8]) {
    host.write(path, "");
    with(|world| {
        let disk = &mut world.masters[host.0].disk;
        let inode = disk.find(path.as_ref()).unwrap();
        disk.inodes[inode].content = content.into();
    });
}

/// Returns the public key.
fn new_identity(host: Host, path: &str) -> String {
    let identity = age::pq::Identity::generate();
    host.write(
        path,
        &format!("\u{feff}# a comment\r\n{} \r\n", identity.to_string().expose_secret()),
    );
    identity.to_public().to_string()
}

async fn listed(host: Host) -> Vec<Value> {
    column(&host.run("etcd backups").await.exits(0)["backups"], "location")
}

fn install_job(text: &str) {
    M1.write("/etc/quorate/jobs.d/job.yaml", text);
}

#[test]
fn retention_keeps_the_last_proven_backup_while_proofs_fail() {
    scenario(Setup::KUBEADM, async || {
        let verdict = async || {
            let health = M1.run("health").await;
            items(&health["checks"]).iter().find(|it| it["name"] == "etcd-backup").unwrap()["verdict"].clone()
        };
        M1.configure("backup: {keep: 1}");
        assert_eq!(verdict().await, "warn");
        M1.back_up().await;
        sleep(Duration::from_secs(2)).await;
        install_job(include_str!("../../../../jobs/etcd-backup.yaml"));
        M1.run("jobs run etcd-backup --yes").await.exits(0).says("is proven");
        let [proven] = &listed(M1).await[..] else { panic!("only the newest is kept") };
        assert_eq!(verdict().await, "pass");

        M1.remove("/usr/bin/etcdutl");
        for _ in 0..2 {
            sleep(Duration::from_secs(2)).await;
            M1.run("etcd backup").await.exits(1).says("is not proven: cannot find etcdutl");
        }
        let all = M1.run("etcd backups").await.exits(0);
        assert_eq!(column(&all["backups"], "proven"), [true, false]);
        assert_eq!(all["backups"][0]["location"], *proven);
        assert!(!M1.exists(&format!("{BACKUPS}/.scratch")));
    });
}

#[test]
fn no_backup_is_taken_onto_a_full_disk_or_of_a_cluster_that_has_lost_its_data() {
    scenario(Setup::KUBEADM, async || {
        M1.back_up().await;
        let before = listed(M1).await;
        M1.strike(Fault::FullDisk, Duration::from_secs(5));
        assert_ne!(M1.run("etcd backup").await.exit, 0);
        all().for_each(Host::wipe);
        assert!(until(120, |world| world.etcd_serves(0)).await);
        sleep(Duration::from_secs(40)).await;
        M1.run("etcd backup").await.exits(3).says("started again without this cluster's data");
        M1.run("doctor").await.says("etcd-data-lost").says("quorate etcd restore BACKUP");
        assert_eq!(listed(M1).await, before);
    });
}

#[test]
fn a_bad_backup_or_a_wrong_key_is_refused_before_anything_stops() {
    scenario(Setup::KUBEADM, async || {
        let recipient = new_identity(M1, "/root/right.key");
        new_identity(M1, "/root/wrong.key");
        M1.write("/root/s3", "AWS_ACCESS_KEY_ID=a\nAWS_SECRET_ACCESS_KEY=b\n");
        M1.configure(&format!("backup: {{copyTo: 's3://b/p', recipients: [{recipient}], keepCopies: 1, s3: {{credentials: /root/s3}}}}"));
        put(BEFORE);
        M1.back_up().await;
        sleep(Duration::from_secs(2)).await;
        let id = M1.back_up().await;
        let (good, url) =
            (bytes(M1, &format!("{BACKUPS}/{id}.tar")), format!("s3://b/p/{id}.tar.age"));
        assert_eq!(
            listed(M1).await.iter().filter(|it| contains(it, "s3:")).collect::<Vec<_>>(),
            [&json!(url)]
        );

        let pids = each(Host::pids);
        let refuses = async |arguments: &str, why: &str| {
            M1.run(format!("etcd restore {arguments} --yes")).await.exits(3).says(why)
        };
        let find =
            |text: &str| good.windows(text.len()).rposition(|it| it == text.as_bytes()).unwrap();
        let flipped = |text: &str| {
            let mut bytes = good.clone();
            bytes[find(text)] ^= 1;
            bytes
        };
        for (content, why) in [
            (Vec::new(), "not a backup"),
            (b"<html>Access denied</html>".into(), "not a backup"),
            (good[..700].into(), "truncated"),
            (good[..find(BEFORE)].into(), "truncated"),
            (good[..find("seal.json")].into(), "truncated"),
            (good[..find("seal.json") + 100].into(), "truncated"),
            (flipped(BEFORE), "etcd's own tool cannot restore it"),
            (flipped("a key that every master has"), "does not match its checksum"),
            (flipped("etcdVersion"), "damaged"),
        ] {
            write_bytes(M1, "/root/bad.tar", &content);
            refuses("/root/bad.tar", why).await;
        }
        refuses(&url, "pass --identity").await;
        refuses(&format!("{url} -i /root/wrong.key"), "not encrypted to the key").await;
        refuses(&format!("{url} -i /root/s3"), "must have a private key").await;
        refuses("s3://b/p/other.tar.age -i /root/right.key", "it has no p/other.tar.age").await;
        refuses("yesterday", "no such file or backup").await;
        refuses(&format!("{id} --fenced m9"), "names none of the other members").await;
        refuses(&format!("{id} --fenced m2"), "answers, so it is not fenced").await;
        M1.run(format!("etcd restore {url} -i /root/right.key --dry-run"))
            .await
            .exits(0)
            .says("This loses all that was written");

        M2.set_agent(false);
        M2.write("/etc/kubernetes/pki/sa.key", "the key of a cluster that is not this one");
        M2.remove(&format!("{STATE}/records/memory.json"));
        write_bytes(M2, "/root/foreign.tar", &good);
        M2.run("etcd restore /root/foreign.tar --yes").await.exits(3).says("another cluster");
        assert_eq!(each(Host::pids), pids);
        assert!(!M1.exists("/var/lib/etcd/quorate-restore"));
    });
}

#[test]
fn a_backup_and_the_files_of_format_1_can_be_read() {
    const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/etcd-format-1");
    scenario(Setup::KUBEADM, async || {
        M1.set_agent(false);
        for name in ["backup.tar", "cluster.json", "recovery.json"] {
            write_bytes(
                M1,
                &format!("{STATE}/etcd/{name}"),
                &std::fs::read(format!("{SAMPLES}/{name}")).unwrap(),
            );
        }
        assert_eq!(M1.run("status").await["etcdRecovery"]["command"], "quorate etcd rejoin");
        all().for_each(Host::wipe);
        assert!(until(120, |world| world.etcd_serves(0)).await);
        M1.run("doctor").await.says("etcd-recovery");
        let plan = M1.run(format!("etcd restore {STATE}/etcd/backup.tar --dry-run")).await.exits(0);
        assert_eq!(plan["plan"]["waitsFor"], json!(["m2 (192.0.2.12)", "m3 (192.0.2.13)"]));
        M1.run("etcd backup").await.exits(3).says("started again without this cluster's data");
    });
}

#[test]
fn the_job_defragments_only_the_members_past_its_threshold_with_the_leader_last() {
    scenario(Setup::KUBEADM, async || {
        install_job(include_str!("../../../../jobs/etcd-defrag.yaml"));
        let waste =
            |host: Host, bytes| with(|world| world.etcd_mut().members[host.0].unused_bytes = bytes);
        all().for_each(|host| waste(host, 50 << 20));
        assert_eq!(M1.run("jobs run etcd-defrag --yes").await.exits(0)["result"], "not-due");

        with(|world| world.etcd_mut().leader = Some(M1.0));
        [M1, M3].into_iter().for_each(|host| waste(host, 200 << 20));
        assert_eq!(
            M1.run("jobs run etcd-defrag --yes").await.exits(0)["detail"],
            "defragmented m3, m1"
        );
        let left =
            with(|world| Vec::from_iter(world.etcd().members.iter().map(|it| it.unused_bytes)));
        assert_eq!(left, [0, 50 << 20, 0]);
    });
}
