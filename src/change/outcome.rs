//! The outcomes in `verify`, which are checked once every master has the change.

use super::file::OutcomeFile;
use super::{Error, rules};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    CronJobSchedules { namespace: String, name: String },
    HttpAnswers(String),
    FileAppears(String),
}

impl TryFrom<&OutcomeFile> for Outcome {
    type Error = Error;

    fn try_from(file: &OutcomeFile) -> Result<Self, Error> {
        let text = match file {
            OutcomeFile::CronJobSchedules(text) => text,
            OutcomeFile::HttpAnswers(url) => return rules::URL.check(url).map(Self::HttpAnswers),
            OutcomeFile::FileAppears(path) => return rules::path(path).map(Self::FileAppears),
        };
        let (namespace, name) = text
            .split_once('/')
            .ok_or_else(|| Error::malformed("CronJob", text, "write NAMESPACE/NAME"))?;
        rules::name("namespace", namespace)?;
        rules::name("CronJob name", name)?;
        Ok(Self::CronJobSchedules { namespace: namespace.into(), name: name.into() })
    }
}
