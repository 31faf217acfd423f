use super::passes::{check_key_order, replaced_file};
use super::*;
use crate::adapters::ENV;
use crate::observe::encryption::files::Location;
use crate::observe::encryption::stored::Count;
use crate::plan::encryption::tests::{config, file};
use crate::plan::{FileEntry, SideEdit};

const UNKNOWN_KEYS: &str = "?";

/// `words` lists the keys for Secrets. An empty string means that there is no encryption file.
fn keys(words: &str) -> Config {
    config(&if words.is_empty() { String::new() } else { format!("secrets: {words}") })
}

fn change(old: &str, new: &str, peers: &[&str]) -> KeyChange {
    let peer = |words: &&str| PeerKeys {
        name: "m2".into(),
        address: [192, 0, 2, 12].into(),
        config: if *words == UNKNOWN_KEYS { Err("no answer".into()) } else { Ok(keys(words)) },
    };
    let peers = peers.iter().map(peer).collect();
    KeyChange {
        loaded: LoadedConfig::Known(keys(old)),
        on_disk: Some(keys(old)),
        new: keys(new),
        peers,
    }
}

/// Judges the change as if etcd held Secrets under each of the `stored` keys. They are counted only
/// if the check asks for that.
fn check_with_stored(change: &KeyChange, stored: &str) -> Check {
    let asked = change.resources_to_count().contains(&"secrets".into());
    let prefixes = keys(stored).prefixes().filter(|_| asked).cloned().collect::<Vec<_>>();
    let count = Count { values: 3, example: "/registry/secrets/a/b".into() };
    change.check(&prefixes.into_iter().map(|it| (("secrets".into(), it), count.clone())).collect())
}

fn refusal(old: &str, new: &str, peers: &[&str], stored: &str) -> String {
    let check = check_with_stored(&change(old, new, peers), stored);
    assert_eq!((check.verdict, check.guard), (Verdict::Fail, Some(Guard::Encryption)), "{check:?}");
    format!("{}\n{}", check.summary, check.evidence.join("\n"))
}

#[test]
fn a_writing_key_that_a_peer_lacks_is_refused() {
    assert!(refusal("", "a identity", &[""], "identity").contains("m2 has no encryption file"));
    assert!(refusal("a", "b a", &["a b", "a"], "a").contains("m2 does not have aescbc key b"));
    assert!(refusal("a b", "b a", &["a b=other"], "a").contains("m2 has another secret"));
    assert!(refusal("a identity", "identity a", &["a"], "a").contains("does not have identity"));
}

#[test]
fn a_peer_whose_keys_are_unknown_blocks_a_new_writer_and_a_drop_but_not_a_new_reader() {
    let verdict =
        |old, new, stored| check_with_stored(&change(old, new, &[UNKNOWN_KEYS]), stored).verdict;
    assert_eq!(verdict("a b", "b a", "a"), Verdict::Unknown);
    assert_eq!(verdict("b a", "b", "b"), Verdict::Unknown);
    assert_eq!(verdict("a", "a b", "a"), Verdict::Pass);
}

#[test]
fn each_step_of_the_safe_way_passes_on_the_first_master_and_on_the_last() {
    let steps = [
        ("", "identity a", "identity"),
        ("identity a", "a identity", "identity"),
        ("a identity", "a b", "a"),
        ("a b", "b a", "a"),
        ("b a", "b", "b"),
    ];
    for (old, new, stored) in steps {
        for peers in [old, new] {
            let check = check_with_stored(&change(old, new, &[peers]), stored);
            assert_eq!(check.verdict, Verdict::Pass, "{old} to {new}: {check:?}");
        }
    }
}

#[test]
fn a_single_master_may_write_with_a_new_key_at_once() {
    assert_eq!(
        check_with_stored(&change("", "a identity", &[]), "identity").verdict,
        Verdict::Pass
    );
}

