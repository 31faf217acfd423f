//! One run from a seed: some commands, some faults, and then an operator who follows quorate's advice
//! until all is at rest.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use strum::VariantArray;
use tokio::time::sleep;

use super::cluster::{open_run, rollouts, simulate};
use super::command::{Command, Output};
use super::rest::unrest;
use crate::adapters::sim::{Defect, Fault, Installer, Setup, Trigger, World, with};
use crate::change::Component;
use crate::protocol::rollout::{Pause, State};

/// From the end of the last fault.
const TIME_TO_REST: Duration = Duration::from_secs(40 * 60);

const JOB: &str = "\
apiVersion: quorate/v1
kind: Job
name: patch
schedule: 0 0 1 6 *
command: [/bin/sleep, '3']
disruptive: true
";

/// What a person does in the middle, with no good reason.
#[derive(Debug, Clone, Copy, strum::IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case", prefix = "operator-")]
enum Intervention {
    Abort,
    Pause,
    Interrupt,
    ForceLock,
    Recover,
    RecoverUndo,
    RecoverFinish,
}

#[derive(Debug, Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
enum Kind {
    Rollout,
    Apply,
    Job,
    Defrag,
}

#[derive(Debug)]
struct Operation {
    kind: Kind,
    master: usize,
    component: Component,
    name: String,
    defect: Option<Defect>,
    /// The one master that has the defect, if not all do.
    only_on: Option<usize>,
}

pub struct Outcome {
    pub world: World,
    /// How often each ending was reached.
    pub endings: BTreeMap<String, u64>,
}

pub fn run(seed: u64) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    let setup = Setup {
        etcd_is_service: false,
        has_keys: false,
        masters: if rng.u8(..5) == 0 { 5 } else { 3 },
        installer: if rng.u8(..4) == 0 { Installer::Platform9 } else { Installer::Kubeadm },
        has_balancer: rng.u8(..5) == 0,
    };
    let mut endings = BTreeMap::new();
    let world = simulate(rng.u64(..), setup.clone(), async || {
        let mut run = RandomRun { rng, setup, endings: &mut endings, commands: Vec::new() };
        run.play().await;
    });
    Outcome { world, endings }
}

struct RandomRun<'a> {
    rng: Rng,
    setup: Setup,
    endings: &'a mut BTreeMap<String, u64>,
    /// Those under way, each with what it is counted as, and its operation.
    commands: Vec<(Command, &'static str, Option<usize>)>,
}

