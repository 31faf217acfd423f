//! Tests that everything release 0.2.0 stored can be read without loss. `tests/lab/record` made the
//! samples with that release, and they are never edited.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::adapters::ENV;
use crate::change::ChangeSet;
use crate::cluster::state_store::in_memory::{self, Client};
use crate::cluster::state_store::read_key;
use crate::host::files;
use crate::journal::run::Run;
use crate::journal::store::RunStore;
use crate::operations::jobs::Job;
use crate::operations::jobs::store::JobStore;
use crate::ports::etcd::wire::KeyValue;
use crate::protocol::job_record::JobRecord;
use crate::protocol::records::{
    AgentRegistration, Claimant, Failure, HealthProof, Holder, Lock, Override,
};
use crate::protocol::rollout::{Plans, Rollouts};
use crate::protocol::run::event::{Event, Planned, RunOptions};
use crate::protocol::run::state::Phase;
use crate::protocol::seal::{Key, RecordPosition};

const MASTERS: [&str; 4] = ["kubeadm/m1", "kubeadm/m2", "kubeadm/m3", "platform9/m1"];

fn sample(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/formats-0.2.0").join(path)
}

fn list_samples(path: &Path) -> Vec<PathBuf> {
    let entries = files::list(ENV.fs, path).unwrap();
    assert!(!entries.is_empty(), "{} has no samples", path.display());
    entries
}

fn json_lines(path: &Path) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn runs(master: &str) -> Vec<Run> {
    RunStore::new(ENV, sample(master)).runs().unwrap()
}

fn key() -> Key {
    read_key(ENV.fs, &sample("kubeadm/key")).unwrap()
}

/// The path to the first stored value that `read` lacks or has altered. New fields are allowed.
fn first_loss(stored: &Value, read: &Value) -> Option<String> {
    let under = |name: &dyn ToString, rest: String| format!("/{}{rest}", name.to_string());
    match (stored, read) {
        (Value::Object(stored), Value::Object(read)) => stored.iter().find_map(|(name, value)| {
            let loss = read.get(name).map_or(Some(String::new()), |read| first_loss(value, read));
            Some(under(name, loss?))
        }),
        (Value::Array(stored), Value::Array(read)) if stored.len() == read.len() => {
            (0..stored.len()).find_map(|at| Some(under(&at, first_loss(&stored[at], &read[at])?)))
        }
        _ => (stored != read).then(String::new),
    }
}

#[track_caller]
fn assert_lossless(stored: &Value, read: impl Serialize) {
    let read = json!(read);
    assert_eq!(first_loss(stored, &read), None, "stored: {stored}\n  read: {read}");
}

fn assert_lossless_journal(run: &Run) {
    let stored = json_lines(&run.directory.join("journal.jsonl"));
    assert_lossless(&stored[0], &run.start);
    assert_lossless(&json!(stored[1..]), &run.records);
}

#[test]
fn a_dropped_or_altered_value_is_a_loss_and_a_new_field_is_not() {
    let stored = json!({"a": [{"b": 1, "c": null}]});
    let loss = |read| first_loss(&stored, &read);
    assert_eq!(loss(json!({"a": [{"b": 1, "c": null, "new": 2}]})), None);
    assert_eq!(loss(json!({"a": [{"b": 1}]})).unwrap(), "/a/0/c");
    assert_eq!(loss(json!({"a": [{"b": 2, "c": null}]})).unwrap(), "/a/0/b");
    assert_eq!(loss(json!({"a": []})).unwrap(), "/a");
}

#[test]
fn every_journal_and_backup_is_read_without_loss() {
    for master in MASTERS {
        let runs = runs(master);
        assert_eq!(runs.len(), list_samples(&sample(master).join("runs")).len());
        for run in runs {
            assert_lossless_journal(&run);
            let done = run.load_edits().unwrap();
            let side =
                done.side_files.iter().flat_map(|edit| [&edit.before, &edit.after]).flatten();
            let copies = 2 * done.files.len() + side.filter(|file| file.content.is_some()).count();
            assert_eq!(copies + 1, list_samples(&run.directory).len(), "{}", run.name());
        }
    }
}

