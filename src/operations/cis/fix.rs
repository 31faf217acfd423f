//! One change that fixes every host, made from each host's own remedies.

use std::collections::BTreeMap;

use super::apiserver::{ANONYMOUS, AUDIT_LOG, AUDIT_POLICY};
use super::{Control, Reports, Status};
use crate::change::file::{ChangeFile, EditFile};
use crate::change::{self, Change};

#[derive(Debug, Default)]
pub struct Fix {
    edits: Vec<EditFile>,
    /// By control, for those that fail on some host: why it is not in the fix, or `None` if it is.
    pub left_out: BTreeMap<String, Option<String>>,
}

impl Fix {
    /// A change goes to every host, so a control is fixed only if that is safe on all of them.
    pub fn new(reports: &Reports) -> Self {
        let all = Vec::from_iter(reports.values().flatten().flatten());
        let mut fix = Self::default();
        for failing in all.iter().filter(|control| control.status == Status::Fail) {
            // The policy's fix starts a log too.
            let counts =
                |id: &str| id == failing.id || id == AUDIT_LOG && failing.id == AUDIT_POLICY;
            let reason = all.iter().filter(|it| counts(&it.id)).find_map(|it| objection(it));
            if let (None, Some(Ok(edits))) = (&reason, &failing.remedy) {
                edits.iter().for_each(|edit| fix.add(edit));
            }
            fix.left_out.insert(failing.id.clone(), reason);
        }
        fix
    }

    /// Edits of permissions alone are joined, since one file may need both a mode and an owner.
    fn add(&mut self, edit: &EditFile) {
        if edit.permissions.is_empty() && !self.edits.contains(edit) {
            self.edits.push(edit.clone());
        }
        for (path, wanted) in &edit.permissions {
            let has_path = self.edits.iter().position(|it| it.permissions.contains_key(path));
            let is_alike =
                |it: &EditFile| it.component == edit.component && !it.permissions.is_empty();
            match has_path.or_else(|| self.edits.iter().position(is_alike)) {
                Some(index) => {
                    let known =
                        self.edits[index].permissions.entry(path.clone()).or_insert(wanted.clone());
                    known.owner = known.owner.take().or(wanted.owner.clone());
                    known.at_most =
                        known.at_most.iter().chain(&wanted.at_most).min_by_key(|it| &it.0).cloned();
                }
                None => self.edits.push(EditFile {
                    permissions: [(path.clone(), wanted.clone())].into(),
                    ..edit.clone()
                }),
            }
        }
    }

    /// `None` if there is nothing to fix.
    pub fn change(&self, name: String) -> Result<Option<Change>, change::Error> {
        let description =
            Some("Fixes the controls of the CIS benchmark that are safe to fix.".into());
        let file =
            ChangeFile { name, description, edits: self.edits.clone(), ..ChangeFile::default() };
        (!self.edits.is_empty()).then(|| file.try_into()).transpose()
    }
}

/// Why one host keeps a control out of the fix.
fn objection(control: &Control) -> Option<String> {
    match (control.status, &control.remedy) {
        (_, Some(Err(reason))) => Some(reason.clone()),
        (Status::Unknown, _) => Some("it could not be checked on every host".into()),
        (Status::Pass, _) if control.id == ANONYMOUS => {
            Some("another master limits anonymous access already, perhaps more strictly; see `quorate sync --like`".into())
        }
        _ => None,
    }
}
