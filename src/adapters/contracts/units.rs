use std::time::Duration;

use super::{Subject, eventually};
use crate::change::Component;
use crate::host::files;
use crate::ports::units::{Main, UnitState};

const TIMEOUT: Duration = Duration::from_secs(60);

pub async fn a_script_runs_as_a_unit_that_keeps_its_exit_status(
    Subject { env, scratch }: Subject<'_>,
) {
    let (units, unit, script) = (env.units, "contract.service", scratch.join("script"));
    let start = async |command: &str| {
        files::create(env.fs, &script, format!("exec {command}\n"), 0o600).unwrap();
        units.run_script(unit, &script).await
    };
    let ends_as =
        async |main| eventually("the end", async || units.main(unit).await.unwrap() == main).await;

    start("'/bin/true'").await.unwrap();
    ends_as(Some(Main::Exited(0))).await;
    assert!(start("'/bin/true'").await.is_err());
    units.stop(unit, TIMEOUT).await.unwrap();
    ends_as(None).await;

    start("'/bin/false'").await.unwrap();
    ends_as(Some(Main::Exited(1))).await;
    units.reset(unit).await;
    ends_as(None).await;

    start("'/bin/sleep' '600'").await.unwrap();
    assert!(matches!(units.main(unit).await.unwrap(), Some(Main::Running { .. })));
    units.kill(unit).await.unwrap();
    ends_as(Some(Main::Killed(9))).await;
    units.reset(unit).await;
    ends_as(None).await;
}

pub async fn a_service_stops_and_starts_and_an_unknown_one_is_missing(
    Subject { env, .. }: Subject<'_>,
) {
    let (units, runtime) = (env.units, "containerd.service");
    units.stop(runtime, TIMEOUT).await.unwrap();
    assert_eq!(units.state(runtime).await.unwrap(), UnitState::Stopped);
    units.reload().await.unwrap();
    units.start(runtime, TIMEOUT).await.unwrap();
    assert_eq!(units.state(runtime).await.unwrap(), UnitState::Running);

    assert_eq!(units.state("unknown.service").await.unwrap(), UnitState::Missing);
    assert!(units.start("unknown.service", TIMEOUT).await.is_err());
}

pub async fn a_service_is_found_from_its_main_process_and_names_its_files(
    Subject { env, .. }: Subject<'_>,
) {
    let (units, running) = (env.units, crate::host::process::candidates(env));
    let unit_of = async |component| {
        let process = running.iter().find(|process| process.component == component).unwrap();
        units.of_process(process.identity.pid).await.unwrap()
    };
    assert_eq!(unit_of(Component::Kubelet).await.unwrap(), "kubelet.service");
    assert_eq!(unit_of(Component::Scheduler).await, None);

    let files = units.files("kubelet.service").await.unwrap().unwrap();
    assert!(files.paths[0].ends_with("kubelet.service"), "{files:?}");
    assert_eq!(units.files("unknown.service").await.unwrap(), None);
}