impl RandomRun<'_> {
    async fn play(&mut self) {
        let operations = Vec::from_iter(
            (0..1 + usize::from(self.rng.u8(..4) == 0)).map(|it| self.operation(it)),
        );
        let faults = [0, 1, 1, 2, 2, 3, 4][self.rng.usize(..7)];
        let interventions = if faults > 0 { [0, 0, 1, 2][self.rng.usize(..4)] } else { 0 };
        self.set_faults(faults);
        let span = if operations[0].kind == Kind::Rollout { 50_000 } else { 15_000 };
        for (index, operation) in operations.iter().enumerate() {
            self.wait(if index == 0 { 2000 } else { span / 2 }).await;
            let command = Command::start(operation.master, &operation.line());
            self.commands.push((command, operation.kind.into(), Some(index)));
        }
        for _ in 0..interventions {
            self.wait(span / interventions).await;
            self.intervene();
        }
        let has_no_faults = faults == 0;
        self.bring_to_rest(&operations, has_no_faults).await;
        with(|world| {
            let launched = world
                .masters
                .iter()
                .flat_map(|it| &it.commands)
                .filter(|it| it.starts_with("/bin/sleep"));
            if launched.count() > operations.iter().filter(|it| it.kind == Kind::Job).count() {
                world.violate(0, "a job's command has run twice".into());
            }
        });
        let all = with(|world| rollouts(world));
        for rollout in &all.recent {
            *self.endings.entry(format!("rollout ends {}", rollout.state())).or_default() += 1;
            let operation = operations.iter().find(|it| it.name == rollout.change).unwrap();
            with(|world| operation.check_state(world, rollout.state()));
        }
    }

    async fn wait(&mut self, most_millis: u64) {
        sleep(Duration::from_millis(self.rng.u64(..most_millis))).await;
    }

    fn operation(&mut self, index: usize) -> Operation {
        let Self { rng, setup, .. } = self;
        let kind = match rng.u8(if index == 0 { 0..20 } else { 10..20 }) {
            0..13 => Kind::Rollout,
            13..17 => Kind::Apply,
            17..19 => Kind::Job,
            _ => Kind::Defrag,
        };
        // Platform9's etcd is in no manifest.
        let component = Component::CONTROL_PLANE
            [rng.usize(usize::from(setup.installer == Installer::Platform9)..4)];
        // `apply` cannot see that a copy which only stands by would die as the leader.
        let can_show = |defect: &&Defect| {
            **defect != Defect::CrashAsLeader
                || kind == Kind::Rollout && component > Component::Apiserver
        };
        let is_bad = matches!(kind, Kind::Rollout | Kind::Apply) && rng.u8(..3) == 0;
        let defect = rng.choice(Defect::VARIANTS).filter(can_show).filter(|_| is_bad).copied();
        let is_local = matches!(defect, Some(Defect::Crash | Defect::Hang)) && rng.bool();
        let (master, only_on) =
            (rng.usize(..setup.masters), is_local.then(|| rng.usize(..setup.masters)));
        if kind == Kind::Job {
            let job = format!("{JOB}reboot: {}\n", rng.bool());
            with(|world| {
                world.masters[master].disk.install("/etc/quorate/jobs.d/patch.yaml", &job)
            });
        }
        Operation { kind, master, component, name: format!("sim-option-{index}"), defect, only_on }
    }

    fn set_faults(&mut self, count: usize) {
        let (mut triggers, mut at) = (Vec::new(), with(|world| world.now()));
        for _ in 0..count {
            let rng = &mut self.rng;
            // The first three can strike between any two calls, so they have the most to find.
            let fault = match rng.u8(..10) {
                0..2 => Fault::Crash,
                2..4 => Fault::PowerCut,
                4 => Fault::Pause,
                _ => *rng.choice(Fault::VARIANTS).unwrap(),
            };
            let (by_call, is_soon) = (rng.u8(..3) > 0, !triggers.is_empty() && rng.bool());
            at += Duration::from_millis(if by_call {
                60_000
            } else {
                rng.u64(..if is_soon { 8000 } else { 40_000 })
            });
            let longest =
                if fault == Fault::BrokenComponent { 240 } else { [12, 45, 120][rng.usize(..3)] };
            triggers.push(Trigger {
                fault,
                calls: if by_call { rng.u64(..if is_soon { 150 } else { 900 }) } else { u64::MAX },
                at,
                master: (rng.u8(..4) == 0).then(|| rng.usize(..self.setup.masters)),
                lasts: Duration::from_secs(rng.u64(longest / 4..longest)),
            });
        }
        triggers.reverse();
        with(|world| world.triggers = triggers);
    }

    fn intervene(&mut self) {
        let intervention = *self.rng.choice(Intervention::VARIANTS).unwrap();
        let holder = with(|world| {
            world.masters.iter().position(|it| Some(&it.name) == world.lock_holder().as_ref())
        });
        let any = self.rng.usize(..self.setup.masters);
        with(|world| *world.struck.entry(intervention.into()).or_default() += 1);
        match intervention {
            Intervention::Abort => self.start(any, "abort", "rollout abort --yes"),
            Intervention::Pause => self.start(any, "pause", "rollout pause"),
            Intervention::Interrupt => {
                self.commands.iter().for_each(|(command, ..)| command.interrupt())
            }
            Intervention::ForceLock => {
                with(|world| world.safety.is_overruled = true);
                self.start(any, "force", "lock release --force --reason impatience --yes");
            }
            Intervention::Recover => self.start(holder.unwrap_or(any), "recover", "recover --yes"),
            Intervention::RecoverUndo => {
                self.start(holder.unwrap_or(any), "recover", "recover --yes --undo")
            }
            Intervention::RecoverFinish => {
                self.start(holder.unwrap_or(any), "recover", "recover --yes --finish")
            }
        }
    }

    fn start(&mut self, master: usize, name: &'static str, line: &str) {
        self.commands.push((Command::start(master, line), name, None));
    }

    async fn bring_to_rest(&mut self, operations: &[Operation], has_no_faults: bool) {
        let mut deadline = None;
        loop {
            sleep(Duration::from_secs(2)).await;
            for (command, name, index) in
                Vec::from_iter(self.commands.extract_if(.., |(it, ..)| it.has_ended()))
            {
                let output = command.output().await;
                let ending = output
                    .as_ref()
                    .map_or("is killed".into(), |output| format!("exits {}", output.exit));
                *self.endings.entry(format!("{name} {ending}")).or_default() += 1;
                if let Some((index, output)) = index.zip(output) {
                    with(|world| {
                        operations[index].check_output(
                            world,
                            &output,
                            has_no_faults,
                            operations.len() == 1,
                        )
                    });
                }
            }
            let unrest = match self.commands.first() {
                Some((_, name, _)) => Some(format!("`{name}` has not ended")),
                None => unrest(),
            };
            let (now, has_faults) = with(|world| (world.now(), world.has_faults()));
            match unrest {
                _ if with(|world| !world.safety.violations.is_empty()) => return,
                // A fault that comes only now would find nothing under way.
                None if with(|world| std::mem::take(&mut world.triggers).is_empty())
                    && !has_faults =>
                {
                    return;
                }
                None => with(|world| world.end_faults(Duration::MAX)),
                Some(_) if has_faults => {}
                Some(why) if now > *deadline.get_or_insert(now + TIME_TO_REST) => {
                    return with(|world| {
                        world.violate(0, format!("the cluster never comes to rest: {why}"))
                    });
                }
                Some(_) => {
                    self.follow_advice();
                    // Advice that never helps would otherwise start a thousand runs.
                    let left = deadline.unwrap_or_default().saturating_sub(now);
                    sleep((TIME_TO_REST - left).saturating_sub(TIME_TO_REST / 8) / 20).await;
                }
            }
        }
    }

    /// Only what waits for a person is helped on.
    fn follow_advice(&mut self) {
        let is_at_work = |commands: &[(Command, &str, _)], master, name: &str| {
            commands.iter().any(|(it, own, _)| {
                *own == name && with(|world| world.programs[it.port.0].master) == master
            })
        };
        for master in 0..self.setup.masters {
            let is_stuck = open_run(master).ok().flatten().is_some_and(|run| run.state.is_stuck());
            if is_stuck && !is_at_work(&self.commands, master, "recover") {
                self.start(master, "recover", "recover --yes");
            }
        }
        let all = with(|world| rollouts(world));
        match all.active().and_then(|rollout| rollout.pause.as_ref()) {
            Some(Pause::Failure) if self.rng.bool() => {
                self.start(0, "abort", "rollout abort --yes")
            }
            Some(_) => self.start(0, "resume", "rollout resume --yes"),
            None => {}
        }
    }
}

