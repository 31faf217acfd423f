//! A job file, and the job that it describes.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::schedule::{self, Schedule};
use crate::change::file::Text;
use crate::change::{Guard, quantity};
use crate::profile::validate::{require_absolute, require_command};
use crate::profile::{ApiVersion, Error, duration};
use crate::protocol::run::event::RunOptions;
use crate::protocol::run::goal::DefragmentThreshold;
use crate::{spelling, yaml};

const HOUR: Duration = Duration::from_secs(3600);
const MAX_DURATION: Duration = Duration::from_secs(366 * 24 * 3600);

#[derive(Deserialize)]
enum Kind {
    Job,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct File {
    #[serde(rename = "apiVersion")]
    _api_version: ApiVersion,
    #[serde(rename = "kind")]
    _kind: Kind,
    name: String,
    description: Option<String>,
    schedule: String,
    time_zone: Option<String>,
    run_on: Option<Scope>,
    #[serde(default, with = "humantime_serde")]
    catch_up: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    timeout: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    lock_wait: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    backoff: Option<Duration>,
    max_failures: Option<u32>,
    #[serde(default, deserialize_with = "yaml::or_default")]
    parameters: BTreeMap<String, Text>,
    builtin: Option<Builtin>,
    command: Option<Vec<String>>,
    guard: Option<Vec<String>>,
    disruptive: Option<bool>,
    reboot: Option<bool>,
    reboot_if: Option<Vec<String>>,
    #[serde(default)]
    allow_outage: bool,
    #[serde(default, deserialize_with = "yaml::or_default")]
    accept: BTreeSet<Guard>,
}

/// Parses the durations in a user's file strictly. `File` must stay lenient, because it also reads
/// the copies that earlier attempts stored.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(dead_code, reason = "reading them is the check")]
struct TypedDurations {
    catch_up: Option<duration::HumanDuration>,
    timeout: Option<duration::HumanDuration>,
    lock_wait: Option<duration::HumanDuration>,
    backoff: Option<duration::HumanDuration>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Builtin {
    RenewCertificates,
    DeleteTerminatedPods,
    CheckWorkerCpus,
    BackUpEtcd,
    DefragmentEtcd,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    EachMaster,
    OneMaster,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Task {
    /// `reboot` is the command that decides whether to reboot.
    Command {
        argv: Vec<String>,
        guard: Option<Vec<String>>,
        disruptive: bool,
        reboot: Option<Vec<String>>,
    },
    Certificates {
        days: u32,
    },
    Pods {
        older_than: Duration,
        delay: Duration,
    },
    Cpus {
        minimum: u32,
    },
    Backup,
    Defragment(DefragmentThreshold),
}

#[derive(Debug, Clone)]
pub struct Job {
    pub name: String,
    pub description: Option<String>,
    /// The schedule as written, with its whitespace normalised.
    pub expression: String,
    pub zone: TimeZone,
    pub scope: Scope,
    pub catch_up: Option<Duration>,
    pub timeout: Duration,
    pub lock_wait: Duration,
    pub backoff: Duration,
    pub max_failures: u32,
    allow_outage: bool,
    accept: BTreeSet<Guard>,
    pub parameters: BTreeMap<String, String>,
    pub task: Task,
    /// The file's text. An attempt stores it, so that an edit does not affect an attempt in
    /// progress.
    pub text: String,
}

impl Job {
    /// Reads a user's job file, with all checks.
    pub fn read(text: &str, now: Timestamp) -> Result<Self, Error> {
        yaml::read_input::<TypedDurations>(text)?;
        let file: File = yaml::read_input(text)?;
        file.refuse_likely_mistakes().map_err(Error::Invalid)?;
        file.compile(text).map_err(Error::Invalid)?.require_future_firing(now)
    }

    /// Parses the copy that an attempt stored. This is lenient, because an earlier release may have
    /// accepted the file.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let file: File = yaml::read(text)?;
        file.compile(text).map_err(Error::Invalid)
    }

    /// Refuses a schedule that would never fire again, for any one of the values that `R` could
    /// take.
    fn require_future_firing(self, now: Timestamp) -> Result<Self, Error> {
        let invalid =
            |reason: &str| Error::Invalid(format!("schedule `{}`: {reason}", self.expression));
        // February is the worst case for a random month, because it has the fewest days.
        let worst = schedule::resolve(&self.expression, |_| 2);
        match Schedule::new(&worst, self.zone.clone()).map_err(|reason| invalid(&reason))?.next(now)
        {
            Some(_) => Ok(self),
            None if worst == self.expression => Err(invalid("it never fires")),
            None => Err(invalid("with some values for R, it never fires")),
        }
    }

    pub fn is_disruptive(&self) -> bool {
        matches!(
            self.task,
            Task::Certificates { .. }
                | Task::Defragment(_)
                | Task::Command { disruptive: true, .. }
        )
    }

    pub fn options(&self) -> RunOptions {
        RunOptions {
            allow_outage: self.allow_outage,
            accept: self.accept.clone(),
            ..RunOptions::default()
        }
    }

    /// The longest that an attempt can take, unless it holds the cluster lock.
    pub fn max_attempt_duration(&self) -> Duration {
        let waiting = if self.is_disruptive() { self.lock_wait * 2 } else { Duration::ZERO };
        self.timeout * 2 + waiting + Duration::from_secs(90)
    }
}

impl File {
    fn commands(&self) -> [(&str, Option<&Vec<String>>); 3] {
        [("command", &self.command), ("guard", &self.guard), ("rebootIf", &self.reboot_if)]
            .map(|(key, argv)| (key, argv.as_ref()))
    }

