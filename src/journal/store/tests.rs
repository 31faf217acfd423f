use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use super::*;
use crate::adapters::ENV;
use crate::change::Change;
use crate::journal::damage::Damage;
use crate::journal::end_marker::END_MARKER;
use crate::journal::lines;
use crate::observe::desired;
use crate::plan::drift::{Drift, DriftStatus};
use crate::protocol::run::event::{Backup, Cause, Direction, Event, Fault, Planned, Step};

/// A store in a temporary folder, and ways to put runs in it.
pub struct History {
    pub store: RunStore,
    _folder: tempfile::TempDir,
}

pub fn change_with(name: &str, flags: &str) -> Change {
    let edits = format!("[{{component: etcd, flags: {{set: {{{flags}}}}}}}]");
    let text = format!("{{apiVersion: quorate/v1, kind: Change, name: {name}, edits: {edits}}}");
    crate::yaml::read(&text).unwrap()
}

pub fn apply(name: &str) -> Goal {
    Goal::Apply(change_with(name, &format!("{name}: 1")).into())
}

pub fn revert(run: &Run) -> Goal {
    Goal::Revert { run: run.start.run.clone(), change: run.start.goal.set().unwrap().clone() }
}

pub fn writes_a_file() -> Planned {
    let file = Backup { path: "/none/etcd.yaml".into(), before: "a".into(), after: "b".into() };
    Planned { files: vec![file], footprints: Some([].into()), ..Planned::default() }
}

impl History {
    pub fn new() -> Self {
        // Thousands of syncs are quick only in memory.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        Self { store: RunStore::new(ENV, folder.path().into()), _folder: folder }
    }

    /// A fake local lock, since only root can take a real one.
    pub fn local_lock(&self) -> LocalLock {
        LocalLock(Box::new(File::open(&self.store.root).unwrap()))
    }

    /// A run that has got as far as `writing`.
    pub fn writing(&self, goal: Goal, stuck: Option<&Run>) -> Run {
        let mut run =
            self.store.begin("m1", "root", goal, RunOptions::default(), stuck, None).unwrap();
        run.record(Event::Planned(writes_a_file().into())).unwrap();
        run.record(Event::Began { step: Step::Write }).unwrap();
        run.record(Event::Writing { outgoing: [].into() }).unwrap();
        run
    }

    pub fn applied(&self, goal: Goal) -> Run {
        finish(self.writing(goal, None))
    }

    pub fn stuck(&self, goal: Goal) -> Run {
        let mut run = self.writing(goal, None);
        let fault = Fault::new(Cause::Unhealthy, "no");
        run.record(Event::Failed { step: Step::Hold, fault }).unwrap();
        run
    }

    /// The id of each damaged run, and whether it has ended.
    pub fn damaged(&self) -> Vec<(String, bool)> {
        self.store.damaged().unwrap().into_iter().map(|run| (run.id, run.ended)).collect()
    }
}

pub fn finish(mut run: Run) -> Run {
    let step = Step::Release;
    for event in [Event::Disrupting, Event::Began { step }, Event::Done { step }] {
        run.record(event).unwrap();
    }
    run
}

pub fn journal(run: &Run) -> Vec<u8> {
    fs::read(run.directory.join(JOURNAL)).unwrap()
}

pub fn rewrite(run: &Run, bytes: impl AsRef<[u8]>) {
    fs::write(run.directory.join(JOURNAL), bytes).unwrap();
}

pub fn alter(run: &Run, from: &str, to: &str) {
    let text = String::from_utf8(journal(run)).unwrap();
    assert!(text.contains(from));
    rewrite(run, text.replacen(from, to, 1));
}

pub fn keep_lines(run: &Run, count: usize) {
    rewrite(run, lines::split(&journal(run)).take(count).collect::<Vec<_>>().concat());
}

