//! An edit's `if`, `unless` and `refuse`. Conditions on parameters are evaluated when the change is
//! read. Conditions on a master stay in the change, and are evaluated when planning on that master.

use std::collections::BTreeMap;

use regex_lite::Regex;
use serde_json::{Value, json};

use super::file::{ConditionFile, EditFile, Text};
use super::variables::Values;
use super::{Change, Component, Edit, Error, each, full_match_regex, rules, under};

/// A condition's test of a flag's value.
pub struct ValueTest {
    matches: Option<Regex>,
    other_than: Option<Regex>,
    at_least: Option<i64>,
}

impl ValueTest {
    pub fn accepts_any_value(&self) -> bool {
        self.matches.is_none() && self.other_than.is_none() && self.at_least.is_none()
    }

    pub fn passes(&self, value: &str) -> bool {
        self.matches.as_ref().is_none_or(|shape| shape.is_match(value))
            && self.other_than.as_ref().is_none_or(|shape| !shape.is_match(value))
            && self.at_least.is_none_or(|least| value.parse().is_ok_and(|n: i64| n >= least))
    }
}

impl ConditionFile {
    pub fn value_test(&self) -> Result<ValueTest, Error> {
        let shape = |text: &Option<Text>| {
            text.as_ref().map(|Text(text)| full_match_regex(text)).transpose()
        };
        let number = |Text(text): &Text| {
            text.parse().map_err(|_| Error::malformed("number", text, "write a whole number"))
        };
        Ok(ValueTest {
            matches: under("matches", shape(&self.matches))?,
            other_than: under("otherThan", shape(&self.other_than))?,
            at_least: under("atLeast", self.at_least.as_ref().map(number).transpose())?,
        })
    }

    fn depends_on_master(&self) -> bool {
        !self.flags.is_empty() || self.file.is_some()
    }

    fn check(&self) -> Result<(), Error> {
        each("flags", self.flags.iter().enumerate(), |_, name| rules::flag(name).map(drop))?;
        under("file", self.file.as_deref().map(rules::path).transpose())?;
        self.value_test().map(drop)
    }

    fn parameters_allow(&self, values: &Values) -> Result<bool, Error> {
        let was_given = |pair| values.was_given(pair);
        let compares = [&self.matches, &self.other_than, &self.at_least].map(Option::is_some);
        if self.flags.is_empty() && compares.contains(&true) {
            return Err(Error::Invalid("matches, otherThan and atLeast go with `flags`".into()));
        } else if *self == Self::default() {
            return Err(Error::Invalid("a condition takes flags, file, given or notGiven".into()));
        }
        let given = under("given", self.given.as_deref().map(was_given).transpose())?;
        let not_given = under("notGiven", self.not_given.as_deref().map(was_given).transpose())?;
        // A condition is never met if its flag or file comes from an optional parameter that is
        // unset.
        let lacks_parameter =
            self.depends_on_master() && values.fill(self).is_ok_and(|c| !c.depends_on_master());
        Ok(given != Some(false) && not_given != Some(true) && !lacks_parameter)
    }
}

impl EditFile {
    pub fn is_conditional(&self) -> bool {
        !self.only_if.is_empty() || !self.unless.is_empty() || self.refuse.is_some()
    }

    /// Evaluates and drops the conditions on parameters. An edit that they rule out is replaced by
    /// an empty one, so that errors in later edits keep their index, and so their line number.
    pub(super) fn resolve_parameter_conditions(&mut self, values: &Values) -> Result<(), Error> {
        let possible = |key, conditions: &[ConditionFile]| {
            let mut possible = Vec::new();
            each(key, conditions.iter().enumerate(), |_, condition| {
                possible.extend(condition.parameters_allow(values)?.then(|| condition.clone()));
                Ok(())
            })?;
            Ok::<_, Error>(possible)
        };
        let (only_if, unless) = (possible("if", &self.only_if)?, possible("unless", &self.unless)?);
        let impossible = only_if.is_empty() && !self.only_if.is_empty();
        (self.only_if, self.unless) = (only_if, unless);
        if impossible || self.is_ruled_out() {
            *self = Self { unless: vec![ConditionFile::default()], ..Self::new(self.component) };
        } else if !self.only_if.iter().all(ConditionFile::depends_on_master) {
            self.only_if.clear();
        }
        Ok(())
    }

    pub(super) fn is_ruled_out(&self) -> bool {
        !self.unless.iter().all(ConditionFile::depends_on_master)
    }

    pub(super) fn check_conditions(&self) -> Result<(), Error> {
        each("if", self.only_if.iter().enumerate(), |_, condition| condition.check())?;
        each("unless", self.unless.iter().enumerate(), |_, condition| condition.check())?;
        let Some(reason) = &self.refuse else { return Ok(()) };
        if !Edit::merge([self])?.iter().all(|edit| edit.effects().is_empty()) {
            let message =
                "an edit with `refuse` cannot also change something; split it into two edits";
            return under("refuse", Err(Error::Invalid(message.into())));
        }
        under("refuse", rules::one_line("reason", reason.trim_end()).map(drop))
    }
}

impl Edit {
    /// Merges the edits into one for each component, ignoring their conditions.
    pub fn merge<'a>(files: impl IntoIterator<Item = &'a EditFile>) -> Result<Vec<Edit>, Error> {
        let mut edits = BTreeMap::<Component, Edit>::new();
        for file in files {
            let fresh = || Edit { if_present: true, ..Edit::new(file.component, [].into()) };
            edits.entry(file.component).or_insert_with(fresh).add(file)?;
        }
        Ok(edits.into_values().collect())
    }
}

impl Change {
    /// The edits as written: unmerged, and with their conditions.
    pub fn written_edits(&self) -> &[EditFile] {
        &self.written.edits
    }

    /// This change without the conditions of the edits that were applied. Otherwise a value that
    /// the change itself wrote would look like an existing one that a condition says to keep.
    pub fn without_applied_conditions(
        &self,
        was_made: impl Fn(&Edit) -> bool,
        wrote: impl Fn(&str) -> bool,
    ) -> Self {
        let mut written = (*self.written).clone();
        for file in written.edits.iter_mut().filter(|file| file.is_conditional()) {
            if Edit::merge([&*file]).is_ok_and(|edits| edits.iter().all(&was_made)) {
                (file.only_if, file.unless) = Default::default();
                file.files.retain(|side| side.directory || wrote(&side.path));
            }
        }
        written.try_into().unwrap_or_else(|_| self.clone())
    }

    /// For the digest: one item for each conditional edit, and so none for a change that has none.
    pub(super) fn conditional_effects(&self) -> impl Iterator<Item = Value> {
        self.written.edits.iter().filter(|file| file.is_conditional()).map(|file| {
            let edits = Edit::merge([file]).unwrap_or_default();
            let effects = edits.iter().flat_map(Edit::effects).map(|effect| effect.to_string());
            let effects = std::collections::BTreeSet::from_iter(effects);
            json!([file.component, "if", file.only_if, file.unless, file.refuse, effects])
        })
    }
}