    fn refuse_likely_mistakes(&self) -> Result<(), String> {
        self.commands().into_iter().try_for_each(|(key, argv)| require_command(key, argv))?;
        for name in ["olderThan", "delay"].into_iter().filter(|_| self.builtin.is_some()) {
            if let Some(Text(text)) = self.parameters.get(name) {
                duration::parse(text)
                    .map_err(|reason| format!("the parameter {name}: {reason}"))?;
            }
        }
        Ok(())
    }

    fn compile(self, text: &str) -> Result<Job, String> {
        if !crate::pattern("^[a-z0-9]([-a-z0-9.]{0,61}[a-z0-9])?$").is_match(&self.name) {
            let name = self.name.escape_debug();
            return Err(format!(
                "name `{name}`: use at most 63 lower-case letters and digits, with `-` between them"
            ));
        }
        let durations = [
            ("catchUp", self.catch_up),
            ("timeout", self.timeout),
            ("lockWait", self.lock_wait),
            ("backoff", self.backoff),
        ];
        if let Some((key, _)) = durations.iter().find(|(_, given)| *given > Some(MAX_DURATION)) {
            return Err(format!("{key} must be at most a year"));
        }
        if self.timeout == Some(Duration::ZERO) || self.max_failures == Some(0) {
            return Err("timeout and maxFailures must be above 0".into());
        }
        let zone = self.time_zone.as_deref().map_or(Ok(TimeZone::UTC), |name| {
            TimeZone::get(name).map_err(|_| format!("this machine knows no time zone `{name}`"))
        })?;
        let task = match (self.builtin, &self.command) {
            (Some(builtin), None) => self.builtin_task(builtin)?,
            (None, Some(argv)) => self.command_task(argv)?,
            _ => return Err("a job has either `command` or `builtin`".into()),
        };
        let scope = match (&task, self.run_on) {
            (Task::Certificates { .. }, Some(Scope::OneMaster)) => {
                return Err("each master has certificates of its own; leave runOn out".into());
            }
            (_, Some(scope)) => scope,
            (Task::Pods { .. } | Task::Cpus { .. } | Task::Defragment(_), None) => Scope::OneMaster,
            (_, None) => Scope::EachMaster,
        };
        Ok(Job {
            name: self.name,
            description: self.description,
            expression: self.schedule.split_whitespace().collect::<Vec<_>>().join(" "),
            zone,
            scope,
            catch_up: self.catch_up,
            timeout: self.timeout.unwrap_or(HOUR),
            lock_wait: self.lock_wait.unwrap_or(HOUR * 4),
            backoff: self.backoff.unwrap_or(Duration::from_secs(60)),
            max_failures: self.max_failures.unwrap_or(5),
            allow_outage: self.allow_outage,
            accept: self.accept,
            parameters: self.parameters.into_iter().map(|(name, value)| (name, value.0)).collect(),
            task,
            text: text.into(),
        })
    }