#[test]
fn a_certificate_renewal_journal_is_read_without_loss() {
    for directory in list_samples(&sample("kubeadm/without-backups/runs")) {
        assert_lossless_journal(&Run::load(ENV, directory).unwrap().unwrap());
    }
}

#[test]
fn every_run_replays_to_its_original_outcome() {
    let end = |run: Run| match run.state.phase {
        Phase::Ended(outcome) => format!("{} {}", run.start.goal.action(), crate::word(outcome)),
        open => panic!("{} is at {open:?}", run.name()),
    };
    let ends = MASTERS.map(|master| crate::list(runs(master).into_iter().map(end)));
    let expected = [
        "apply applied, revert applied, apply rolled-back, apply undone, apply applied, \
         apply applied, apply rolled-back, apply applied, revert applied, job applied",
        "apply applied, apply applied, apply lock-busy",
        "apply applied, apply applied",
        "apply rolled-back, apply applied",
    ];
    assert_eq!(ends, expected);
}

#[test]
fn changes_applied_by_the_old_release_are_listed_with_the_values_they_replaced() {
    let changes = crate::journal::merge::merge(&runs("kubeadm/m1"), None);
    assert_eq!(crate::list(changes.iter().map(|desired| desired.name())), "passes, passes");
    assert!(changes.iter().all(|desired| desired.footprint.is_known()));
}

#[test]
fn events_missing_from_the_samples_are_read_without_loss() {
    for stored in [
        json!({"event": "unlocked"}),
        json!({"event": "lock-lost"}),
        json!({"event": "withdrawn", "user": "root"}),
        json!({"event": "rebooting"}),
    ] {
        assert_lossless(&stored, serde_json::from_value::<Event>(stored.clone()).unwrap());
    }
}

#[test]
fn the_etcd_member_list_is_read_without_loss() {
    for master in MASTERS {
        let stored = &json_lines(&sample(master).join("members.json"))[0];
        assert_lossless(&stored["members"], RunStore::new(ENV, sample(master)).cached_members());
    }
}

#[test]
fn each_job_state_and_the_job_file_of_its_unfinished_attempt_are_read_without_loss() {
    let mut attempts = Vec::new();
    for directory in list_samples(&sample("kubeadm/m1/jobs")) {
        let stored = &json_lines(&directory.join("diary.json"))[0];
        let job_state = JobStore { env: ENV, name: "job".into(), directory }.read().unwrap();
        assert_lossless(&stored["diary"], &job_state);
        attempts.extend(job_state.attempt);
    }
    assert!(!attempts.is_empty());
    for attempt in attempts {
        Job::parse(&attempt.job).unwrap();
    }
}

/// The records in etcd at three points in time, as `etcdctl` printed them.
fn records() -> Vec<Value> {
    list_samples(&sample("kubeadm/etcd")).iter().flat_map(|moment| json_lines(moment)).collect()
}

fn open<T: DeserializeOwned + Serialize>(record: &Value) -> T {
    let place = RecordPosition {
        key: record["key"].as_str().unwrap(),
        created: record["create_revision"].as_i64().unwrap(),
        version: record["version"].as_i64().unwrap(),
    };
    let value = record["value"].as_str().unwrap();
    let read = key().open(place, value.as_bytes()).unwrap();
    assert_lossless(&serde_json::from_str::<Value>(value).unwrap()["body"], &read);
    read
}

