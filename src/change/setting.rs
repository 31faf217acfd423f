//! The settings of a component that can be read from its files and set by a change.

use std::fmt;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::flags::FEATURE_GATES;
use super::{ConfigField, Error};

/// The desired values of each setting. An empty list means that the setting should be absent.
pub type DesiredSettings = IndexMap<Setting, Vec<String>>;

/// Flags are named without their dashes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Setting {
    Flag(String),
    /// Every occurrence of a flag, in order. It is read like `Flag`, but setting it may drop
    /// accumulated values.
    Repeated(String),
    Gate(String),
    /// One entry of a comma-separated list. Its value is `true` if it is present.
    Member {
        flag: String,
        member: String,
    },
    /// One key of a list of `key=value` entries.
    Key {
        flag: String,
        key: String,
    },
    /// A pod field. Its desired value is JSON text.
    Field(Field),
    /// A field of a file that the component reads.
    Config(ConfigField),
    /// The mode and owner of the file at this path. Its desired value is `Permissions` as JSON.
    Permissions(String),
}

/// A part of the pod other than the command line.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Field {
    Image,
    Env(String),
    /// A volume mount, identified by its path in the container.
    Mount(String),
    Volume(String),
    Request(String),
    Limit(String),
    /// `liveness`, `readiness` or `startup`.
    Probe(String),
    Label(String),
    Annotation(String),
}

impl Setting {
    /// The flag that it is, or is a part of.
    pub fn flag(&self) -> Option<&str> {
        match self {
            Self::Flag(flag)
            | Self::Repeated(flag)
            | Self::Member { flag, .. }
            | Self::Key { flag, .. } => Some(flag),
            Self::Gate(_) => Some(FEATURE_GATES),
            Self::Field(_) | Self::Config(_) | Self::Permissions(_) => None,
        }
    }

    /// For a part of a list, the name of its entry.
    pub fn entry(&self) -> Option<&str> {
        match self {
            Self::Gate(name) | Self::Member { member: name, .. } | Self::Key { key: name, .. } => {
                Some(name)
            }
            _ => None,
        }
    }

    pub fn field(&self) -> Option<&Field> {
        if let Self::Field(field) = self { Some(field) } else { None }
    }

    pub fn config(&self) -> Option<&ConfigField> {
        if let Self::Config(field) = self { Some(field) } else { None }
    }

    /// Whether it is on the command line or in the rest of the pod, and not in another file.
    pub fn is_in_pod(&self) -> bool {
        !matches!(self, Self::Config(_) | Self::Permissions(_))
    }
}

impl Field {
    fn parts(&self) -> (&'static str, &str) {
        match self {
            Self::Image => ("image", ""),
            Self::Env(name) => ("env", name),
            Self::Mount(path) => ("mount", path),
            Self::Volume(name) => ("volume", name),
            Self::Request(name) => ("request", name),
            Self::Limit(name) => ("limit", name),
            Self::Probe(kind) => ("probe", kind),
            Self::Label(key) => ("label", key),
            Self::Annotation(key) => ("annotation", key),
        }
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name) = self.parts();
        match self {
            Self::Image => write!(f, "the image"),
            Self::Request(_) | Self::Limit(_) | Self::Probe(_) => write!(f, "the {name} {kind}"),
            _ => write!(f, "{kind} {name}"),
        }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(name) | Self::Repeated(name) => write!(f, "--{name}"),
            Self::Gate(name) => write!(f, "feature gate {name}"),
            Self::Member { flag, member } => write!(f, "--{flag} member {member}"),
            Self::Key { flag, key } => write!(f, "--{flag} key {key}"),
            Self::Field(field) => field.fmt(f),
            Self::Config(field) => field.fmt(f),
            Self::Permissions(path) => write!(f, "the access to {path}"),
        }
    }
}

/// The form stored in journals and used in digests.
impl From<Setting> for String {
    fn from(setting: Setting) -> String {
        match setting {
            Setting::Flag(name) => format!("--{name}"),
            Setting::Repeated(name) => format!("repeated:{name}"),
            Setting::Gate(name) => format!("gate:{name}"),
            Setting::Member { flag, member } => format!("member:{flag}={member}"),
            Setting::Key { flag, key } => format!("key:{flag}={key}"),
            Setting::Field(field) => format!("{}:{}", field.parts().0, field.parts().1),
            Setting::Config(ConfigField { file, path }) => format!("config:{file}:{path}"),
            Setting::Permissions(path) => format!("permissions:{path}"),
        }
    }
}

impl TryFrom<String> for Setting {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        if let Some(name) = text.strip_prefix("--") {
            return Ok(Self::Flag(name.into()));
        }
        let unknown = || Error::malformed("setting", &text, "its kind is unknown");
        let (kind, name) = text.split_once(':').ok_or_else(unknown)?;
        let pair = || name.split_once('=').map(|(a, b)| (a.into(), b.into())).ok_or_else(unknown);
        let name = name.to_owned();
        Ok(Self::Field(match kind {
            "repeated" => return Ok(Self::Repeated(name)),
            "gate" => return Ok(Self::Gate(name)),
            "member" => return pair().map(|(flag, member)| Self::Member { flag, member }),
            "key" => return pair().map(|(flag, key)| Self::Key { flag, key }),
            "permissions" => return Ok(Self::Permissions(name)),
            "config" => {
                let (file, path) = name.split_once(':').ok_or_else(unknown)?;
                return Ok(Self::Config(ConfigField { file: file.into(), path: path.parse()? }));
            }
            "image" => Field::Image,
            "env" => Field::Env(name),
            "mount" => Field::Mount(name),
            "volume" => Field::Volume(name),
            "request" => Field::Request(name),
            "limit" => Field::Limit(name),
            "probe" => Field::Probe(name),
            "label" => Field::Label(name),
            "annotation" => Field::Annotation(name),
            _ => return Err(unknown()),
        }))
    }
}