/// Rewrites the run with no checksums and no end marker.
pub fn as_0_2_0_wrote_it(run: &Run) {
    let text = String::from_utf8(journal(run)).unwrap();
    rewrite(run, &*crate::pattern(r#","sum":"\w+""#).replace_all(&text, ""));
    let _ = fs::remove_file(run.directory.join(END_MARKER));
}

fn ended(run: &Run) -> Vec<(String, bool)> {
    vec![(run.start.run.clone(), true)]
}

#[test]
fn any_wrong_byte_in_an_ended_run_is_reported_and_blocks_no_other_run() {
    let history = History::new();
    let (old, other) = (history.applied(apply("old")), history.applied(apply("other")));
    let (open, whole) = (history.writing(apply("open"), None), journal(&old));
    for at in 0..whole.len() {
        let mut bytes = whole.clone();
        bytes[at] ^= 1;
        rewrite(&old, bytes);
        assert_eq!(history.damaged(), ended(&old), "byte {at}");
    }
    assert_eq!(history.store.open_run().unwrap().unwrap().start, open.start);
    let runs = history.store.changes().unwrap();
    assert_eq!(desired::runs_in_force(&runs)[0].start, other.start);
    assert!(history.store.require_intact("other").is_ok());
    assert!(history.store.require_intact("old").is_err());
}

#[test]
fn an_ended_run_that_is_cut_anywhere_or_loses_its_journal_is_never_open() {
    let history = History::new();
    let run = history.applied(apply("a"));
    let whole = journal(&run);
    for length in 0..whole.len() {
        rewrite(&run, &whole[..length]);
        assert_eq!(history.damaged(), ended(&run), "{length} bytes");
    }
    fs::remove_file(run.directory.join(JOURNAL)).unwrap();
    assert_eq!(history.damaged(), ended(&run));
    assert!(history.store.open_run().unwrap().is_none());
    assert_eq!(history.applied(apply("b")).start.sequence, 2);
}

#[test]
fn a_truncated_run_of_0_2_0_is_detected_by_a_later_run_or_an_end_marker_added_later() {
    for later in [true, false] {
        let history = History::new();
        let run = history.applied(apply("a"));
        as_0_2_0_wrote_it(&run);
        if later {
            history.applied(apply("b"));
        } else {
            history.store.write_missing_end_markers(&history.local_lock()).unwrap();
        }
        assert_eq!(history.damaged(), []);
        keep_lines(&run, 4);
        assert!(history.store.open_run().unwrap().is_none());
        assert_eq!(history.damaged(), ended(&run));
    }
}

#[test]
fn a_wrong_byte_in_the_newest_run_of_0_2_0_leaves_it_ended() {
    let history = History::new();
    let run = history.applied(apply("a"));
    as_0_2_0_wrote_it(&run);
    alter(&run, "\"began\"", "\"begun\"");
    assert_eq!(history.damaged(), ended(&run));
}

#[test]
fn a_damaged_open_run_fails_closed_even_if_its_lines_still_parse() {
    for (from, to) in [("etcd.yaml", "etcx.yaml"), ("\"writing\"", "\"writinx\""), ("m1", "m2")] {
        let history = History::new();
        let run = history.writing(apply("a"), None);
        alter(&run, from, to);
        let refusal = history.store.open_run().unwrap_err().to_string();
        assert!(refusal.contains("recover --abandon"), "{refusal}");
    }
}

#[test]
fn a_stuck_run_is_not_resumed_while_the_run_that_took_over_is_damaged() {
    let history = History::new();
    let stuck = history.stuck(apply("a"));
    alter(&history.writing(apply("b"), Some(&stuck)), "m1", "m2");
    assert!(history.store.open_run().is_err());
}

#[test]
fn a_run_stays_superseded_after_the_run_that_took_over_is_removed() {
    let history = History::new();
    let stuck = history.stuck(apply("a"));
    let successor = finish(history.writing(apply("b"), Some(&stuck)));
    history.store.write_missing_end_markers(&history.local_lock()).unwrap();
    fs::remove_dir_all(successor.directory).unwrap();
    assert!(history.store.runs().unwrap()[0].state.is_superseded());
}

#[test]
fn a_damaged_end_marker_leaves_the_journal_valid_and_is_rewritten() {
    let history = History::new();
    let run = history.applied(apply("a"));
    let note = fs::read_to_string(run.directory.join(END_MARKER)).unwrap();
    fs::write(run.directory.join(END_MARKER), note.replacen("\"length\":", "\"length\":1", 1))
        .unwrap();
    assert_eq!(history.damaged(), []);
    history.store.write_missing_end_markers(&history.local_lock()).unwrap();
    assert_eq!(fs::read_to_string(run.directory.join(END_MARKER)).unwrap(), note);
}

#[test]
fn looking_up_a_damaged_run_is_an_error_rather_than_no_run() {
    let history = History::new();
    rewrite(&history.applied(apply("a")), "");
    assert!(history.store.newest(|run| run.name() == "a").is_err());
    assert!(history.store.newest(|run| run.name() == "b").unwrap().is_none());
    history.applied(apply("a"));
    assert!(history.store.newest(|run| run.name() == "a").unwrap().is_some());
    assert!(history.store.require_intact("a").is_ok());
}

#[test]
fn the_drift_status_of_a_damaged_runs_change_is_unknown() {
    let history = History::new();
    keep_lines(&history.applied(apply("lost")), 2);
    let (change, state) = ("other".into(), DriftStatus::Drifted);
    let mut verdicts = vec![Drift { change, state, ..Drift::default() }];
    let damaged = &history.store.damaged().unwrap()[0];
    assert_eq!(damaged.damage, Damage::Altered);
    damaged.mark_drift_unknown(&mut verdicts);
    assert_eq!((&*verdicts[1].change, verdicts[1].state), ("lost", DriftStatus::Unknown));
    assert!(damaged.may_have_changed());
}

#[test]
fn a_journal_keeps_its_reserved_space_after_a_torn_line_and_frees_it_at_the_end() {
    let history = History::new();
    let run = history.writing(apply("a"), None);
    let path = run.directory.join(JOURNAL);
    let room = || path.metadata().unwrap().blocks() * 512;
    let mut file = File::options().append(true).open(&path).unwrap();
    std::io::Write::write_all(&mut file, &[b'x'; 900]).unwrap();

    let mut run = history.store.open_run().unwrap().unwrap();
    let (direction, boot, user) = (Direction::Forward, run.start.boot.clone(), "root".into());
    run.record(Event::Resumed { direction, boot, user, allow_outage: false }).unwrap();
    assert_eq!(history.store.open_run().unwrap().unwrap().records, run.records);
    assert!(room() >= 256 << 10);
    assert!(journal(&finish(run)).ends_with(b"}\n") && room() <= 64 << 10);
}
