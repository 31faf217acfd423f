//! Checks that the service-account tokens that pods hold would still be valid.

use std::collections::BTreeSet;

use x509_parser::pem::Pem;

use super::Transition;
use super::config::Config;
use crate::change::Guard;
use crate::checks::{Check, Verdict};
use crate::list;

const ISSUER: &str = "service-account-issuer";
const AUDIENCES: &str = "api-audiences";
const KEYS: &str = "service-account-key-file";
const SIGNING_KEY: &str = "service-account-signing-key-file";

const NEW_ISSUER_ADVICE: &str = "From 1.22 on, first add the new issuer beside the old one on every master, with \
    --add-member service-account-issuer=NEW. Then put it first, with `flags.repeat` in a change file.";

/// The first minor version of Kubernetes that accepts more than one issuer.
pub const MULTIPLE_ISSUERS_SINCE: u64 = 22;

pub struct Peer<'a> {
    pub name: String,
    pub config: Config<'a>,
    /// It has just been changed, and its mirror pod may not show that yet.
    pub may_lag: bool,
}

pub fn is_token_flag(name: &str) -> bool {
    [ISSUER, AUDIENCES, KEYS, SIGNING_KEY].contains(&name)
}

pub fn check_invalidated_tokens(change: &Transition) -> Vec<Check> {
    let check =
        check_issuers(change).or_else(|| check_audiences(change)).or_else(|| check_keys(change));
    Vec::from_iter(check)
}

pub fn changes_issuers(before: &Config, after: &Config) -> bool {
    before.list(ISSUER) != after.list(ISSUER)
}

/// Refuses an additional issuer, for an old apiserver that obeys only the last one.
pub fn check_single_issuer(before: &Config, after: &Config) -> Option<Check> {
    (after.list(ISSUER).len() > before.list(ISSUER).len().max(1)).then(|| {
        let summary = format!(
            "before 1.{MULTIPLE_ISSUERS_SINCE}, an apiserver obeys only the last --{ISSUER}"
        );
        Check::new(Guard::Tokens, Verdict::Fail, summary)
            .next("Upgrade first, or replace the issuer with --accept tokens and restart the pods.")
    })
}

/// The first issuer signs, and all are accepted.
fn check_issuers(change: &Transition) -> Option<Check> {
    let (mut in_use, kept) = (change.before.list(ISSUER), change.after.list(ISSUER));
    if change.reverts_last_signer {
        in_use.truncate(1);
    }
    let gone = in_use.iter().position(|issuer| !kept.contains(issuer))?;
    let summary =
        format!("every service-account token issued by {} would become invalid", in_use[gone]);
    Some(Check::guard(Guard::Tokens, summary).next(match gone {
        0 => NEW_ISSUER_ADVICE,
        _ => "Pods renew their tokens within an hour, but a token that was copied elsewhere is not renewed.",
    }))
}

/// A token is issued for all of the apiserver's audiences, and is valid while one of them remains.
fn check_audiences(&Transition { before, after, .. }: &Transition) -> Option<Check> {
    fn of<'a>(config: &'a Config) -> Vec<&'a str> {
        let named = Some(config.list(AUDIENCES)).filter(|named| !named.is_empty());
        named.unwrap_or_else(|| config.list(ISSUER))
    }
    let (old, new) = (of(before), of(after));
    // Tokens issued before the other audiences were added have only the first.
    let first = old.first().filter(|first| !new.contains(first))?;
    let summary = format!("service-account tokens for the audience {first} would become invalid");
    Some(Check::guard(Guard::Tokens, summary).next(format!("Keep {first} in {AUDIENCES}.")))
}

fn check_keys(change: &Transition) -> Option<Check> {
    let Transition { before, after, reverts_last_signer, .. } = *change;
    let (old, new) = (key_blocks(before), key_blocks(after));
    // A file's only key may be rewritten in another encoding. That key signs, so verification after
    // the restart has a token to test it with. It has none for any other key.
    let rewritten = old.len() == 1 && !new.is_empty() && before.list(KEYS) == after.list(KEYS);
    let signed_nothing = reverts_last_signer
        && before.file(SIGNING_KEY) == after.file(SIGNING_KEY)
        && new.is_subset(&old)
        && !new.is_empty();
    (!old.is_subset(&new) && !rewritten && !signed_nothing).then(|| {
        let files = list(before.list(KEYS));
        let summary =
            format!("service-account tokens signed with a key in {files} would become invalid");
        Check::guard(Guard::Tokens, summary)
            .next(format!("Add the new key beside the old one, with --add-member {KEYS}=FILE."))
    })
}

fn key_blocks(config: &Config) -> BTreeSet<Vec<u8>> {
    let blocks = |pem: Vec<u8>| {
        Vec::from_iter(Pem::iter_from_buffer(&pem).map_while(Result::ok).map(|pem| pem.contents))
    };
    config.list(KEYS).into_iter().filter_map(&*config.files).flat_map(blocks).collect()
}

/// The issuer that would begin to sign, while the old one is still accepted.
pub fn new_issuer(before: &Config, after: &Config) -> Option<String> {
    let (old, new) = (before.list(ISSUER), after.list(ISSUER));
    let (was, is) = old.first().zip(new.first())?;
    (was != is && new.contains(was)).then(|| is.to_string())
}

/// Every peer must accept the new issuer, because a pod gets its token from one apiserver and
/// presents it to any.
pub fn check_peers_accept_issuer(issuer: &str, peers: &Result<Vec<Peer>, String>) -> Option<Check> {
    let refusal = |who: String| {
        let summary = format!("{who} would reject the tokens that {issuer} issues here");
        Check::guard(Guard::Tokens, summary).next(NEW_ISSUER_ADVICE)
    };
    let unknown = |check| Check { verdict: Verdict::Unknown, ..check };
    let peers = match peers {
        Ok(peers) => peers,
        Err(reason) => {
            return Some(unknown(refusal("other masters".into()).evidence([reason.clone()])));
        }
    };
    let lacking: Vec<_> =
        peers.iter().filter(|p| !p.config.list(ISSUER).contains(&issuer)).collect();
    let check = refusal(list(lacking.iter().map(|peer| &peer.name)));
    match lacking[..] {
        [] => None,
        _ if lacking.iter().all(|peer| peer.may_lag) => Some(unknown(check)),
        _ => Some(check),
    }
}
