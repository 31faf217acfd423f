//! Makes the apiserver call its admission webhooks, using dry-run requests.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::{join_all, try_join_all};
use serde_json::{Value, json};

use super::probe::Failure;
use super::selection::WebhookSelectors;
use super::{Apiserver, CapabilityLoss};
use crate::cluster::api::items;
use crate::protocol::run::baseline::{DryRunRequest, WebhookCheck};

const MAX_REQUESTS: usize = 20;
const FAIL_OPEN_METRIC: &str = "apiserver_admission_webhook_fail_open_count{";

#[derive(PartialEq)]
enum Answer {
    Admitted,
    /// Denied by a webhook.
    Denied,
    /// Rejected by the apiserver itself.
    Rejected,
}

/// An API group, a version, and a resource. Each may be `*`.
type Target<'a> = (&'a str, &'a str, &'a str);

impl WebhookCheck {
    /// Records dry runs that reach the webhooks, with their results. `None` if none gets an answer.
    pub(super) async fn record_baseline(server: Apiserver<'_>) -> Result<Option<Self>, Failure> {
        let mut webhooks = Vec::new();
        for kind in ["mutating", "validating"] {
            let path = format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations");
            let found = server.object(&path).await?;
            webhooks
                .extend(items(&found["items"]).flat_map(|one| items(&one["webhooks"])).cloned());
        }
        let scope = |webhook| Some((target(webhook)?, WebhookSelectors::of(webhook)));
        let scopes: BTreeSet<_> = webhooks.iter().filter_map(scope).collect();
        let drafts = scopes.into_iter().take(MAX_REQUESTS);
        let drafts = drafts.map(async |(target, selection)| {
            let namespace = selection.namespace(server).await?;
            Ok::<_, Failure>(dry_run_request(server, target, &namespace, selection).await)
        });
        let optional = webhooks.iter().filter(|webhook| webhook["failurePolicy"] == "Ignore");
        let mut trial = Self {
            requests: try_join_all(drafts).await?.into_iter().flatten().collect(),
            optional: optional
                .filter_map(|webhook| Some(webhook["name"].as_str()?.into()))
                .collect(),
        };
        let (answers, failed_webhooks) = trial.send(server).await?;
        trial.optional.retain(|name| !failed_webhooks.contains(name));
        let answered = trial.requests.into_iter().zip(answers);
        trial.requests = answered
            .filter_map(|(request, answer)| {
                Some(DryRunRequest { denied: answer.ok()? == Answer::Denied, ..request })
            })
            .collect();
        Ok(Some(trial).filter(|trial| !trial.requests.is_empty()))
    }

    pub(super) async fn verify(&self, server: Apiserver<'_>) -> Result<(), CapabilityLoss> {
        let what = "a webhook does not answer";
        let (answers, failed_webhooks) =
            self.send(server).await.map_err(|why| why.into_loss(what))?;
        for (request, answer) in self.requests.iter().zip(answers) {
            if answer.map_err(|failure| failure.into_loss(what))? == Answer::Admitted
                && request.denied
            {
                let kind = request.object["kind"].as_str().unwrap_or_default();
                return Err(CapabilityLoss::Refused(format!(
                    "it admits a {kind} that a webhook denied before"
                )));
            }
        }
        match failed_webhooks.first() {
            Some(name) => {
                Err(CapabilityLoss::Unanswered(format!("the webhook {name} does not answer")))
            }
            None => Ok(()),
        }
    }