#[test]
fn every_kind_of_record_in_etcd_has_a_valid_seal_and_is_read_without_loss() {
    let mut kinds = BTreeSet::new();
    for record in records() {
        let path: Vec<_> = record["key"].as_str().unwrap().split('/').collect();
        let kind = if path[2] == "rollouts" { path[4] } else { path[3] };
        match kind {
            "lock" => _ = open::<Holder>(&record),
            "present" | "down" => _ = open::<Claimant>(&record),
            "failed" => _ = open::<Failure>(&record),
            "proof" => _ = open::<HealthProof>(&record),
            "override" => _ = open::<Override>(&record),
            "agent" => _ = open::<AgentRegistration>(&record),
            "job" => _ = open::<JobRecord>(&record),
            "rollouts" => _ = open::<Rollouts>(&record),
            "change" => _ = open::<ChangeSet>(&record),
            "plans" => _ = open::<Plans>(&record),
            other => panic!("no type reads {other}"),
        }
        kinds.insert(kind.to_owned());
    }
    let all = "agent, change, down, failed, job, lock, override, plans, present, proof, rollouts";
    assert_eq!(crate::list(kinds), all);
}

#[test]
fn an_upgraded_master_takes_over_the_records_with_the_lock_held_and_none_rejected() {
    let records = json_lines(&sample("kubeadm/etcd/held-lock.jsonl"));
    let mut etcd = in_memory::InMemoryEtcd::new();
    for record in &records {
        let number = |name: &str| record[name].as_i64().unwrap();
        let entry = KeyValue {
            value: record["value"].as_str().unwrap().into(),
            create_revision: number("create_revision"),
            mod_revision: number("mod_revision"),
            version: number("version"),
            ..KeyValue::default()
        };
        etcd.revision = etcd.revision.max(entry.mod_revision);
        etcd.stored.insert(record["key"].as_str().unwrap().into(), entry);
    }
    etcd.raft_index += etcd.revision;
    let named = |name: &str| {
        let key = format!("/quorate/state/{name}");
        records.iter().find(|record| record["key"] == key).unwrap()
    };

    let mut master = Client { key: key(), ..Client::new("") };
    for cluster_state in [master.read(&etcd), master.sync(&mut etcd)] {
        assert!(
            cluster_state.unreadable.is_empty() && !cluster_state.restored,
            "{cluster_state:?}"
        );
        assert_eq!(cluster_state.lock, Lock::Held(open(named("lock"))));
        assert_eq!(cluster_state.rollouts, open::<Rollouts>(named("rollouts")));
        let counts =
            [cluster_state.agents.len(), cluster_state.failures.len(), cluster_state.jobs.len()];
        assert_eq!(counts, [3, 2, 2]);
    }
}

#[test]
fn a_change_that_failed_is_still_known_by_the_same_key() {
    let failed = runs("kubeadm/m1").into_iter().find(|run| run.name() == "crashes").unwrap();
    let name = format!("/quorate/state/failed/{}", key().keyed_hash(&failed.start.goal.identity()));
    assert!(records().iter().any(|record| record["key"] == name));
}

#[test]
fn a_field_that_the_old_release_always_wrote_is_required() {
    fn assert_required<T: DeserializeOwned>(whole: Value, fields: &[&str]) {
        assert!(serde_json::from_value::<T>(whole.clone()).is_ok());
        for pointer in fields {
            let (object, field) = pointer.rsplit_once('/').unwrap();
            let mut damaged = whole.clone();
            damaged.pointer_mut(object).unwrap().as_object_mut().unwrap().remove(field).unwrap();
            assert!(serde_json::from_value::<T>(damaged).is_err(), "{pointer}");
        }
    }
    let record = records().into_iter().find(|record| record["key"] == "/quorate/state/rollouts");
    assert_required::<Rollouts>(
        json!(open::<Rollouts>(&record.unwrap())),
        &[
            "/pinned",
            "/recent/0/phase",
            "/recent/0/terms/dryRun",
            "/recent/0/seats/0/mark",
            "/recent/0/seats/0/review/works",
        ],
    );
    let run = runs("kubeadm/m1").remove(0);
    assert_required::<RunOptions>(json!(run.start.options), &["/afterFailure"]);
    let fields = ["/side", "/stages", "/replaces", "/renews", "/found"];
    assert_required::<Planned>(json!(run.state.planned), &fields);
    assert_required::<Event>(
        json!(Event::ReplacingInstances(run.state.old_instances)),
        &["/processes"],
    );
}
