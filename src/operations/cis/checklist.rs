//! What the sections of the benchmark are written with.

use serde_json::{Value, json};

use super::host::Host;
use super::{Control, Status};
use crate::change::{Component, Flags, go_bool};

pub enum Finding {
    Pass,
    Fail(String),
    Unknown(String),
    NotApplicable,
}

/// What `--fix` does about a control that fails.
#[derive(Clone)]
pub enum Remedy {
    /// Edits as in a change file, without their component.
    Edits(Vec<Value>),
    LeftOut(String),
}

pub fn edit(edit: Value) -> Remedy {
    Remedy::Edits(vec![edit])
}

pub fn left_out(reason: &str) -> Remedy {
    Remedy::LeftOut(reason.into())
}

pub fn fails_if(fails: bool, detail: impl Into<String>) -> Finding {
    if fails { Finding::Fail(detail.into()) } else { Finding::Pass }
}

/// The controls of one component.
pub struct Checklist {
    component: Component,
    /// With an error, every control is unknown for that reason.
    flags: Result<Flags, String>,
    pub controls: Vec<Control>,
}

impl Checklist {
    pub fn new(host: &Host, component: Component) -> Self {
        Self { component, flags: host.flags(component), controls: Vec::new() }
    }

    /// For controls that hold or fail whether the component runs or not.
    pub fn of_files(component: Component) -> Self {
        Self { component, flags: Ok(Flags::parse(&[])), controls: Vec::new() }
    }

    pub fn unknown(component: Component, reason: String) -> Self {
        Self { component, flags: Err(reason), controls: Vec::new() }
    }

    pub fn value(&self, flag: &str) -> Option<String> {
        self.flags.as_ref().ok()?.last(flag).filter(|value| !value.is_empty()).map(Into::into)
    }

    pub fn entries(&self, flag: &str) -> Vec<String> {
        let all = self.flags.iter().flat_map(|flags| flags.effective(flag));
        all.flat_map(|it| it.entries()).filter(|entry| !entry.is_empty()).map(Into::into).collect()
    }

    pub fn lists(&self, flag: &str, entry: &str) -> bool {
        self.entries(flag).iter().any(|it| it == entry)
    }

    pub fn is_on(&self, flag: &str, by_default: bool) -> bool {
        self.value(flag).and_then(|value| go_bool(&value)).unwrap_or(by_default)
    }

    pub fn add(&mut self, id: &str, title: &str, finding: Finding, remedy: Remedy) {
        let finding =
            self.flags.as_ref().map_or_else(|why| Finding::Unknown(why.clone()), |_| finding);
        let (status, detail) = match finding {
            Finding::Pass => (Status::Pass, None),
            Finding::Fail(detail) => (Status::Fail, Some(detail)),
            Finding::Unknown(detail) => (Status::Unknown, Some(detail)),
            Finding::NotApplicable => (Status::NotApplicable, None),
        };
        let component = self.component;
        let read = |mut edit: Value| {
            (edit["component"], edit["ifPresent"]) = (json!(component), json!(true));
            serde_json::from_value(edit).map_err(|error| error.to_string())
        };
        let remedy = (status == Status::Fail).then(|| match remedy {
            Remedy::Edits(edits) => edits.into_iter().map(read).collect(),
            Remedy::LeftOut(reason) => Err(reason),
        });
        self.controls.push(Control {
            id: id.into(),
            component,
            title: title.into(),
            status,
            detail,
            remedy,
        });
    }

    /// Each of the flags must have a value.
    pub fn require_set(&mut self, id: &str, title: &str, flags: &[&str], why_left_out: &str) {
        let missing = flags.iter().filter(|flag| self.value(flag).is_none());
        let missing = crate::list(missing.map(|flag| format!("--{flag}")));
        self.add(
            id,
            title,
            fails_if(!missing.is_empty(), format!("{missing} is not set")),
            left_out(why_left_out),
        );
    }

    /// A flag must be `wanted`. With no reason to leave it out, the fix sets it.
    pub fn require_switch(
        &mut self,
        id: &str,
        title: &str,
        switch: Switch,
        why_left_out: Option<&str>,
    ) {
        let Switch { flag, by_default, wanted } = switch;
        let finding =
            fails_if(self.is_on(flag, by_default) != wanted, format!("--{flag} is {}", !wanted));
        let set = || edit(json!({"flags": {"set": {flag: wanted.to_string()}}}));
        self.add(id, title, finding, why_left_out.map_or_else(set, left_out));
    }
}

#[derive(Clone, Copy)]
pub struct Switch {
    pub flag: &'static str,
    pub by_default: bool,
    pub wanted: bool,
}

pub const NO_PROFILING: Switch = Switch { flag: "profiling", by_default: true, wanted: false };
/// Why a flag that names a certificate or a key is not set by the fix.
pub const NEEDS_CERTIFICATE: &str = "it needs a certificate or a key that only you can supply";

/// Suites with forward secrecy and authenticated encryption, and all those of TLS 1.3.
pub fn weak_ciphers(suites: &[String]) -> Finding {
    let is_strong = |suite: &&String| {
        (suite.contains("_GCM_") || suite.contains("CHACHA20")) && !suite.starts_with("TLS_RSA_")
    };
    match crate::list(suites.iter().filter(|suite| !is_strong(suite))) {
        _ if suites.is_empty() => Finding::Fail("no list of cipher suites is set".into()),
        weak => fails_if(!weak.is_empty(), format!("it allows {weak}")),
    }
}
