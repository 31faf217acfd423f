//! The least disruption that puts a plan's edits into effect, and why it takes that much.

use serde::Serialize;

use super::reload::{self, Need};
use super::{Error, Facts, Plan, SideEdit};
use crate::change::Component;
use crate::profile::Profile;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub enum Disruption {
    #[strum(to_string = "no restart and no reload")]
    Nothing,
    #[strum(to_string = "a reload and no restart")]
    Reload,
    #[strum(to_string = "a restart")]
    Restart,
    #[strum(to_string = "a drain and a restart")]
    DrainAndRestart,
}

impl Plan {
    pub fn disruption(&self) -> Disruption {
        match (self.disrupts.is_empty(), self.drains) {
            (true, _) if self.reloads.is_empty() => Disruption::Nothing,
            (true, _) => Disruption::Reload,
            (false, false) => Disruption::Restart,
            (false, true) => Disruption::DrainAndRestart,
        }
    }

    /// Adds the restarts and reloads that the files need. `files` includes those that already have
    /// the wanted content. `facts` and `after` are the master without and with the plan.
    pub(super) fn add_readers<'a>(
        &mut self,
        files: impl Iterator<Item = &'a SideEdit>,
        facts: &Facts,
        after: &Facts,
    ) {
        let mut reloads = Vec::new();
        for (edit, &reader) in files.flat_map(|edit| edit.readers.iter().map(move |it| (edit, it)))
        {
            let path = edit.path.display();
            let reason = if edit.changes_content() {
                match reload::need(facts, after, edit) {
                    Need::Nothing if reader == Component::Apiserver => continue,
                    Need::Reload(file) if reader == Component::Apiserver => {
                        reloads.push(file);
                        continue;
                    }
                    Need::Restart(Some(why)) => format!("{reader} cannot reload {path}: {why}"),
                    _ => format!("{reader} reads {path} only when it starts"),
                }
            } else if edit.before != edit.after && facts.user(reader) != 0 {
                format!("only a restart shows that {reader} can still read {path}")
            } else if edit.after.as_ref().is_some_and(|entry| !entry.is_directory())
                && facts.is_newer_than_process(&edit.path, reader)
                && !(reader == Component::Apiserver && facts.reloaded.contains(&edit.path))
            {
                format!("{path} was written after {reader} started")
            } else {
                continue;
            };
            let is_directory = edit.before.iter().chain(&edit.after).any(|it| it.is_directory());
            self.reasons.extend((!is_directory).then_some(reason));
            self.forced_restarts.insert(reader);
        }
        self.restarts.extend(&self.forced_restarts);
        if !self.restarts.contains(&Component::Apiserver) {
            let reason = |it: &reload::Reload| {
                format!("{} reads {} again by itself", Component::Apiserver, it.path.display())
            };
            self.reasons.extend(reloads.iter().map(reason));
            self.reloads = reloads;
        }
    }

    /// Decides how each service is restarted, and whether the node is drained first.
    pub(super) fn add_drain(
        &mut self,
        profile: &Profile,
        facts: &Facts,
        after: &Facts,
    ) -> Result<(), Error> {
        for &component in &self.restarts {
            if !facts.pod(component)?.is_service() {
                if profile.restart.as_ref().is_some_and(|it| it.drains) && !self.drains {
                    self.reasons.push("this host's restart command stops all of its pods".into());
                    self.drains = true;
                }
                continue;
            }
            let (old, new) = (facts.service(component)?, after.service(component)?);
            let is_running = facts.processes(component).next().is_some();
            let restart =
                old.definition.restart(&*facts.disk, [&old.launch, &new.launch], is_running);
            let restart = restart.map_err(|reason| Error::Service { component, reason })?;
            self.drains |= restart.drain_reason.is_some();
            self.reasons.extend(restart.drain_reason.clone());
            self.services.insert(component, restart);
        }
        if self.restarts.is_empty() && self.reloads.is_empty() && !self.is_empty() {
            self.reasons.push("no component would read anything new".into());
        }
        Ok(())
    }
}

impl SideEdit {
    /// Whether the path is created or removed, or gets other content.
    pub fn changes_content(&self) -> bool {
        self.before.as_ref().map(|it| &it.content) != self.after.as_ref().map(|it| &it.content)
    }
}
