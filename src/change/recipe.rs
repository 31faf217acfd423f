//! The changes bundled in the binary.

use std::path::Path;

use super::file::ChangeFile;
use super::upload::OpenUpload;
use super::{Change, Error, ParameterSource};
use crate::{spelling, yaml};

#[derive(Debug, Clone, Copy)]
pub struct Recipe {
    pub name: &'static str,
    pub text: &'static str,
}

macro_rules! recipes {
    ($($name:literal),*) => {
        &[$(Recipe { name: $name, text: include_str!(concat!("../../recipes/", $name, ".yaml")) }),*]
    };
}

impl Recipe {
    pub const ALL: &[Recipe] = recipes![
        "admission-plugins",
        "audit-logging",
        "cis-control-plane",
        "cronjob-controller-v2",
        "encryption-at-rest",
        "etcd-quota",
        "graceful-shutdown",
        "kubelet-reservations",
        "log-rotation",
        "metrics-bind-address",
        "oidc",
        "structured-authentication",
        "terminated-pod-gc"
    ];

    pub fn named(name: &str) -> Result<Recipe, Error> {
        Self::ALL.iter().find(|recipe| recipe.name == name).copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|recipe| recipe.name).collect();
            Error::Invalid(spelling::unknown("recipe", name, &names))
        })
    }

    pub fn written(self) -> Result<ChangeFile, Error> {
        Ok(yaml::read(self.text)?)
    }

    /// A relative `upload` path is resolved against the working directory.
    pub fn change(self, parameters: &[String], open: OpenUpload) -> Result<Change, Error> {
        Change::read_with_uploads(
            self.text,
            ParameterSource::Pairs(parameters),
            Path::new("."),
            open,
        )
        .map_err(|error| {
            // The lines of a bundled file mean nothing to someone who passed a bad parameter.
            let Error::Yaml(yaml::Error::At { message, .. }) = error else { return error };
            Error::Invalid(format!("{message}\nSee `quorate recipes {}`.", self.name))
        })
    }
}