    fn command_task(&self, argv: &[String]) -> Result<Task, String> {
        self.commands().into_iter().try_for_each(|(key, argv)| require_absolute(key, argv))?;
        let variable = crate::pattern("^[A-Za-z_][A-Za-z0-9_]*$");
        for (name, value) in &self.parameters {
            if !variable.is_match(name) || value.0.contains(char::is_control) {
                return Err(format!(
                    "the parameter `{}` becomes an environment variable, so it needs a valid \
                     variable name and a single-line value",
                    name.escape_debug()
                ));
            }
        }
        let reboot = match (self.reboot, &self.reboot_if) {
            (Some(false), _) | (None, None) => None,
            (_, Some(question)) => Some(question.clone()),
            (Some(true), None) => Some(vec!["/bin/true".into()]),
        };
        if reboot.is_some() && self.disruptive == Some(false) {
            return Err("a job that may reboot is disruptive; take `disruptive: false` out".into());
        }
        let disruptive = self.disruptive.unwrap_or(reboot.is_some());
        Ok(Task::Command { argv: argv.into(), guard: self.guard.clone(), disruptive, reboot })
    }

    fn builtin_task(&self, builtin: Builtin) -> Result<Task, String> {
        if self.guard.is_some()
            || self.disruptive.is_some()
            || self.reboot.is_some()
            || self.reboot_if.is_some()
        {
            return Err("guard, disruptive, reboot and rebootIf go only with `command`".into());
        }
        let duration =
            |name, default| self.parameter::<humantime::Duration>(name, default).map(Into::into);
        let (task, known): (_, &[_]) = match builtin {
            Builtin::RenewCertificates => {
                (Task::Certificates { days: self.parameter("days", "30")? }, &["days"])
            }
            Builtin::DeleteTerminatedPods => (
                Task::Pods {
                    older_than: duration("olderThan", "12h")?,
                    delay: duration("delay", "200ms")?,
                },
                &["olderThan", "delay"],
            ),
            Builtin::CheckWorkerCpus => {
                (Task::Cpus { minimum: self.parameter("minimum", "2")? }, &["minimum"])
            }
            Builtin::BackUpEtcd => (Task::Backup, &[]),
            Builtin::DefragmentEtcd => {
                (Task::Defragment(self.threshold()?), &["unusedPercent", "minSize"])
            }
        };
        match self.parameters.keys().find(|name| !known.contains(&name.as_str())) {
            Some(name) => Err(spelling::unknown("parameter", name, known)),
            None => Ok(task),
        }
    }

    fn threshold(&self) -> Result<DefragmentThreshold, String> {
        let (unused_percent, size) =
            (self.parameter("unusedPercent", "45")?, self.parameter::<String>("minSize", "100Mi")?);
        let bytes = quantity(&size)
            .filter(|_| !size.ends_with('m'))
            .and_then(|it| (it / 1000).try_into().ok());
        match bytes {
            _ if unused_percent > 99 => Err("the parameter unusedPercent must be below 100".into()),
            Some(min_bytes) => Ok(DefragmentThreshold { unused_percent, min_bytes }),
            None => Err(format!("the parameter minSize is `{size}`; write it like 100Mi")),
        }
    }

