//! The changes bundled in the binary.

use super::{Change, Error};
use crate::yaml;

const RECIPES: [(&str, &str); 1] =
    [("cronjob-controller-v2", include_str!("../../recipes/cronjob-controller-v2.yaml"))];

pub fn recipe(name: &str) -> Result<Change, Error> {
    match RECIPES.iter().find(|(known, _)| *known == name) {
        Some((_, text)) => Change::parse(text),
        None => Err(Error::Unknown(yaml::unknown("recipe", name, &RECIPES.map(|(name, _)| name)))),
    }
}
