//! What must be true of a cluster once everything has ended.

use super::cluster::{open_run, rollouts};
use crate::adapters::sim::{World, with};
use crate::change::Component;
use crate::protocol::rollout::Phase;

/// Why the cluster is not at rest, if it is not.
pub fn unrest() -> Option<String> {
    let open = |master| {
        let why = match open_run(master) {
            Ok(run) => format!("a run is at {:?}", run?.state.phase),
            Err(error) => error.to_string(),
        };
        Some(format!("m{}: {why}", master + 1))
    };
    with(|world| of_etcd(world).or_else(|| world.all().find_map(|master| of_master(world, master))))
        .or_else(|| with(|world| world.all()).find_map(open))
}

fn of_etcd(world: &World) -> Option<String> {
    let marker = world
        .etcd()
        .keys
        .iter()
        .find(|(key, it)| key.starts_with(b"/quorate/state/down/") && !it.value.is_empty());
    let rollout =
        rollouts(world).recent.into_iter().find(|it| !matches!(it.phase, Phase::Ended(_)));
    (world.lock_holder().map(|holder| format!("{holder} holds the lock")))
        .or(marker.map(|(key, _)| format!("{} is there", String::from_utf8_lossy(key))))
        .or(rollout.map(|rollout| format!("a rollout is {}", rollout.state())))
}

fn of_master(world: &World, master: usize) -> Option<String> {
    let (machine, installer) = (&world.masters[master], world.setup.installer);
    let is_as_written = |component: &Component| {
        let written = machine.kubelet.on_disk.get(component).map(|it| &it.pod.uid);
        let source = machine.disk.read(installer.source(*component)).unwrap_or_default();
        let options = |text: &str| {
            Vec::from_iter(
                text.split_whitespace().filter(|it| it.starts_with("--sim-")).map(String::from),
            )
        };
        let running =
            Vec::from_iter(machine.processes.values().flat_map(|it| options(&it.argv.join(" "))));
        world.works(master, *component)
            && machine.processes[component].pod.as_ref() == written
            && options(&source).iter().all(|option| running.contains(option))
    };
    let source = installer.source(Component::Apiserver);
    let beside = machine.disk.list(source.parent()?).unwrap_or_default();
    let leftover = beside.iter().find(|path| path.to_string_lossy().contains(".quorate"));
    let is_off = |unit: &&&str| world.is_held(master, unit) || !machine.units.contains_key(**unit);
    let why = (Component::CONTROL_PLANE
        .into_iter()
        .find(|it| !is_as_written(it))
        .map(|it| format!("{it} does not run as its file says")))
    .or(leftover.map(|path| format!("{} is left", path.display())))
    .or(installer
        .enabled_units()
        .iter()
        .find(is_off)
        .map(|unit| format!("{unit} is stopped or held")))
    .or(machine.is_cordoned.then(|| "it is cordoned".into()))
    .or((!machine.is_in_pool).then(|| "it is out of the balancer".into()));
    Some(format!("{}: {}", machine.name, why?))
}
