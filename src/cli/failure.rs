//! The one place where errors become exit codes.

use std::error::Error;

use serde_json::json;

use super::output::{Exit, Report};
use crate::operations::request::RunError;
use crate::ports::units;
use crate::protocol::records::RecordError;
use crate::protocol::run::event::{Cause, Fault};
use crate::{cause, cluster, host};

/// A command that ended before it had a result.
#[derive(Debug)]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
}

impl Failure {
    pub fn new(exit: Exit, message: impl Into<String>) -> Self {
        Self { exit, message: message.into() }
    }

    pub fn input(error: impl Error + 'static) -> Self {
        Self::new(Exit::Usage, cause::chain(&error))
    }

    pub fn into_report(self) -> Report {
        let Self { exit, message } = self;
        Report::new("Error", json!({}), String::new()).with_error(exit, message)
    }
}

impl From<Fault> for Failure {
    fn from(Fault { cause, message, .. }: Fault) -> Self {
        match cause {
            Cause::Refused | Cause::Cancelled => {
                Self::new(Exit::Refused, message + "\nNothing was changed.")
            }
            Cause::LockBusy => Self::new(Exit::LockBusy, message + "\nNothing was changed."),
            Cause::NothingToDo | Cause::Unhealthy | Cause::GateFailed | Cause::Error => {
                Self::new(Exit::Error, message)
            }
        }
    }
}

impl From<RunError> for Failure {
    fn from(run_error: RunError) -> Self {
        let advice = "The run stopped there, and the lock is kept. Free some disk space, then run `quorate recover`.";
        match run_error {
            RunError::Other(fault) => fault.into(),
            RunError::JournalUnwritable(reason) => {
                Self::new(Exit::NeedsPerson, format!("{reason}\n{advice}"))
            }
        }
    }
}

impl From<host::Error> for Failure {
    fn from(error: host::Error) -> Self {
        Fault::from(error).into()
    }
}

impl From<cluster::Error> for Failure {
    fn from(error: cluster::Error) -> Self {
        Fault::from(error).into()
    }
}

impl From<units::Error> for Failure {
    fn from(error: units::Error) -> Self {
        Fault::from(error).into()
    }
}

impl From<RecordError> for Failure {
    fn from(error: RecordError) -> Self {
        cluster::Error::from(error).into()
    }
}
