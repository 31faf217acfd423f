//! What each port promises, tested once against the simulator and once against the real adapter.
//!
//! Those under `on_a_master` need systemd, etcd and Kubernetes, so `tests/lab/test_contracts.py` runs
//! them in the lab.

mod etcd;
mod fs;
mod http;
mod local;
mod processes;
mod units;

use std::path::Path;
use std::time::Duration;

use super::ENV;
use super::sim::{Port, Setup};
use crate::host::detect;
use crate::observe::master::Master;
use crate::ports::Env;
use crate::simulation::cluster::simulate;

/// A master to test on, with a directory that the test may fill.
struct Subject<'a> {
    env: Env,
    scratch: &'a Path,
}

impl Subject<'_> {
    fn master(&self) -> Master {
        Master::new(self.env, detect::settings(self.env, "/etc/quorate".as_ref()).unwrap())
    }
}

fn on_simulator(contract: impl AsyncFnOnce(Subject)) {
    let world = simulate(0, Setup::KUBEADM, async || {
        let (env, scratch) = (Port::start(0, "contract").env(), Path::new("/scratch"));
        env.fs.create_dir(scratch, 0o700).unwrap();
        Box::pin(contract(Subject { env, scratch })).await;
    });
    assert_eq!(world.safety.violations, [""; 0]);
}

fn on_this_machine(contract: impl AsyncFnOnce(Subject)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let scratch = tempfile::tempdir().unwrap();
    runtime.block_on(contract(Subject { env: ENV, scratch: scratch.path() }));
}

async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.expect(what);
}

macro_rules! contracts {
    (anywhere: [$($any_port:ident::$any:ident),*], on_a_master: [$($port:ident::$name:ident),*]) => {
        mod simulated {
            $(#[test] fn $any() { super::on_simulator(super::$any_port::$any) })*
            $(#[test] fn $name() { super::on_simulator(super::$port::$name) })*
        }
        mod real {
            $(#[test] fn $any() { super::on_this_machine(super::$any_port::$any) })*
        }
        mod on_a_master {
            $(#[test] #[ignore = "the lab runs it"] fn $name() { super::on_this_machine(super::$port::$name) })*
        }
    };
}

contracts! {
    anywhere: [
        fs::a_file_is_private_and_keeps_what_is_written,
        fs::a_rename_replaces_the_target_and_open_files_keep_the_old_one,
        fs::each_mistake_has_its_own_kind_of_error,
        fs::a_lock_excludes_other_open_files_until_it_is_closed,
        fs::a_watch_reports_a_new_entry,
        local::a_unix_socket_carries_bytes_once_something_listens,
        local::a_program_gets_its_input_and_gives_its_exit_code,
        local::the_clock_advances_and_addresses_stand_for_themselves
    ],
    on_a_master: [
        etcd::a_transaction_commits_only_if_its_comparisons_hold,
        etcd::a_range_is_ordered_and_counts_past_its_limit,
        etcd::a_key_ends_with_its_lease,
        etcd::a_watch_reports_a_write_in_its_range,
        etcd::a_member_knows_itself_its_leader_and_its_data,
        http::health_needs_no_credentials_and_objects_do,
        http::a_write_from_an_old_version_conflicts,
        processes::a_component_is_found_with_its_pod_and_its_port,
        units::a_script_runs_as_a_unit_that_keeps_its_exit_status,
        units::a_service_stops_and_starts_and_an_unknown_one_is_missing,
        units::a_service_is_found_from_its_main_process_and_names_its_files
    ]
}