    /// The answer to each request, and the optional webhooks that failed meanwhile.
    async fn send(
        &self,
        server: Apiserver<'_>,
    ) -> Result<(Vec<Result<Answer, Failure>>, Vec<String>), Failure> {
        let counts = async || match self.optional.is_empty() {
            true => Ok(BTreeMap::new()),
            false => server.get("/metrics").await.map(|metrics| fail_open_counts(&metrics.body)),
        };
        let before = counts().await?;
        let send =
            async |request: &DryRunRequest| match server.post(&request.path, &request.object).await
            {
                Ok(_) => Ok(Answer::Admitted),
                Err(Failure::Status(_, message)) if message.contains("denied the request") => {
                    Ok(Answer::Denied)
                }
                Err(Failure::Status(400..429, _)) => Ok(Answer::Rejected),
                Err(failure) => Err(failure),
            };
        let answers = join_all(self.requests.iter().map(send)).await;
        let after = counts().await?;
        let failed = self.optional.iter().filter(|name| after.get(*name) > before.get(*name));
        Ok((answers, failed.cloned().collect()))
    }
}

/// The first resource for whose creation the webhook is called.
pub(super) fn target(webhook: &Value) -> Option<Target<'_>> {
    items(&webhook["rules"]).find_map(|rule| {
        let strings = |key: &str| items(&rule[key]).filter_map(Value::as_str);
        strings("operations").find(|operation| matches!(*operation, "CREATE" | "*"))?;
        let mut resources =
            strings("resources").map(|name| name.strip_suffix("/*").unwrap_or(name));
        let resource = resources.find(|name| !name.contains('/'))?;
        Some(match (strings("apiGroups").next()?, resource) {
            ("" | "*", "*") => ("", "v1", "configmaps"),
            ("" | "*", _) => ("", "v1", resource),
            (group, _) => (group, strings("apiVersions").next()?, resource),
        })
    })
}

/// A dry-run request that creates a minimal object. Even an invalid one reaches the mutating
/// webhooks.
async fn dry_run_request(
    server: Apiserver<'_>,
    (group, version, resource): Target<'_>,
    namespace: &str,
    selection: WebhookSelectors,
) -> Option<DryRunRequest> {
    let api_version = match (group, version) {
        ("", _) => version.to_owned(),
        (_, "*") => {
            let group = server.object(&format!("/apis/{group}")).await.ok()?;
            group["preferredVersion"]["groupVersion"].as_str()?.to_owned()
        }
        _ => format!("{group}/{version}"),
    };
    let root = format!("/{}/{api_version}", if group.is_empty() { "api" } else { "apis" });
    let served = server.object(&root).await.ok()?;
    let found = items(&served["resources"]).find(|served| {
        (resource == "*" || served["name"] == resource)
            && items(&served["verbs"]).any(|verb| verb == "create")
    })?;
    let scope = match found["namespaced"] == true {
        true => format!("/namespaces/{namespace}"),
        false => String::new(),
    };
    let mut object = json!({
        "apiVersion": api_version,
        "kind": found["kind"],
        "metadata": {"name": "quorate-probe", "labels": selection.labels},
    });
    let pod = json!({"containers": [{"name": "probe", "image": "quorate.invalid/probe"}]});
    let labels = json!({"app": "quorate-probe"});
    match found["kind"].as_str() {
        Some("Pod") => object["spec"] = pod,
        Some("Deployment" | "DaemonSet" | "ReplicaSet" | "StatefulSet") => {
            let template = json!({"metadata": {"labels": labels}, "spec": pod});
            object["spec"] = json!({"selector": {"matchLabels": labels}, "template": template});
        }
        _ => {}
    }
    let path = format!("{root}{scope}/{}?dryRun=All", found["name"].as_str()?);
    Some(DryRunRequest { path, object, denied: false })
}

/// How often each webhook has failed open. The metric exists since Kubernetes 1.24.
pub(super) fn fail_open_counts(metrics: &str) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::new();
    for sample in metrics.lines().filter_map(|line| line.strip_prefix(FAIL_OPEN_METRIC)) {
        let name = sample.split_once("name=\"").and_then(|(_, rest)| rest.split('"').next());
        let count = sample.rsplit(' ').next().and_then(|count| count.parse::<f64>().ok());
        if let Some((name, count)) = name.zip(count) {
            *counts.entry(name.to_owned()).or_default() += count as u64;
        }
    }
    counts
}
