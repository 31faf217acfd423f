//! The host's own agents: keeping them stopped, and reading what they report.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Error, files};
use crate::cause;
use crate::ports::{Env, Fs};
use crate::profile::HostAgentStatus;
use crate::profile::environment::Environment;

fn drop_in(unit: &str) -> PathBuf {
    Path::new("/etc/systemd/system").join(format!("{unit}.d/50-quorate-hold.conf"))
}

/// The condition tests for the drop-in itself, so removing the file releases the hold even without
/// a daemon-reload.
pub fn hold_text(unit: &str) -> String {
    format!(
        "# quorate holds this unit while it changes the node. See `quorate status`.\n\
         [Unit]\nConditionPathExists=!{}\n",
        drop_in(unit).display()
    )
}

/// Keeps the units from starting, also across a reboot, until `release_hold`.
pub async fn hold(env: Env, units: &[&str]) -> Result<(), Error> {
    for unit in units {
        let path = drop_in(unit);
        path.parent()
            .map_or(Ok(()), |directory| files::create_directory(env.fs, directory, 0o755))?;
        files::create(env.fs, &path, hold_text(unit), 0o644)?;
    }
    Ok(env.units.reload().await?)
}

pub async fn release_hold(env: Env, units: &[&str]) -> Result<(), Error> {
    for path in units.iter().map(|unit| drop_in(unit)) {
        files::remove(env.fs, &path)?;
        files::remove_temp_file(env.fs, &path);
        // The directory stays if it has drop-ins that are not ours.
        let _ = path.parent().map(|directory| env.fs.remove_dir(directory));
    }
    Ok(env.units.reload().await?)
}

pub fn is_held(fs: &dyn Fs, unit: &str) -> bool {
    fs.exists(&drop_in(unit))
}

/// One reading of the status file.
pub struct Report<'a> {
    rules: &'a HostAgentStatus,
    fields: Value,
}

impl<'a> Report<'a> {
    pub fn read(fs: &dyn Fs, rules: &'a HostAgentStatus) -> Result<Self, String> {
        let text = files::read(fs, &rules.file).map_err(|error| cause::chain(&error))?;
        let fields = serde_json::from_str(&text)
            .map_err(|error| format!("{}: {error}", rules.file.display()))?;
        Ok(Self { rules, fields })
    }

    fn field(&self, name: &str) -> String {
        match &self.fields[name] {
            Value::String(text) => text.clone(),
            Value::Null => String::new(),
            other => other.to_string(),
        }
    }

    fn describe_field(&self, name: &str) -> String {
        format!("{} has {name} `{}`", self.rules.file.display(), self.field(name))
    }

    /// Why the agent must not be stopped now.
    pub fn busy_reason(&self) -> Option<String> {
        let (name, _) =
            self.rules.busy.iter().find(|(name, busy)| busy.contains(&self.field(name)))?;
        Some(self.describe_field(name))
    }

    pub fn ready_since(&self, since: i64) -> Result<(), String> {
        if let Some((name, _)) = self.rules.ready.iter().find(|(name, ok)| self.field(name) != **ok)
        {
            return Err(self.describe_field(name));
        }
        self.checked_since(since)
    }

    /// The file keeps an old "ok" while the agent is down, so only a check made after `since`, in
    /// seconds since the epoch, counts.
    pub fn checked_since(&self, since: i64) -> Result<(), String> {
        match self.field(&self.rules.timestamp).parse::<f64>() {
            Ok(checked) if checked as i64 > since => Ok(()),
            _ => Err(format!(
                "{} shows no status check since the agents started",
                self.rules.file.display()
            )),
        }
    }

    /// A mismatch between the status file and the environment. It would make a restarted agent take
    /// this for a different node and rebuild it.
    pub fn environment_mismatch(&self, environment: &Environment) -> Option<String> {
        self.rules.matches_environment.iter().find_map(|(name, variable)| {
            let value = environment.value(variable)?;
            (value != self.field(name))
                .then(|| format!("{}, but {variable} is `{value}`", self.describe_field(name)))
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn check(state: &str, service: &str, test: impl Fn(Report)) {
        let rules = crate::profile::built_in("platform9").agents.status.unwrap();
        let fields = json!({
            "pf9_kube_node_state": state, "pf9_kube_service_state": service,
            "status_check_timestamp": 100, "pf9_cluster_id": "a",
        });
        test(Report { rules: &rules, fields });
    }

    #[test]
    fn a_stale_ok_is_not_ready() {
        check("ok", "true", |report| {
            assert!(report.ready_since(99).is_ok());
            assert!(report.ready_since(100).is_err());
        });
    }

    #[test]
    fn a_file_written_in_the_middle_of_a_check_is_not_ready() {
        check("ok", "false", |report| assert!(report.ready_since(0).is_err()));
    }

    #[test]
    fn a_converging_agent_is_busy_and_one_that_gave_up_is_not() {
        check("converging", "false", |report| assert!(report.busy_reason().is_some()));
        check("failed", "false", |report| assert!(report.busy_reason().is_none()));
    }

    #[test]
    fn a_status_file_of_another_cluster_is_noticed() {
        let mut environment = Environment::default();
        environment.add(Path::new("/e"), "export CLUSTER_ID=\"b\"");
        check("ok", "true", |report| {
            assert!(report.environment_mismatch(&environment).unwrap().contains("`b`"))
        });
    }
}
