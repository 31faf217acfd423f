//! Damaged journals.

use super::harness::*;
use crate::pattern;

const YES: &str = "--yes --allow-outage";

fn on_one_master(script: impl AsyncFnOnce()) {
    without_agents(Setup::ONE_MASTER, async || {
        with(|world| world.safety.allows_outage = true);
        Box::pin(script()).await;
    });
}

/// Returns the run's id.
async fn apply(name: &str) -> String {
    let result =
        M1.run(format!("apply --name {name} {} {YES}", Flag::good(Scheduler))).await.exits(0);
    result["run"].as_str().unwrap().into()
}

async fn kill_a_bad_change_once_written() -> String {
    let line = format!("apply {} {YES}", Flag::bad(Scheduler, Defect::Crash));
    M1.start_until_proof(line, Scheduler).await.kill();
    M1.run("status").await.exits(0)["openRun"]["run"].as_str().unwrap().into()
}

fn journal(run: &str) -> String {
    format!("{STATE}/runs/{run}/journal.jsonl")
}

fn edit_journal(run: &str, edit: impl FnOnce(&str) -> String) {
    M1.write(&journal(run), &edit(&M1.read(&journal(run)).unwrap()));
}

fn change_a_byte(run: &str) {
    edit_journal(run, |text| text.replacen("\"done\"", "\"dona\"", 1));
}

fn remove_end_marker(run: &str) {
    M1.remove(&format!("{STATE}/runs/{run}/ended.jsonl"));
}

/// 0.2.0 wrote no checksums and no end marker.
fn rewrite_as_0_2_0(run: &str) {
    edit_journal(run, |text| pattern(r#","sum":"[0-9a-f]+""#).replace_all(text, "").into());
    remove_end_marker(run);
}

/// Each damaged run, and whether it has ended.
async fn damaged(command: &str) -> Value {
    let report = M1.run(command).await.exits(0);
    items(&report["damaged"]).iter().map(|it| json!([it["run"], it["ended"]])).collect()
}

#[test]
fn a_wrong_byte_in_an_old_run_is_reported_and_blocks_no_other_work() {
    on_one_master(async || {
        let flag =
            |value| format!("--component kube-scheduler --set-flag sim-shared={value} {YES}");
        M1.run(format!("apply --name older {}", flag("first"))).await.exits(0);
        let old = M1.run(format!("apply --name old {}", flag("second"))).await.exits(0);
        let run = old["run"].as_str().unwrap();
        change_a_byte(run);
        assert_eq!(
            [damaged("status").await, damaged("history").await],
            [(); 2].map(|()| json!([[run, true]]))
        );
        M1.run("health").await.says(run);
        M1.run("drift").await.exits(3).says(run);
        M1.run(format!("revert old {YES}")).await.exits(3).says("damaged");

        let before = M1.configuration();
        M1.run(format!("sync older --here {YES}")).await.exits(3).says("could undo a change");
        apply("other").await;
        M1.run(format!("revert other {YES}")).await.exits(0);
        kill_a_bad_change_once_written().await;
        M1.run(format!("recover {YES}")).await.exits(5);
        assert_eq!(M1.configuration(), before);

        M1.run("recover --abandon --yes").await.exits(0);
        assert_eq!(damaged("status").await, json!([]));
        assert!(M1.exists(&format!("{STATE}/abandoned/{run}")));
    });
}

#[test]
fn the_agent_does_not_undo_an_ended_run_whose_journal_was_cut_short() {
    for is_from_0_2_0 in [false, true] {
        on_one_master(async || {
            let (run, before) = (apply("cut").await, M1.configuration());
            if is_from_0_2_0 {
                rewrite_as_0_2_0(&run);
            }
            edit_journal(&run, |text| {
                text[..pattern(r#""writing".*\n.{19}"#).find(text).unwrap().end()].into()
            });
            M1.set_agent(true);
            assert!(
                until(60, |world| world
                    .log
                    .iter()
                    .any(|it| it.contains("agent: ") && it.contains("is damaged")))
                .await
            );
            assert!(!until(120, |world| world.lock_holder().is_some()).await);
            M1.set_agent(false);
            assert_eq!(
                (damaged("status").await, M1.configuration()),
                (json!([[run, true]]), before)
            );
            M1.run("recover --abandon --yes").await.exits(0);
        });
    }
}

#[test]
fn a_damaged_open_run_keeps_the_lock_until_a_person_has_repaired_the_master() {
    on_one_master(async || {
        let (before, manifest) = (M1.configuration(), M1.manifest(Scheduler));
        let run = kill_a_bad_change_once_written().await;
        change_a_byte(&run);
        assert_eq!(damaged("status").await, json!([[run, false]]));
        M1.run(format!("recover {YES}")).await.exits(6).says("--abandon");
        M1.run(format!("apply {} {YES}", Flag::good(Scheduler))).await.exits(6);
        M1.run("recover --abandon --yes").await.exits(3).says("kube-scheduler");
        assert_eq!(M1.lock().await["holder"]["run"], *run);

        M1.set_manifest(Scheduler, &manifest);
        eventually("the run to be given up", async || {
            M1.run("recover --abandon --yes").await.exit == 0
        })
        .await;
        assert!(M1.is_lock_free().await);
        assert_eq!(M1.configuration(), before);
    });
}
