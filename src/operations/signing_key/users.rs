//! What may still hold a token that an old key signed.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use serde_json::Value;

use super::pem::key_id_of;
use super::{key_files, present_key_path};
use crate::cause;
use crate::cluster::api::items;
use crate::observe::master::Master;
use crate::observe::masters;
use crate::protocol::rollout::Procedure;

const SECRETS: &str = "/api/v1/secrets?fieldSelector=type%3Dkubernetes.io%2Fservice-account-token";
const PODS: &str = "/api/v1/pods?fieldSelector=status.phase!%3DSucceeded,status.phase!%3DFailed";
const STALE_USES: &str = "serviceaccount_stale_tokens_total ";
/// The kubelet renews a token after four fifths of its life, or after this long.
const LONGEST_RENEWAL: SignedDuration = SignedDuration::from_hours(24);
/// The kubelet looks at each pod's volumes every minute or two, and clients reread each minute.
const RENEWAL_LAG: SignedDuration = SignedDuration::from_mins(3);

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct OldKeyUsers {
    /// As `NAMESPACE/NAME`. Nothing renews these.
    pub secrets: Vec<String>,
    /// The pods whose kubelet may not have renewed their token yet.
    pub pods: Vec<String>,
    /// When the last of those will have a new one.
    pub pods_renewed_by: Option<Timestamp>,
    /// Requests, since each apiserver started, by clients that do not reread their token.
    pub stale_token_requests: u64,
}

impl OldKeyUsers {
    pub async fn find(master: &Master) -> Result<Self, String> {
        let (kept, node) = (key_files(master)?.kept_ids()?, master.node().await);
        let (api, mut users) = (node.api.clone()?, Self::default());
        let mut filled = BTreeMap::new();
        let visit = |secret: Value| {
            let writes = items(&secret["metadata"]["managedFields"]);
            let times = writes.filter_map(|it| it["time"].as_str()?.parse::<Timestamp>().ok());
            filled.extend(times.max().map(|at| (name(&secret), at)));
            let token = secret["data"]["token"].as_str().map(|it| BASE64_STANDARD.decode(it));
            let Some(token) = token.and_then(Result::ok).filter(|it| !it.is_empty()) else {
                return;
            };
            let id = key_id_of(&String::from_utf8_lossy(&token));
            users.secrets.extend(id.is_none_or(|id| !kept.contains(&id)).then(|| name(&secret)));
        };
        api.for_each_item(SECRETS, visit).await.map_err(|error| cause::chain(&error))?;

        let switched = last_signed_with_old_key(master).await?;
        let visit = |pod: Value| {
            let at = renewed_by(&pod, switched).max(remounted_by(&pod, &filled));
            if let Some(at) = at.filter(|at| *at > master.env.now()) {
                users.pods.push(name(&pod));
                users.pods_renewed_by = users.pods_renewed_by.max(Some(at));
            }
        };
        api.for_each_item(PODS, visit).await.map_err(|error| cause::chain(&error))?;

        let peers = masters::find(&node).await?.peers;
        for server in peers.iter().map(|it| node.apiserver_at(it.address)).chain([node.apiserver()])
        {
            let lines = api.metric_lines(server, STALE_USES).await;
            let lines = lines.map_err(|why| format!("the apiserver at {server}: {why}"))?;
            let counts =
                lines.iter().filter_map(|it| it.strip_prefix(STALE_USES)?.parse::<f64>().ok());
            users.stale_token_requests += counts.sum::<f64>() as u64;
        }
        Ok(users)
    }

    pub fn is_empty(&self) -> bool {
        self.secrets.is_empty() && self.pods.is_empty() && self.stale_token_requests == 0
    }
}

/// The end of the last rotation, or a later replacement of this master's file by hand.
async fn last_signed_with_old_key(master: &Master) -> Result<Timestamp, String> {
    let (path, state) = (present_key_path(master)?, master.cluster_state().await);
    let file = master.env.fs.metadata(&path).map_err(|it| format!("{}: {it}", path.display()))?;
    let rollouts = state.map_err(|error| cause::chain(&error))?.rollouts.recent.into_iter();
    let rotations =
        rollouts.filter(|it| it.procedure == Some(Procedure::RotateSigningKey) && it.has_touched());
    Ok(rotations.filter_map(|it| it.ended_at).fold(file.modified, Timestamp::max))
}

/// When every token of a pod is sure to be from after `switched`. `None` if they always were.
fn renewed_by(pod: &Value, switched: Timestamp) -> Option<Timestamp> {
    let started: Timestamp = pod["status"]["startTime"].as_str()?.parse().ok()?;
    let sources = items(&pod["spec"]["volumes"]).flat_map(|it| items(&it["projected"]["sources"]));
    let tokens = sources.filter_map(|source| source.get("serviceAccountToken"));
    let life = tokens.map(|it| it["expirationSeconds"].as_i64().unwrap_or(3600)).max()?;
    let renewal = SignedDuration::from_secs(life / 5 * 4).min(LONGEST_RENEWAL);
    (started <= switched).then(|| switched + renewal + RENEWAL_LAG)
}

/// When a pod is sure to see each token Secret that was `filled` again after it had started.
fn remounted_by(pod: &Value, filled: &BTreeMap<String, Timestamp>) -> Option<Timestamp> {
    let started: Timestamp = pod["status"]["startTime"].as_str()?.parse().ok()?;
    let namespace = pod["metadata"]["namespace"].as_str()?;
    let names = items(&pod["spec"]["volumes"]).filter_map(|it| it["secret"]["secretName"].as_str());
    let last = names.filter_map(|name| filled.get(&format!("{namespace}/{name}"))).max()?;
    (started < *last).then(|| *last + RENEWAL_LAG)
}

fn name(object: &Value) -> String {
    let part = |key| object["metadata"][key].as_str().unwrap_or_default();
    format!("{}/{}", part("namespace"), part("name"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_from_before_the_switch_counts_until_its_longest_token_is_renewed() {
        let switched: Timestamp = "2027-01-01T12:00:00Z".parse().unwrap();
        let minutes = |started: &str, lives: &[i64]| {
            let token = |life| json!({"serviceAccountToken": {"expirationSeconds": life}});
            let sources = Vec::from_iter(lives.iter().map(token).chain([json!({"configMap": {}})]));
            let pod = json!({
                "spec": {"volumes": [{"projected": {"sources": sources}}]},
                "status": {"startTime": format!("2027-01-01T{started}:00Z")},
            });
            renewed_by(&pod, switched).map(|at| at.duration_since(switched).as_mins())
        };
        assert_eq!(minutes("11:59", &[600, 3607]), Some(51));
        assert_eq!(minutes("11:59", &[3600 * 24 * 365]), Some(24 * 60 + 3));
        assert_eq!([minutes("12:01", &[3607]), minutes("11:59", &[])], [None; 2]);
    }

    #[test]
    fn a_pod_counts_until_its_kubelet_has_mounted_a_refilled_secret() {
        let at = |time: &str| format!("2027-01-01T{time}:00Z").parse::<Timestamp>().unwrap();
        let remounted = |namespace: &str, started| {
            let pod = json!({
                "metadata": {"namespace": namespace},
                "spec": {"volumes": [{"secret": {"secretName": "token"}}]},
                "status": {"startTime": at(started)},
            });
            remounted_by(&pod, &[("a/token".into(), at("12:00"))].into())
        };
        assert_eq!(remounted("a", "11:00"), Some(at("12:03")));
        assert_eq!([remounted("a", "12:01"), remounted("b", "11:00")], [None; 2]);
    }
}
