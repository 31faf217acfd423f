//! Many random runs, on every core, until one fails.
//!
//! `SIM_SEEDS=FIRST..END` picks the seeds and `SIM_SECONDS` limits the time. With `SIM_SEEDS=SEED`,
//! that one run's log is printed.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::Write;
use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::random_run::{Outcome, run};

#[derive(Default)]
struct Totals {
    seeds: u64,
    calls: u64,
    faults: BTreeMap<&'static str, u64>,
    endings: BTreeMap<String, u64>,
    failures: BTreeMap<u64, String>,
}

impl Totals {
    fn add(&mut self, seed: u64, Outcome { world, endings }: Outcome) {
        (self.seeds, self.calls) = (self.seeds + 1, self.calls + world.calls / 2);
        world
            .struck
            .iter()
            .for_each(|(fault, count)| *self.faults.entry(fault).or_default() += count);
        endings
            .into_iter()
            .for_each(|(ending, count)| *self.endings.entry(ending).or_default() += count);
        self.failures.extend(world.safety.violations.first().map(|first| (seed, first.clone())));
    }

    fn report(&self, time: Duration) -> String {
        let mut text =
            format!("{} seeds and {} effects in {} s\n", self.seeds, self.calls, time.as_secs());
        self.faults.iter().for_each(|(fault, count)| _ = writeln!(text, "{count:7}  {fault}"));
        self.endings.iter().for_each(|(ending, count)| _ = writeln!(text, "{count:7}  {ending}"));
        self.failures
            .iter()
            .for_each(|(seed, rule)| _ = writeln!(text, "FAILED seed {seed}: {rule}"));
        text
    }
}

fn seeds() -> Range<u64> {
    let given = std::env::var("SIM_SEEDS").unwrap_or("0..20".into());
    match given.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => given.parse().map(|seed| seed..seed + 1).unwrap(),
    }
}

#[test]
fn random_runs_break_no_rule_and_come_to_rest() {
    let limit = std::env::var("SIM_SECONDS").map_or(u64::MAX, |given| given.parse().unwrap());
    let (began, shows_log) = (Instant::now(), seeds().count() == 1);
    let (seeds, totals) = (Mutex::new(seeds()), Mutex::new(Totals::default()));
    let goes_on =
        || began.elapsed().as_secs() < limit && totals.lock().unwrap().failures.is_empty();
    let next = || seeds.lock().unwrap().next().filter(|_| goes_on());
    let work = || {
        while let Some(seed) = next() {
            let outcome = run(seed);
            if shows_log {
                writeln!(
                    std::io::stderr(),
                    "{:?}\n{}",
                    outcome.world.setup,
                    outcome.world.log.join("\n")
                )
                .unwrap();
            }
            totals.lock().unwrap().add(seed, outcome);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, work).unwrap();
        }
    });
    let totals = totals.into_inner().unwrap();
    // Past the test harness, which shows the output only of a test that fails.
    std::io::stderr().write_all(totals.report(began.elapsed()).as_bytes()).unwrap();
    assert!(totals.failures.is_empty(), "repeat one with `make sim SEEDS=SEED`");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..3 {
        let [first, second] = [seed; 2].map(|seed| run(seed).world);
        assert_eq!((first.digest(), first.log), (second.digest(), second.log));
    }
}
