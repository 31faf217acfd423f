//! Reads the version from an image's tag.

use semver::Version;

use crate::change::parse_version;

pub fn version_in_tag(image: &str) -> Option<Version> {
    parse_version(image.split('@').next()?.rsplit('/').next()?.split_once(':')?.1)
}
