//! The settings for a load balancer in front of the apiservers.

use serde::Deserialize;

use super::validate;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Balancer {
    /// Where clients reach the cluster, if no kubeconfig on the master says so.
    pub endpoint: Option<String>,
    pub take_out: Option<Vec<String>>,
    pub put_back: Option<Vec<String>>,
}

impl Balancer {
    pub(super) fn validate(&self) -> Result<(), String> {
        validate::require_command("balancer.takeOut", self.take_out.as_ref())?;
        validate::require_command("balancer.putBack", self.put_back.as_ref())?;
        let is_server = |url: &String| {
            url.parse::<http::Uri>()
                .is_ok_and(|url| url.scheme_str() == Some("https") && url.path() == "/")
        };
        if !self.endpoint.as_ref().is_none_or(is_server) {
            return Err("balancer.endpoint must have the form https://HOST:PORT".into());
        }
        match self.take_out.is_some() == self.put_back.is_some() {
            true => Ok(()),
            false => {
                Err("balancer.takeOut and balancer.putBack must be set together, in one file"
                    .into())
            }
        }
    }

    pub(super) fn merge_over(self, base: Self) -> Self {
        Self {
            endpoint: self.endpoint.or(base.endpoint),
            take_out: self.take_out.or(base.take_out),
            put_back: self.put_back.or(base.put_back),
        }
    }
}
