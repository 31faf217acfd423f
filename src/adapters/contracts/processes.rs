use super::Subject;

pub async fn a_component_is_found_with_its_pod_and_its_port(Subject { env, .. }: Subject<'_>) {
    let processes = env.processes;
    let found = processes.find(&|argv| argv.first().is_some_and(|it| it == "kube-scheduler"));
    let [(pid, ref argv)] = found[..] else { panic!("{found:?}") };
    assert!(argv.iter().any(|it| it.starts_with("--bind-address=")));
    assert!(processes.pod(pid).is_some_and(|uid| uid.len() == 32));
    assert_eq!(processes.uid(pid), Some(0));
    assert_eq!(processes.status(pid).unwrap().started, processes.status(pid).unwrap().started);
    let listens = |port| processes.listens_on(pid, ([127, 0, 0, 1], port).into());
    assert!(listens(10259) && !listens(10257));

    let ended = (1 << 22) + 1;
    assert!(processes.status(ended).is_none() && processes.pod(ended).is_none());
    assert!(processes.environment(ended).is_empty());
    assert!(processes.hostname() == "m1" && !processes.boot_id().is_empty());
}
