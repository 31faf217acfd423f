//! Masters behind a load balancer.

use super::harness::*;

const ENDPOINT: &str = "https://192.0.2.100:6443";
const NO_PUT_BACK: &str =
    "balancer: {takeOut: [/usr/bin/balancer, take-out], putBack: [/bin/false]}";

fn is_in_pool(host: Host) -> bool {
    with(|world| world.masters[host.0].is_in_pool)
}

fn set_in_pool(host: Host, is_in: bool) {
    with(|world| world.masters[host.0].is_in_pool = is_in);
}

#[test]
fn an_endpoint_that_was_named_must_answer_before_and_afterwards() {
    without_agents(Setup::KUBEADM, async || {
        let (before, apply) =
            (M1.configuration(), format!("apply {} --yes", Flag::good(Apiserver)));
        M1.configure(&format!("balancer: {{endpoint: '{ENDPOINT}'}}"));
        all().for_each(|host| set_in_pool(host, false));
        M1.run(&apply).await.exits(3).says("--accept endpoint");

        set_in_pool(M1, true);
        let run = M1.start_until_proof(&apply, Apiserver).await;
        set_in_pool(M1, false);
        let result = run.ended().await.exits(5);
        assert!(contains(&result["failure"], &format!("{ENDPOINT} does not answer")));
        assert_eq!(M1.configuration(), before);
    });
}

#[test]
fn a_master_that_the_balancer_does_not_readmit_is_waited_for_and_then_rolled_back() {
    without_agents(Setup::KUBEADM, async || {
        M2.configure(&format!("balancer: {{endpoint: '{ENDPOINT}'}}"));
        let apply_while_left_out = async |flag: &Flag| {
            let run = M2.start_until_proof(format!("apply {flag} --yes"), Apiserver).await;
            set_in_pool(M2, false);
            run.prints("leads only to other masters").await;
            assert_eq!(M1.lock().await["holder"]["node"], "m2");
            run
        };
        let late = Flag::good(Apiserver);
        let run = apply_while_left_out(&late).await;
        set_in_pool(M2, true);
        run.ended().await.exits(0);

        let before = M2.configuration();
        let result = apply_while_left_out(&Flag::good(Apiserver)).await.ended().await.exits(5);
        assert!(contains(&result["failure"], &format!("{ENDPOINT} leads only to other masters")));
        assert!(late.runs_on(M2) && M2.configuration() == before);
    });
}

#[test]
fn an_aborted_rollout_takes_masters_out_of_the_pool_too() {
    scenario(Setup::BALANCED, async || {
        let (flag, before) = (Flag::good(Apiserver), each(Host::configuration));
        let fails_requests = ever(|world| {
            world.all().any(|it| world.masters[it].is_in_pool && !world.works(it, Apiserver))
        });
        M1.run(format!("rollout {flag} --yes --canary")).await.exits(0);
        assert_eq!(flag.count(), 1);
        assert_eq!(M1.run("rollout abort --yes").await.exits(0)["state"], "aborted");
        assert_eq!(each(Host::configuration), before);
        assert!(all().all(is_in_pool) && !fails_requests.get());
    });
}

#[test]
fn a_rollback_halts_at_the_first_master_that_stays_out_of_the_pool() {
    scenario(Setup::BALANCED, async || {
        let flag = Flag::good(Apiserver);
        M1.run(format!("rollout {flag} --yes --canary 2")).await.exits(0);
        all().for_each(|host| host.configure(NO_PUT_BACK));
        M1.run("rollout abort --yes").await.exits(6).says("still out of the balancer");
        let out = Vec::from_iter(all().filter(|host| !is_in_pool(*host)));
        assert_eq!((out.len(), flag.runs_on(out[0]), flag.count()), (1, false, 1));

        all().for_each(|host| host.configure("{}"));
        set_in_pool(out[0], true);
        assert_eq!(M1.run("rollout abort --yes").await.exits(0)["state"], "aborted");
        assert_eq!(flag.count(), 0);
    });
}

#[test]
fn a_master_that_cannot_be_put_back_keeps_the_lock() {
    without_agents(Setup::BALANCED, async || {
        let before = M2.configuration();
        M2.configure(NO_PUT_BACK);
        let result = M2.run(format!("apply {} --yes", Flag::good(Apiserver))).await.exits(6);
        assert!(contains(&result["rollbackFailure"], "the put-back command failed"));
        assert_eq!(M1.lock().await["holder"]["needsPerson"], true);
        M2.configure("{}");
        M2.run("recover --yes").await.exits(0);
        assert!(is_in_pool(M2) && M2.configuration() == before);
    });
}

#[test]
fn an_only_master_is_not_taken_out() {
    without_agents(Setup::ONE_MASTER, async || {
        let flag = Flag::good(Apiserver);
        with(|world| world.safety.allows_outage = true);
        M1.configure("balancer: {takeOut: [/bin/false], putBack: [/bin/false]}");
        let output = M1.run(format!("apply {flag} --yes --allow-outage")).await.exits(0);
        assert!(flag.runs_on(M1) && !output.text.contains("out of the balancer"));
    });
}
