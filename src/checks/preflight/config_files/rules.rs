//! What the apiserver demands of each kind of file, beyond the names and types of its fields.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::{Finding, shapes};

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    /// `path` has `/` between its keys.
    fn require(&mut self, holds: bool, path: &str, fault: &str) {
        if !holds {
            self.0.push((path.split('/').map(Into::into).collect(), fault.into()));
        }
    }
}

/// Each entry of a list in `parent`, with its path.
fn entries<'a>(
    parent: &'a Value,
    path: &str,
) -> impl Iterator<Item = (String, &'a Value)> + use<'a> {
    let (path, key) = (path.to_owned(), path.rsplit('/').next().unwrap_or_default());
    let all = parent[key].as_array().into_iter().flatten().enumerate();
    all.map(move |(index, entry)| (format!("{path}/{index}"), entry))
}

fn count(list: &Value) -> usize {
    list.as_array().map_or(0, Vec::len)
}

fn is_set(value: &Value) -> bool {
    !value.is_null() && *value != ""
}

fn is_unique<'a>(seen: &mut Vec<&'a Value>, value: &'a Value) -> bool {
    seen.push(value);
    !seen[..seen.len() - 1].contains(&value)
}

pub fn audit(policy: &Value) -> Vec<Finding> {
    let mut found = Findings::default();
    found.require(count(&policy["rules"]) > 0, "rules", "a policy needs at least one rule");
    for (at, rule) in entries(policy, "rules") {
        found.require(is_set(&rule["level"]), &at, "a rule needs a level");
        let is_mixed = count(&rule["nonResourceURLs"]) > 0
            && count(&rule["resources"]) + count(&rule["namespaces"]) > 0;
        found.require(
            !is_mixed,
            &at,
            "a rule cannot have nonResourceURLs together with resources or namespaces",
        );
        for (at, url) in entries(rule, &format!("{at}/nonResourceURLs")) {
            let url = url.as_str().unwrap_or_default();
            let is_valid =
                url == "*" || url.starts_with('/') && !url.trim_end_matches('*').contains('*');
            found.require(
                is_valid,
                &at,
                "a URL must start with `/`, and may have `*` only at its end",
            );
        }
        for (at, group) in entries(rule, &format!("{at}/resources")) {
            let has_version = group["group"].as_str().is_some_and(|it| it.contains('/'));
            found.require(!has_version, &at, "a group is given without its version");
            let has_resources =
                count(&group["resourceNames"]) == 0 || count(&group["resources"]) > 0;
            found.require(has_resources, &at, "resourceNames need resources");
        }
    }
    found.0
}

pub fn authentication(config: &Value) -> Vec<Finding> {
    let (mut found, mut urls) = (Findings::default(), Vec::new());
    let anonymous = &config["anonymous"];
    let is_sound = anonymous["enabled"] == true || count(&anonymous["conditions"]) == 0;
    found.require(is_sound, "anonymous", "conditions need `enabled: true`");
    for (at, jwt) in entries(config, "jwt") {
        let (issuer, within) = (&jwt["issuer"], |key: &str| format!("{at}/{key}"));
        let url = issuer["url"].as_str().unwrap_or_default();
        let is_plain = url.starts_with("https://") && !url.contains(['?', '#', '@']);
        found.require(
            is_plain,
            &within("issuer/url"),
            "an issuer needs an https URL with no query, fragment or user",
        );
        found.require(
            is_unique(&mut urls, &issuer["url"]),
            &within("issuer/url"),
            "another entry has this issuer",
        );
        let audiences = count(&issuer["audiences"]);
        found.require(audiences > 0, &within("issuer"), "an issuer needs at least one audience");
        let may_match = audiences < 2 || issuer["audienceMatchPolicy"] == "MatchAny";
        found.require(
            may_match,
            &within("issuer/audiences"),
            "several audiences need `audienceMatchPolicy: MatchAny`",
        );
        let authority = issuer["certificateAuthority"].as_str().unwrap_or_default();
        let is_pem = authority.is_empty() || authority.contains("-----BEGIN CERTIFICATE-----");
        found.require(
            is_pem,
            &within("issuer/certificateAuthority"),
            "certificateAuthority takes the certificate itself, in PEM",
        );
        for name in ["username", "groups"] {
            let (mapping, at) =
                (&jwt["claimMappings"][name], within(&format!("claimMappings/{name}")));
            let (claim, expression) = (is_set(&mapping["claim"]), is_set(&mapping["expression"]));
            let has_one = claim != expression || !claim && name == "groups";
            found.require(has_one, &at, &format!("{name} needs one of claim and expression"));
            let fault = format!(
                "{name} needs a prefix with a claim, even an empty one, and none with an expression"
            );
            found.require(!has_one || claim != mapping["prefix"].is_null(), &at, &fault);
        }
    }
    found.0
}

