//! The namespace and labels that an object needs to match a webhook's selectors.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Expression, Selector};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::Value;

use super::Apiserver;
use super::probe::Failure;
use crate::cluster::api::items;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WebhookSelectors {
    /// The namespace selector, in the syntax of a `labelSelector` query.
    pub namespaces: String,
    pub labels: BTreeMap<String, String>,
}

impl WebhookSelectors {
    pub fn of(webhook: &Value) -> Self {
        let selector = |field: &str| {
            let written = LabelSelector::deserialize(&webhook[field]).unwrap_or_default();
            Selector::try_from(written).unwrap_or_default()
        };
        let label = |expression| match expression {
            Expression::Equal(key, value) => Some((key, value)),
            Expression::In(key, mut values) => Some((key, values.pop_first()?)),
            Expression::Exists(key) => Some((key, String::new())),
            Expression::NotEqual(..) | Expression::NotIn(..) | Expression::DoesNotExist(_) => None,
        };
        Self {
            namespaces: selector("namespaceSelector").to_string(),
            labels: selector("objectSelector").into_iter().filter_map(label).collect(),
        }
    }

    /// A namespace that matches. Prefers `default`, since another may have a quota or a policy that
    /// rejects the request before the webhook is called.
    pub async fn namespace(&self, server: Apiserver<'_>) -> Result<String, Failure> {
        let selector = utf8_percent_encode(&self.namespaces, NON_ALPHANUMERIC);
        for field in ["metadata.name%3Ddefault", "status.phase%3DActive"] {
            let path = format!(
                "/api/v1/namespaces?labelSelector={selector}&fieldSelector={field}&limit=1"
            );
            let found = match server.object(&path).await {
                // quorate's own account may lack the right to list namespaces.
                Err(Failure::Status(403, _)) => break,
                found => found?,
            };
            if let Some(name) =
                items(&found["items"]).find_map(|one| one["metadata"]["name"].as_str())
            {
                return Ok(name.into());
            }
        }
        Ok("default".into())
    }
}