    fn parameter<T: FromStr>(&self, name: &str, default: &str) -> Result<T, String> {
        let text = self.parameters.get(name).map_or(default, |value| &value.0);
        text.parse()
            .map_err(|_| format!("the parameter {name} is `{text}`; write it like {default}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::ENV;
    use crate::operations::jobs::tests::{START, job};

    fn file(schedule: &str, rest: &str) -> String {
        format!("{{apiVersion: quorate/v1, kind: Job, name: x, schedule: '{schedule}', {rest}}}")
    }

    fn refusal(schedule: &str, rest: &str) -> String {
        Job::read(&file(schedule, rest), START).unwrap_err().to_string()
    }

    #[test]
    fn a_likely_mistake_is_refused_in_a_job_file_but_accepted_in_a_stored_attempt() {
        for (rest, reason) in [
            ("command: [/a], timeout: 10M", "write 10m for minutes"),
            ("command: [/a], catchUp: 1h5M", "write 1h5m for minutes"),
            (
                "builtin: delete-terminated-pods, parameters: {olderThan: 5M}",
                "write 5m for minutes",
            ),
            ("command: [/usr/bin/crictl rmi --prune]", r#"["/usr/bin/crictl", "rmi", "--prune"]"#),
            ("command: [/a], guard: [/bin/test -f /x]", "guard is not run by a shell"),
            ("command: [/a, !env B]", "unsupported YAML tag `!env`"),
        ] {
            let message = refusal("@daily", rest);
            assert!(message.contains(reason), "{rest}: {message}");
            assert!(Job::parse(&file("@daily", rest)).is_ok(), "{rest}");
        }
    }

    #[test]
    fn a_mistake_in_a_schedule_names_its_field() {
        for (schedule, reason) in [
            ("0 24 * * *", "the hour is 0 to 23, not `24`"),
            ("60 R * * *", "the minute is 0 to 59, not `60`"),
            ("0 3 * * FRY", "the weekday is 0 to 7 or SUN to SAT, not `FRY`"),
            ("0 0 3 ? * 0", "the weekday is 1 to 7 or SUN to SAT, not `0`"),
            ("0 3 * *", "five fields"),
            ("@reboot", "five fields"),
        ] {
            let message = refusal(schedule, "command: [/a]");
            assert!(message.contains(reason), "{message}");
        }
    }

    #[test]
    fn the_smallest_job_runs_on_each_master_and_takes_no_lock() {
        let job = job("0 3 * * *", "");
        assert_eq!(
            (job.scope, job.is_disruptive(), job.catch_up),
            (Scope::EachMaster, false, None)
        );
    }

    #[test]
    fn a_mistyped_or_never_firing_schedule_is_an_error() {
        let never = ["0 0 30 2 *", "0 0 31 R *", "0 0 0 1 1 ? 2020"];
        let mistyped =
            ["", "0 3 * *", "61 * * * *", "0 3 * * FRY", "0 0 0 * * ? R", "@reboot", "*/0 * * * *"];
        for schedule in never.into_iter().chain(mistyped) {
            let message = refusal(schedule, "command: [/bin/true]");
            assert!(message.starts_with(&format!("schedule `{schedule}`: ")), "{message}");
            assert_eq!(message.contains("never fires"), never.contains(&schedule), "{message}");
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (rest, reason) in [
            ("", "either `command` or `builtin`"),
            ("command: [true]", "absolute path"),
            ("command: [/a], maxFailures: '3'", "expected a whole number of 0 or more, unquoted"),
            ("command: [/a], runOn: [one-master]", "expected a single name"),
            ("command: [/a], timezone: UTC", "timeZone"),
            ("command: [/a], timeZone: Mars/Base", "no time zone"),
            ("command: [/a], reboot: true, disruptive: false", "is disruptive"),
            ("command: [/a], parameters: {a-b: 1}", "`a-b`"),
            ("command: [/a], timeout: 5years", "at most a year"),
            ("builtin: renew-certificates, parameters: {day: 1}", "mean `days`"),
            ("builtin: renew-certificates, parameters: {days: -1}", "days is `-1`"),
            ("builtin: renew-certificates, runOn: one-master", "of its own"),
            ("builtin: check-worker-cpus, reboot: true", "only with `command`"),
        ] {
            let message = refusal("@daily", rest);
            assert!(message.contains(reason), "{rest}: {message}");
        }
    }

    #[test]
    fn every_shipped_job_is_valid() {
        let paths = crate::host::detect::yaml_files(ENV.fs, "jobs".as_ref()).unwrap();
        assert_eq!(paths.len(), 7);
        for path in paths {
            let job = Job::read(&std::fs::read_to_string(&path).unwrap(), START).unwrap();
            assert_eq!(path.file_stem().unwrap(), &*job.name);
        }
    }
}
