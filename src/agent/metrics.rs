//! Prometheus metrics, over HTTP and as a file for node_exporter.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::status::AgentStatus;
use super::{Agent, socket};
use crate::cause;
use crate::host::files;
use crate::operations::jobs::status::JobStatus;
use crate::protocol::records::Lock;

const REFRESH_INTERVAL: Duration = Duration::from_secs(10);

type Labels = Vec<(&'static str, String)>;

type Sample = fn(&JobStatus) -> Option<(Labels, i64)>;

/// The label is `name`, since Prometheus has its own use for `job`.
const JOB_GAUGES: [(&str, &str, Sample); 8] = [
    ("job_info", "The job's resolved schedule", |job| {
        Some((
            vec![("schedule", job.resolved_schedule.clone()?), ("zone", job.time_zone.clone())],
            1,
        ))
    }),
    ("job_state", "The job's current state", |job| Some((vec![("state", job.state.into())], 1))),
    ("job_last_result", "The result of the job's last attempt", |job| {
        Some((vec![("result", crate::word(job.last.as_ref()?.result))], 1))
    }),
    ("job_last_start_timestamp_seconds", "When the job last started", |job| {
        Some((vec![], job.last_start?.as_second()))
    }),
    ("job_last_finish_timestamp_seconds", "When the job last finished", |job| {
        Some((vec![], job.last.as_ref()?.finished.as_second()))
    }),
    ("job_next_timestamp_seconds", "When the job is next scheduled", |job| {
        Some((vec![], job.next?.as_second()))
    }),
    ("job_missed_firings", "How many of the job's firings were not run", |job| {
        Some((vec![], job.missed as i64))
    }),
    ("job_failures", "The job's consecutive failures", |job| Some((vec![], job.failures.into()))),
];

/// Exports metrics as the current configuration says. A port that is in use is retried, and does
/// not stop the rest of the agent.
pub(super) async fn run_loop(agent: &Rc<Agent>) {
    let (mut server, mut logged_errors): (Option<(SocketAddr, JoinHandle<()>)>, _) =
        (None, Vec::new());
    loop {
        let settings = agent.master().map(|master| master.settings.agent).unwrap_or_default();
        let (address, mut errors) = (settings.metrics_address(), Vec::new());
        if let Some((_, old)) = server.take_if(|(bound, _)| Some(*bound) != address) {
            old.abort();
        }
        if let Some(address) = address.filter(|_| server.is_none()) {
            match TcpListener::bind(address).await {
                Ok(listener) => {
                    server = Some((address, spawn_local(serve(agent.clone(), listener))))
                }
                Err(error) => errors.push(format!("cannot serve metrics on {address}: {error}")),
            }
        }
        if let Some(path) = &settings.metrics_file {
            let text = render(&agent.status.borrow(), agent.env.now());
            errors.extend(
                files::create(agent.env.fs, path, text, 0o644)
                    .err()
                    .map(|error| cause::chain(&error)),
            );
        }
        errors
            .iter()
            .filter(|new| !logged_errors.contains(*new))
            .for_each(|trouble| tracing::warn!("{trouble}"));
        logged_errors = errors;
        sleep(REFRESH_INTERVAL).await;
    }
}

/// One client at a time, so that none can use up the descriptors that a run needs.
async fn serve(agent: Rc<Agent>, listener: TcpListener) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                drop(timeout(Duration::from_secs(2), handle_connection(&agent, stream)).await)
            }
            Err(_) => sleep(Duration::from_secs(1)).await,
        }
    }
}

async fn handle_connection(agent: &Agent, stream: TcpStream) -> hyper::Result<()> {
    let respond = async |request: Request<Incoming>| {
        let (status, body) = match (request.method(), request.uri().path()) {
            (&Method::GET, "/metrics") => (200, render(&agent.status.borrow(), agent.env.now())),
            _ => (404, "See /metrics.\n".into()),
        };
        let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        Response::builder().status(status).header("content-type", kind).body(body)
    };
    let mut server = http1::Builder::new();
    server.keep_alive(false).half_close(true).max_buf_size(16 << 10);
    server.serve_connection(TokioIo::new(stream), service_fn(respond)).await
}

