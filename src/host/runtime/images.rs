//! The runtime's images.

use std::time::Duration;

use super::credentials::{self, Login};
use super::{Named, TIMEOUT, call, wrapper};
use crate::ports::Env;

wrapper!(StatusRequest, Named);
wrapper!(StatusReply, Image);

#[derive(Clone, prost::Message)]
pub(super) struct Image {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, repeated, tag = "2")]
    pub tags: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    pub digests: Vec<String>,
}

#[derive(Clone, prost::Message)]
struct PullRequest {
    #[prost(message, tag = "1")]
    image: Option<Named>,
    #[prost(message, tag = "2")]
    auth: Option<Auth>,
}

#[derive(Clone, prost::Message)]
struct Auth {
    #[prost(string, tag = "1")]
    username: String,
    #[prost(string, tag = "2")]
    password: String,
}

pub async fn has_image(env: Env, image: &str) -> Result<bool, String> {
    Ok(find(env, image).await?.is_some())
}

/// Pulls as the kubelet would, trying each of its logins for that registry in turn.
pub async fn pull(env: Env, image: &str, deadline: Duration) -> Result<(), String> {
    let (logins, mut reasons) = credentials::for_image(env, image).await;
    let auth = |Login { username, password }| Some(Auth { username, password });
    let mut tries: Vec<_> = logins.into_iter().map(auth).collect();
    if tries.is_empty() {
        tries.push(None);
        reasons.push("the kubelet has no login for this registry".into());
    }
    for auth in tries {
        let request = PullRequest { image: Some(Named { name: image.into() }), auth };
        match call::<_, Named>(env, "ImageService/PullImage", request, deadline).await {
            Ok(_) => return Ok(()),
            Err(reason) => reasons.insert(0, reason),
        }
    }
    Err(reasons.join("\n"))
}

pub(super) async fn find(env: Env, image: &str) -> Result<Option<Image>, String> {
    let request = StatusRequest { inner: Some(Named { name: image.into() }) };
    Ok(call::<_, StatusReply>(env, "ImageService/ImageStatus", request, TIMEOUT).await?.inner)
}
