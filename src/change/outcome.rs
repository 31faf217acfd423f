//! What should be seen once every master has the change.

use serde::{Deserialize, Serialize};

use super::{Error, check_name};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "Written")]
pub enum Outcome {
    CronJobSchedules { namespace: String, name: String },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Written {
    CronJobSchedules(String),
}

impl TryFrom<Written> for Outcome {
    type Error = Error;

    fn try_from(Written::CronJobSchedules(text): Written) -> Result<Self, Error> {
        let (namespace, name) = text
            .split_once('/')
            .ok_or_else(|| Error::malformed("CronJob", &text, "write NAMESPACE/NAME"))?;
        check_name("namespace", namespace)?;
        check_name("CronJob name", name)?;
        Ok(Self::CronJobSchedules { namespace: namespace.into(), name: name.into() })
    }
}

impl From<Outcome> for Written {
    fn from(Outcome::CronJobSchedules { namespace, name }: Outcome) -> Self {
        Self::CronJobSchedules(format!("{namespace}/{name}"))
    }
}