#[test]
fn removing_a_key_that_stored_values_need_is_refused_naming_the_key() {
    assert!(
        refusal("b a", "b", &["b a"], "a b").contains("3 object(s) of secrets under aescbc key a")
    );
    assert!(refusal("a identity", "a", &[], "a identity").contains("would lose identity"));
    assert!(refusal("identity a", "", &[], "a").contains("would lose aescbc key a"));
    assert!(refusal("b a", "b a=other", &[], "a").contains("a would get another secret"));
    let moved =
        KeyChange { new: config("configmaps: a identity"), ..change("identity a", "", &[]) };
    assert!(check_with_stored(&moved, "a").summary.contains("would lose aescbc key a"));
}

#[test]
fn removing_a_writing_key_is_refused_even_if_nothing_is_stored_under_it() {
    assert!(refusal("a b", "b", &[], "").contains("with which it writes secrets now"));
    assert!(refusal("b a", "b", &["a b"], "b").contains("m2 writes secrets with it"));
}

#[test]
fn a_master_that_has_lost_its_keys_or_cannot_start_may_be_repaired() {
    assert_eq!(
        check_with_stored(&change("", "a identity", &[UNKNOWN_KEYS]), "a").verdict,
        Verdict::Pass
    );
    let crashing = KeyChange { loaded: LoadedConfig::NotRunning, ..change("bad a", "a", &["a"]) };
    assert_eq!(check_with_stored(&crashing, "a").verdict, Verdict::Pass);
}

#[test]
fn a_restart_onto_a_file_that_was_edited_by_hand_is_judged_by_what_is_stored() {
    let verdict = |new| {
        check_with_stored(
            &KeyChange { loaded: LoadedConfig::Unknown, ..change(new, new, &[UNKNOWN_KEYS]) },
            "a",
        )
        .verdict
    };
    assert_eq!(["a b", "b a", "b"].map(verdict), [Verdict::Pass, Verdict::Unknown, Verdict::Fail]);
}

/// One plan for each step from a file to the next.
fn plans(files: &[Option<&str>]) -> Vec<Plan> {
    let entry = |words: Option<&str>| {
        let content = Some(file(&format!("secrets: {}", words?)).into_bytes());
        Some(FileEntry { content, mode: 0o600, uid: 0, gid: 0 })
    };
    let plan = |pair: &[Option<&str>]| {
        let (path, before, after) = ("/etc/e".into(), entry(pair[0]), entry(pair[1]));
        let side = vec![SideEdit { path, before, after, secret: true, readers: [].into() }];
        Plan { side_files: side, ..Plan::default() }
    };
    files.windows(2).map(plan).collect()
}

#[test]
fn a_later_pass_with_a_key_that_nobody_reads_yet_is_refused_before_the_first() {
    let check = |last| check_key_order(keys("a"), &plans(&[Some("a"), Some("a b"), Some(last)]));
    assert_eq!(check("b a"), None);
    assert!(check("c b a").unwrap().summary.starts_with("pass 2 would write secrets"));
}

#[test]
fn a_rewrite_is_refused_if_all_is_under_the_kms_provider_that_writes() {
    let is_refused = |now, stored| {
        let prefixes = keys(stored).prefixes().cloned().collect::<Vec<_>>();
        let counts = prefixes.into_iter().map(|it| (("secrets".into(), it), Count::default()));
        kms::check_nothing_to_rewrite(&keys(now), &"secrets".into(), &counts.collect()).is_some()
    };
    assert!(is_refused("kms identity", "kms"));
    assert!(!is_refused("kms identity", "kms identity") && !is_refused("kms", ""));
    assert!(!is_refused("a", "a"));
}

#[test]
fn only_a_file_that_one_of_the_passes_writes_counts_as_the_changes_own() {
    let replaced = |there| {
        let mut plans = plans(&[there, Some("identity a"), Some("a identity")]);
        plans[0].side_files.retain(|edit| edit.before != edit.after);
        replaced_file(ENV.fs, &Location::None, &plans, |_, _| true)
    };
    assert_eq!([None, Some("identity a"), Some("a identity")].map(replaced), [None, None, None]);
    for stronger in ["a", "a b identity", "a=other identity"] {
        assert_eq!(replaced(Some(stronger)).as_deref(), Some("/etc/e"));
    }
}
