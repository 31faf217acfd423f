//! A change made in ordered passes. Each pass is itself a change, with the same name as the whole.

use super::file::{ChangeFile, OnDrift, PassFile};
use super::{Change, Error, each, rules, under};

const MAX_PASSES: usize = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pass {
    pub name: String,
    pub irreversible: bool,
    pub change: Change,
}

impl Change {
    /// A change with plain `edits` is its own only pass.
    pub fn passes(&self) -> Vec<Pass> {
        if self.has_passes() {
            return self.passes.clone();
        }
        vec![Pass { name: self.name.clone(), irreversible: false, change: self.clone() }]
    }

    pub fn has_passes(&self) -> bool {
        !self.passes.is_empty()
    }

    /// The resources that this pass re-encrypts with the current key.
    pub fn reencrypts(&self) -> &[String] {
        &self.written.reencrypt
    }

    pub fn keeps_encryption(&self) -> bool {
        self.written.keep_encryption
    }

    pub fn reapplies(&self) -> bool {
        self.written.on_drift == OnDrift::Reapply
    }
}

pub fn compile(file: &ChangeFile) -> Result<Vec<Pass>, Error> {
    let refuse = |key, why: &str| under(key, Err(Error::Invalid(why.into())));
    match file.passes.len() {
        0 if file.keep_encryption => {
            return refuse("keepEncryption", "keepEncryption requires passes");
        }
        0 => return Ok(Vec::new()),
        _ if !file.edits.is_empty() => return refuse("passes", "give edits or passes, not both"),
        _ if file.on_drift == OnDrift::Reapply => {
            return refuse("onDrift", "a change with passes cannot be reapplied by one master");
        }
        1..=MAX_PASSES => {}
        _ => return refuse("passes", &format!("a change has at most {MAX_PASSES} passes")),
    }
    let mut passes = Vec::new();
    each("passes", file.passes.iter().enumerate(), |_, written| {
        let PassFile { name, irreversible, edits, reencrypt } = written.clone();
        if !edits.is_empty() && !reencrypt.is_empty() {
            let why = "a pass has edits or reencrypt, not both";
            return under("reencrypt", Err(Error::Invalid(why.into())));
        }
        each("reencrypt", reencrypt.iter().enumerate(), |_, it| rules::name("resource", it))?;
        under("name", rules::name("pass name", &name))?;
        let part = ChangeFile {
            name: file.name.clone(),
            when: file.when.clone(),
            accept: file.accept.clone(),
            persist: file.persist,
            edits,
            reencrypt,
            ..ChangeFile::default()
        };
        passes.push(Pass { name, irreversible, change: part.try_into()? });
        Ok(())
    })?;
    Ok(passes)
}
