//! The settings for backups of etcd, and for their copies off the machine.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::validate;
use crate::yaml;

/// A backup's proof listens on a Unix socket below the directory, and such a path has a limit.
const MAX_DIRECTORY_BYTES: usize = 80;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct BackupSettings {
    directory: Option<PathBuf>,
    keep: Option<usize>,
    pub copy_to: Option<String>,
    keep_copies: Option<usize>,
    recipients: Option<Vec<String>>,
    #[serde(deserialize_with = "yaml::or_default")]
    pub s3: S3Settings,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct S3Settings {
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub credentials: Option<PathBuf>,
    pub ca: Option<PathBuf>,
}

impl BackupSettings {
    pub fn directory(&self, state_dir: &Path) -> PathBuf {
        self.directory.clone().unwrap_or_else(|| state_dir.join("etcd/backups"))
    }

    pub fn keep(&self) -> usize {
        self.keep.unwrap_or(3)
    }

    /// `None` if no copy is ever deleted.
    pub fn keep_copies(&self) -> Option<usize> {
        Some(self.keep_copies.unwrap_or(30)).filter(|count| *count > 0)
    }

    pub fn recipients(&self) -> Result<Vec<Box<dyn age::Recipient>>, String> {
        self.recipients.iter().flatten().map(|text| recipient(text.trim())).collect()
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        validate::require_full_paths("backup.directory", &self.directory)?;
        validate::require_full_paths("backup.s3", self.s3.credentials.iter().chain(&self.s3.ca))?;
        self.recipients()?;
        let is_place = |it: &String| it.starts_with('/') || bucket_and_key(it).is_some();
        let is_server = |url: &String| {
            url.parse::<http::Uri>()
                .is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")))
        };
        if self.keep == Some(0) {
            Err("backup.keep must be at least 1, since the last proven backup is always kept"
                .into())
        } else if self
            .directory
            .as_ref()
            .is_some_and(|it| it.as_os_str().len() > MAX_DIRECTORY_BYTES)
        {
            Err(format!("backup.directory can have at most {MAX_DIRECTORY_BYTES} characters"))
        } else if !self.copy_to.as_ref().is_none_or(is_place) {
            Err("backup.copyTo must be a full path, or s3://BUCKET/PREFIX".into())
        } else if !self.s3.endpoint.as_ref().is_none_or(is_server) {
            Err("backup.s3.endpoint must have the form https://HOST:PORT".into())
        } else {
            Ok(())
        }
    }

    pub(super) fn merge_over(self, base: Self) -> Self {
        Self {
            directory: self.directory.or(base.directory),
            keep: self.keep.or(base.keep),
            copy_to: self.copy_to.or(base.copy_to),
            keep_copies: self.keep_copies.or(base.keep_copies),
            recipients: self.recipients.or(base.recipients),
            s3: S3Settings {
                endpoint: self.s3.endpoint.or(base.s3.endpoint),
                region: self.s3.region.or(base.s3.region),
                credentials: self.s3.credentials.or(base.s3.credentials),
                ca: self.s3.ca.or(base.s3.ca),
            },
        }
    }
}

/// The two parts of `s3://BUCKET/KEY`. The key may be empty.
pub fn bucket_and_key(url: &str) -> Option<(&str, &str)> {
    let rest = url.strip_prefix("s3://")?;
    let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
    let is_name = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
    (!bucket.is_empty() && bucket.chars().all(is_name)).then_some((bucket, key.trim_matches('/')))
}

/// The error never quotes the text, which may be a private key.
#[expect(deprecated, reason = "X25519 is what `age-keygen` makes by default")]
fn recipient(text: &str) -> Result<Box<dyn age::Recipient>, String> {
    if let Ok(recipient) = text.parse::<age::x25519::Recipient>() {
        Ok(Box::new(recipient))
    } else if let Ok(recipient) = text.parse::<age::pq::Recipient>() {
        Ok(Box::new(recipient))
    } else if text.contains("AGE-SECRET-KEY") {
        Err("backup.recipients has a private key; give its public key, from `age-keygen -y`".into())
    } else {
        Err("each of backup.recipients must be a whole public key from age-keygen: age1...".into())
    }
}

#[cfg(test)]
mod tests {
    use crate::profile::config::Fragment;

    #[test]
    fn a_mistaken_setting_is_named_and_a_private_key_is_not_repeated() {
        for (setting, cause) in [
            ("keep: 0", "backup.keep must be at least 1"),
            ("directory: backups", "not a full path"),
            ("copyTo: bucket/prefix", "s3://BUCKET/PREFIX"),
            ("copyTo: 's3:///prefix'", "s3://BUCKET/PREFIX"),
            ("s3: {endpoint: 'minio:9000'}", "https://HOST:PORT"),
            ("recipients: [age1short]", "a whole public key"),
            ("recipients: [AGE-SECRET-KEY-1HIDDEN]", "has a private key"),
        ] {
            let error =
                Fragment::parse(&format!("backup:\n  {setting}\n")).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("HIDDEN"), "{setting}: {error}");
        }
    }
}