pub fn authorization(config: &Value) -> Vec<Finding> {
    let (mut found, mut names, mut types) = (Findings::default(), Vec::new(), Vec::new());
    found.require(
        count(&config["authorizers"]) > 0,
        "authorizers",
        "it needs at least one authorizer",
    );
    for (at, authorizer) in entries(config, "authorizers") {
        let (kind, name, webhook) =
            (&authorizer["type"], &authorizer["name"], &authorizer["webhook"]);
        found.require(is_set(kind) && is_set(name), &at, "an authorizer needs a type and a name");
        found.require(is_unique(&mut names, name), &at, "another authorizer has this name");
        found.require(
            *kind == "Webhook" || is_unique(&mut types, kind),
            &at,
            "only Webhook may be listed twice",
        );
        found.require(
            (*kind == "Webhook") != webhook.is_null(),
            &at,
            "`webhook` goes with the type Webhook, and with no other",
        );
        let needed = ["timeout", "subjectAccessReviewVersion", "failurePolicy", "connectionInfo"];
        for key in needed.into_iter().filter(|_| !webhook.is_null()) {
            found.require(
                is_set(&webhook[key]),
                &format!("{at}/webhook"),
                &format!("a webhook needs {key}"),
            );
        }
    }
    found.0
}

pub fn admission(config: &Value) -> Vec<Finding> {
    let (mut found, mut names) = (Findings::default(), Vec::new());
    for (at, plugin) in entries(config, "plugins") {
        let (name, own) = (&plugin["name"], &plugin["configuration"]);
        found.require(is_set(name), &at, "a plugin needs a name");
        found.require(
            is_unique(&mut names, name),
            &at,
            "another entry has this name, and only the first is read",
        );
        if own["kind"] == "PodSecurityConfiguration" {
            let mut keys = format!("{at}/configuration").split('/').map(Into::into).collect();
            shapes::POD_SECURITY.check(own, &mut keys, &mut found.0);
        }
    }
    found.0
}

pub fn encryption(config: &Value) -> Vec<Finding> {
    let mut found = Findings::default();
    found.require(
        count(&config["resources"]) > 0,
        "resources",
        "it needs at least one entry under resources",
    );
    for (at, group) in entries(config, "resources") {
        let is_whole = count(&group["resources"]) > 0 && count(&group["providers"]) > 0;
        found.require(is_whole, &at, "an entry needs resources and providers");
        for (at, provider) in entries(group, &format!("{at}/providers")) {
            let kinds = Vec::from_iter(
                provider.as_object().into_iter().flatten().filter(|(_, it)| !it.is_null()),
            );
            found.require(
                kinds.len() == 1,
                &at,
                "each provider is an entry of its own, such as `identity: {}`",
            );
            for (kind, own) in
                kinds.into_iter().filter(|(kind, _)| !matches!(kind.as_str(), "identity" | "kms"))
            {
                let lengths: &[usize] = if kind == "secretbox" { &[32] } else { &[16, 24, 32] };
                found.require(count(&own["keys"]) > 0, &at, "a provider needs at least one key");
                for (at, key) in entries(own, &format!("{at}/{kind}/keys")) {
                    let text = key["secret"].as_str().unwrap_or_default().replace(['\n', '\r'], "");
                    let fits =
                        BASE64_STANDARD.decode(text).is_ok_and(|it| lengths.contains(&it.len()));
                    let fault = format!(
                        "a key needs a name, and a secret of {} bytes in base64",
                        crate::list(lengths)
                    );
                    found.require(fits && is_set(&key["name"]), &at, &fault);
                }
            }
        }
    }
    found.0
}