fn render(status: &AgentStatus, now: Timestamp) -> String {
    let mut registry = Registry::with_prefix("quorate");
    let mut gauge = |name, help, samples: Vec<(Labels, i64)>| {
        let family = Family::<Labels, Gauge>::default();
        samples.iter().for_each(|(labels, value)| _ = family.get_or_create(labels).set(*value));
        registry.register(name, help, family);
    };
    let plain = |value: i64| vec![(Labels::new(), value)];
    let state = |change: &str, state: &str| {
        (vec![("change", change.to_owned()), ("state", state.to_owned())], 1)
    };
    gauge(
        "agent_info",
        "The agent's version",
        vec![(vec![("version", socket::VERSION.into())], 1)],
    );
    gauge(
        "agent_misconfigured",
        "Whether the agent's configuration or a journal cannot be read",
        plain(status.error().is_some().into()),
    );
    gauge(
        "etcd_reachable",
        "Whether the agent can read quorate's records in etcd",
        plain(status.cluster_state.is_some().into()),
    );
    gauge(
        "run_needs_person",
        "Whether a run on this master needs a person",
        plain(status.stuck_run.is_some().into()),
    );
    gauge(
        "etcd_backup_age_seconds",
        "The age of this master's newest proven backup of etcd",
        status.last_backup.map_or(Vec::new(), |at| plain(now.duration_since(at).as_secs())),
    );
    let drift = status.drift.iter().map(|d| state(&d.change, &crate::word(d.state)));
    gauge("change_state", "The drift state of each applied change on this master", drift.collect());
    gauge(
        "invalid_jobs",
        "Job files and job state files that cannot be used",
        plain(status.invalid_jobs.len() as i64),
    );
    for (name, help, sample) in JOB_GAUGES {
        let labelled = |job: &JobStatus| {
            let (labels, value) = sample(job)?;
            Some(([vec![("name", job.name.clone())], labels].concat(), value))
        };
        gauge(name, help, status.jobs.iter().filter_map(labelled).collect());
    }
    if let Some(cluster_state) = &status.cluster_state {
        let (held, abandoned) = match &cluster_state.lock {
            Lock::Free => (0, false),
            Lock::Held(holder) => (
                now.duration_since(holder.since).as_secs().max(1),
                !cluster_state.is_run_alive(&holder.who.run),
            ),
            Lock::Unreadable(_) => (0, true),
        };
        gauge("lock_held_seconds", "For how long the lock has been held, or 0", plain(held));
        gauge(
            "lock_abandoned",
            "Whether the lock is held but its holder is not running",
            plain(abandoned.into()),
        );
        gauge(
            "rejected_records",
            "Records in etcd that fail their seal",
            plain(cluster_state.unreadable.len() as i64),
        );
        gauge(
            "etcd_restored",
            "Whether a restore of etcd waits to be confirmed",
            plain(cluster_state.restored.into()),
        );
        let newest = cluster_state.rollouts.recent.iter().rfind(|rollout| !rollout.options.dry_run);
        gauge(
            "rollout_state",
            "The state of the newest rollout",
            Vec::from_iter(newest.map(|r| state(&r.change, &r.state().to_string()))),
        );
    }
    let runs = Family::<Labels, Counter>::default();
    for (outcome, count) in &status.runs {
        runs.get_or_create(&vec![("outcome", outcome.clone())]).inc_by(*count);
    }
    registry.register("runs", "Runs that have ended on this master", runs);
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::records::ClusterState;

    #[test]
    fn every_metric_in_the_example_rules_exists() {
        let mut cluster_state = ClusterState::default();
        cluster_state.rollouts.recent.push(Default::default());
        let drift = crate::plan::drift::Drift {
            change: "gc".into(),
            state: crate::plan::drift::DriftStatus::Drifted,
            ..Default::default()
        };
        let (job, now) = (crate::operations::jobs::tests::job("@daily", ""), Timestamp::UNIX_EPOCH);
        let mut job_state = crate::operations::jobs::state::JobState::default();
        job_state.begin(&job, "1".into(), "root", None, String::new(), now);
        job_state.finish(
            "m1",
            1,
            crate::operations::jobs::state::AttemptReport::new(
                crate::protocol::job_record::JobResult::Failed,
                "",
            ),
            now,
        );
        let jobs = vec![
            crate::operations::jobs::status::JobView::new(&job, "m1", job_state, None, now)
                .status(),
        ];
        let status = AgentStatus {
            cluster_state: Some(cluster_state),
            drift: vec![drift],
            jobs,
            last_backup: Some(now),
            ..AgentStatus::default()
        };
        let text = render(&status, Timestamp::UNIX_EPOCH);
        assert!(
            text.contains("quorate_change_state{change=\"gc\",state=\"drifted\"} 1\n"),
            "{text}"
        );
        let (rules, name) =
            (include_str!("../../packaging/alerts.yaml"), crate::pattern(r"quorate_\w+"));
        assert!(name.find_iter(rules).count() > 5);
        for name in name.find_iter(rules) {
            assert!(text.contains(&format!("\n{}", name.as_str())), "{}", name.as_str());
        }
    }
}
