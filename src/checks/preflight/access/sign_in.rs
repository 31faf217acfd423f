//! Refuses to remove an authentication method that quorate has no credentials for. Verification
//! after the restart would not notice that it is gone.

use std::collections::BTreeSet;

use super::Transition;
use super::config::Config;
use crate::change::Guard;
use crate::checks::Check;
use crate::cluster::api::items;

pub fn check_removed_methods(
    &Transition { before, after, reverts, .. }: &Transition,
) -> Vec<Check> {
    let gone = &sign_in_methods(before) - &sign_in_methods(after);
    let refusal = |way| {
        Check::guard(Guard::SignIn, format!("nobody could sign in with {way} any more"))
            .next("Give those who use it other credentials first.")
    };
    gone.into_iter().filter(|_| !reverts).map(refusal).collect()
}

fn sign_in_methods(config: &Config) -> BTreeSet<String> {
    let document = config.document("authentication-config").unwrap_or_default();
    let issuers = items(&document["jwt"]).filter_map(|entry| entry["issuer"]["url"].as_str());
    let issuers = issuers.chain(config.value("oidc-issuer-url"));
    let mut ways: BTreeSet<_> = issuers.map(|issuer| format!("a token from {issuer}")).collect();
    for (is_on, way) in [
        (config.value("token-auth-file").is_some(), "a token from --token-auth-file"),
        (config.value("authentication-token-webhook-config-file").is_some(), "the token webhook"),
        (config.is_on("enable-bootstrap-token-auth", false), "a bootstrap token, as new nodes do,"),
    ] {
        ways.extend(is_on.then(|| way.into()));
    }
    ways
}
