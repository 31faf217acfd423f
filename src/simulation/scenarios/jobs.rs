//! Jobs that take the lock.

use super::harness::*;

const NEVER: &str = "0 0 0 1 1 ? 2099";

fn install(host: Host, name: &str, schedule: &str, command: &[&str]) {
    let job = json!({
        "apiVersion": "quorate/v1", "kind": "Job", "name": name,
        "schedule": schedule, "command": command, "disruptive": true,
    });
    host.write(&format!("/etc/quorate/jobs.d/{name}.yaml"), &job.to_string());
}

fn has_run(host: Host, command: &str) -> bool {
    with(|world| world.masters[host.0].commands.iter().any(|it| it == command))
}

#[test]
fn a_disruptive_job_reports_its_failure_and_respects_quorum() {
    scenario(Setup::KUBEADM, async || {
        install(M1, "fails", NEVER, &["/bin/false"]);
        assert!(contains(
            &M1.run("jobs run fails --yes").await.exits(1)["detail"],
            "exited with 1"
        ));
        assert_eq!(column(&M1.runs().await.into(), "outcome"), ["failed"]);
        M3.strike(Fault::Partition, FOR_EVER);
        assert!(until(30, |world| world.etcd_serves(0)).await);
        M1.run("jobs run fails --yes").await.exits(3).says("quorum needs 2");
    });
}

#[test]
fn a_master_that_a_job_reboots_comes_back_and_frees_the_lock() {
    for setup in [Setup::KUBEADM, Setup::PLATFORM9] {
        scenario(setup, async || {
            let job = json!({
                "apiVersion": "quorate/v1", "kind": "Job", "name": "patch", "schedule": NEVER,
                "command": ["/bin/sleep", "1"], "disruptive": true, "reboot": true,
            });
            M2.write("/etc/quorate/jobs.d/patch.yaml", &job.to_string());
            let went_down = ever(|world| !world.etcd_serves(1));
            M2.start("jobs run patch --yes").output().await;
            eventually("the lock to be free", async || M1.is_lock_free().await).await;
            assert!(went_down.get() && M2.works(Apiserver));
            assert_eq!(column(&M2.runs().await.into(), "outcome"), ["applied"]);
        });
    }
}

#[test]
fn a_job_that_breaks_a_master_keeps_the_lock_and_is_suspended_everywhere() {
    scenario(Setup::KUBEADM, async || {
        all().for_each(|host| install(host, "breaks", NEVER, &["/bin/sleep", "5"]));
        let run = M1.start("jobs run breaks --yes");
        eventually("the command", async || has_run(M1, "/bin/sleep 5")).await;
        with(|world| world.stop_unit(0, "kubelet.service"));
        run.ended().await.exits(6);
        assert_eq!(M2.lock().await["holder"]["needsPerson"], true);

        with(|world| world.start_service(0, "kubelet.service"));
        M1.run("recover --yes").await.exits(0);
        M2.run("jobs run breaks --yes").await.exits(3).says("jobs resume breaks");
        M2.run("jobs resume breaks").await.exits(0);
        M2.run("jobs run breaks --dry-run").await.exits(0);
    });
}

#[test]
fn a_job_that_queues_for_the_lock_is_called_off_by_a_blocker_or_a_suspension() {
    scenario(Setup::KUBEADM, async || {
        let queues = async || M1.lock().await["waiters"] != json!([]);
        install(M1, "holder", NEVER, &["/bin/sleep", "200"]);
        let holder = M1.start("jobs run holder --yes");
        eventually("the command", async || has_run(M1, "/bin/sleep 200")).await;
        install(M2, "waiter", "0/5 * * ? * *", &["/bin/sleep", "1"]);
        eventually("m2 to queue", queues).await;
        M2.configure("agent: {blocker: [/bin/false]}");
        eventually("m2 to leave the queue", async || !queues().await).await;
        M2.configure("{}");
        eventually("m2 to queue again", queues).await;

        M2.run("jobs suspend waiter").await.exits(0);
        let gives_up =
            async || contains(&M2.run("jobs list").await["jobs"][0]["last"]["detail"], "suspended");
        eventually("m2 to give up", gives_up).await;
        assert!(!holder.has_ended());
        holder.ended().await.exits(0);
        assert!(!has_run(M2, "/bin/sleep 1"));
    });
}
