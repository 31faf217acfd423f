use super::*;

const SCHEDULER: Component = Component::Scheduler;
const FILE: &str = "/etc/scheduler.yaml";

/// The scheduler is a minute old.
fn plan(flags: &str, file: (&str, u64), version: &str, edit: &str) -> Result<Plan, String> {
    let text = pod(SCHEDULER, flags)
        + "    volumeMounts: [{name: etc, mountPath: /etc}]\n  volumes: [{name: etc, hostPath: {path: /etc}}]\n";
    let facts = Facts {
        running: vec![process(SCHEDULER, &Vec::from_iter(flags.split(", ")))],
        disk: Arc::new(Files::default().with(FILE, Some(file.0), 0o644, file.1)),
        version: Ok(parse_version(version).unwrap()),
        ..facts(&text, &[])
    };
    apply(&change_of(SCHEDULER, edit), &built_in("kubeadm"), &facts).map_err(|it| it.to_string())
}

const WITH_FILE: &str = "--config=/etc/scheduler.yaml, --profiling=false";
const NO_PROFILING: &str = "flags: {set: {profiling: false}}";

#[test]
fn a_flag_that_the_file_overrules_is_refused_with_its_field_even_if_the_process_shows_it() {
    let refusal = plan(WITH_FILE, ("{}", 99), "1.34", NO_PROFILING).unwrap_err();
    assert!(refusal.contains("set enableProfiling to false in /etc/scheduler.yaml,"), "{refusal}");
    let refusal = plan(WITH_FILE, ("{}", 99), "1.34", "flags: {set: {kube-api-qps: 80}}");
    assert!(refusal.unwrap_err().contains("clientConnection.qps to 80"));
    assert!(plan(WITH_FILE, ("{}", 99), "1.34", "flags: {set: {v: 3}}").is_ok());
}

#[test]
fn a_field_that_agrees_counts_once_the_scheduler_has_read_it() {
    let restarts = |age| {
        !plan(WITH_FILE, ("enableProfiling: false", age), "1.34", NO_PROFILING).unwrap().is_empty()
    };
    assert_eq!([99, 9].map(restarts), [false, true]);
}

#[test]
fn a_new_file_must_keep_what_the_flags_have_set() {
    let add = "flags: {set: {config: /etc/scheduler.yaml}}";
    let with = |file, edit| plan("--profiling=False", (file, 99), "1.34", edit);
    assert!(with("{}", add).unwrap_err().contains("enableProfiling to false"));
    assert!(with("enableProfiling: false", add).is_ok());
    assert!(with("{}", "flags: {set: {config: /etc/scheduler.yaml}, remove: [profiling]}").is_ok());
    let emptied = "files: [{path: /etc/scheduler.yaml, content: '{}'}]";
    assert!(plan(WITH_FILE, ("enableProfiling: false", 99), "1.34", emptied).is_err());
}

#[test]
fn only_an_old_scheduler_ignores_the_flags_for_its_election() {
    let longer = "flags: {set: {leader-elect-lease-duration: 1m}}";
    let is_refused = |version| plan(WITH_FILE, ("{}", 99), version, longer).is_err();
    assert_eq!(["1.20", "1.34"].map(is_refused), [true, false]);
}