impl Operation {
    fn argument(&self) -> String {
        let place = self.only_on.map(|master| format!("-on-m{}", master + 1)).unwrap_or_default();
        format!(
            "--{}={}{place}",
            self.name,
            self.defect.map_or("good".into(), |defect| defect.to_string())
        )
    }

    fn line(&self) -> String {
        let change = format!(
            "--component {} --set-flag {} --name {} --yes",
            self.component,
            self.argument(),
            self.name
        );
        match self.kind {
            Kind::Rollout => format!("rollout {change}"),
            Kind::Apply => format!("apply {change}"),
            Kind::Job => "jobs run patch --yes".into(),
            Kind::Defrag => "etcd defrag --yes".into(),
        }
    }

    fn is_in_file(&self, world: &World, master: usize) -> bool {
        let (disk, path) =
            (&world.masters[master].disk, world.setup.installer.source(self.component));
        let aside = path.with_file_name(format!(".{}.yaml.quorate-aside", self.component));
        disk.read(path)
            .or_else(|| disk.read(aside))
            .is_some_and(|text| text.contains(&self.argument()))
    }

    /// What a command or a record says of a master must be so.
    fn check_master(&self, world: &mut World, master: usize, claim: State) {
        let argument = self.argument();
        let was_written =
            world.safety.written.iter().any(|(on, text)| *on == master && text.contains(&argument));
        let is_true = match claim {
            State::Done => {
                let is_proven = world.safety.proven.contains(&(master, argument));
                self.is_in_file(world, master)
                    && is_proven
                    && self.defect != Some(Defect::CrashAsLeader)
            }
            State::RolledBack | State::Aborted => !self.is_in_file(world, master),
            State::Refused => !was_written,
            _ => true,
        };
        if !is_true {
            world.violate(master, format!("{} is said to be {claim}, and is not", self.name));
        }
    }

    fn check_state(&self, world: &mut World, state: State) {
        world.all().for_each(|master| self.check_master(world, master, state));
        let is_in_config = world.api.kubeadm_config["data"].to_string().contains(&self.name);
        if state == State::Done && world.setup.installer == Installer::Kubeadm && !is_in_config {
            world.violate(0, format!("{} is done, and kubeadm-config lacks it", self.name));
        }
    }

    fn check_output(
        &self,
        world: &mut World,
        output: &Output,
        has_no_faults: bool,
        is_alone: bool,
    ) {
        let claim = match output.exit {
            0 if output.json["state"] == "paused" => State::Paused,
            0 => State::Done,
            2..=4 => State::Refused,
            5 => State::RolledBack,
            _ => State::Halted,
        };
        match self.kind {
            // A rollout that is aborted before it has touched a master is refused.
            Kind::Rollout => self.check_state(world, claim),
            Kind::Apply => self.check_master(world, self.master, claim),
            Kind::Job | Kind::Defrag => {}
        }
        let shows =
            self.kind == Kind::Rollout || self.only_on.is_none_or(|master| master == self.master);
        let expected = match self.defect.filter(|_| shows) {
            None => 0,
            Some(Defect::Rejected) => 3,
            Some(_) => 5,
        };
        // `etcd defrag` hardly waits for the lock, and a job does not wait for itself.
        let may_be_locked_out =
            matches!(self.kind, Kind::Defrag | Kind::Job) && !is_alone && output.exit == 4;
        if has_no_faults && output.exit != expected && !may_be_locked_out {
            world.violate(
                self.master,
                format!("with no fault, `{}` exits {}", self.line(), output.exit),
            );
        }
    }
}
