//! This master's part in the exchange of secret files, with which a rollout's first review begins.

use std::collections::BTreeMap;
use std::path::Path;

use age::pq::Identity;
use tokio::time::{Instant, sleep};

use super::{POLL_INTERVAL, RolloutWorker};
use crate::change::{SecretOrigin, SharedSecret};
use crate::host::files;
use crate::list;
use crate::operations::{procedure, secret_files};
use crate::protocol::rollout::NodePhase;
use crate::protocol::run::event::Fault;
use crate::protocol::seal::Key;
use crate::protocol::secret_exchange::{Exchange, Files, MAX_SECRET_BYTES, OFFERS, Offer};

pub(super) fn keyed_hash(key: &Key, content: &[u8]) -> String {
    key.keyed_hash(&crate::sha256(content.trim_ascii()))
}

impl RolloutWorker {
    pub(super) async fn shared_secrets(&self) -> Result<Vec<SharedSecret>, Fault> {
        match &self.rollout.procedure {
            _ if self.master.profile().etcd_only => Ok(Vec::new()),
            Some(it) => procedure::shared_secrets(&self.master, it),
            None => Ok(self.set().await?.shared_secrets()),
        }
    }

    /// Returns once every master has every secret, with a line for each file that is new here.
    pub(super) async fn exchange_secrets(&self) -> Result<String, Fault> {
        let wanted = self.shared_secrets().await?;
        if wanted.is_empty() || self.rollout.pass > 0 {
            return Ok(String::new());
        }
        let (mut held, mut lines) = self.own_secrets(&wanted)?;
        // It is never stored, and wipes its memory when this function returns.
        let identity = Identity::generate();
        let (store, began) = (self.master.state_store().await?, Instant::now());
        let (id, payload) = (&self.rollout.id, format!("{OFFERS}{}", self.node()));
        let (mut own, mut published) = (Offer::default(), None);
        loop {
            own.round = self.assignment.round;
            own.has =
                held.iter().map(|(path, it)| (path.clone(), keyed_hash(&store.key, it))).collect();
            let lacks = wanted.iter().any(|it| !held.contains_key(&it.path));
            own.recipient = lacks.then(|| identity.to_public().to_string());
            if published.as_ref() != Some(&own) {
                self.retry_while_unavailable(async || store.put_payload(id, &payload, &own).await)
                    .await?;
                published = Some(own.clone());
            }
            let offers = self.retry_while_unavailable(async || store.payloads(id).await).await?;
            let offers = offers.all(OFFERS);
            let late = match self.exchange(&offers) {
                Ok(exchange) => {
                    for secret in &wanted {
                        self.require_no_conflict(&exchange, &secret.path)?;
                    }
                    own.sent =
                        exchange.to_send((self.node(), &own), &held).map_err(Fault::refusal)?;
                    let is_over = wanted.iter().all(|it| exchange.all_have(&it.path));
                    if is_over && published.as_ref() == Some(&own) {
                        return Ok(lines);
                    }
                    for secret in &wanted {
                        if !held.contains_key(&secret.path)
                            && let Some(content) = self.obtain(&exchange, &identity, secret).await?
                        {
                            lines += &self.keep(secret, &content)?;
                            held.insert(secret.path.clone(), content);
                        }
                    }
                    let lacking = exchange.0.iter().filter(|(_, it)| it.recipient.is_some());
                    list(lacking.map(|(node, _)| node))
                }
                Err(silent) => silent,
            };
            if self.has_another_failed() {
                return Err(Fault::refusal("the secrets were not exchanged"));
            } else if began.elapsed() >= self.master.settings.timeouts.verify {
                return Err(Fault::refusal(format!(
                    "the exchange of secrets still waits for {late}"
                )));
            }
            sleep(POLL_INTERVAL / 4).await;
        }
    }

    /// The secrets that this master has, or can take from its own encryption file.
    fn own_secrets(&self, wanted: &[SharedSecret]) -> Result<(Files, String), Fault> {
        let (mut held, mut lines) = (Files::new(), String::new());
        for secret in wanted {
            let (on_disk, in_use) =
                secret_files::read(&self.master, secret).map_err(Fault::refusal)?;
            if let (None, Some(content)) = (&on_disk, &in_use) {
                lines += &self.keep(secret, content)?;
            } else if secret.origin == SecretOrigin::SigningKey
                && let Ok(file) = self.master.env.fs.metadata(&secret.path)
            {
                let (path, at) = (secret.path.display(), file.modified.strftime("%F"));
                lines +=
                    &format!("use the new key {path}, which an earlier attempt made on {at}\n");
            }
            held.extend(on_disk.or(in_use).map(|content| (secret.path.clone(), content)));
        }
        if held.values().map(Vec::len).sum::<usize>() > MAX_SECRET_BYTES {
            let limit = MAX_SECRET_BYTES >> 10;
            return Err(Fault::refusal(format!(
                "the files to distribute are over the limit of {limit} KiB"
            )));
        }
        Ok((held, lines))
    }

    /// The error names the masters that have made no offer yet.
    fn exchange<'a>(&'a self, offers: &'a BTreeMap<String, Offer>) -> Result<Exchange<'a>, String> {
        let (mut present, mut silent) = (Vec::new(), Vec::new());
        for node in self.rollout.masters().map(|status| status.node.as_str()) {
            match offers.get(&format!("{OFFERS}{node}")) {
                Some(offer) if offer.round == self.assignment.round => present.push((node, offer)),
                _ => silent.push(node),
            }
        }
        if silent.is_empty() { Ok(Exchange(present)) } else { Err(list(silent)) }
    }

    fn require_no_conflict(&self, exchange: &Exchange, path: &Path) -> Result<(), Fault> {
        exchange.conflict(path).map_or(Ok(()), |[one, other]| {
            Err(Fault::refusal(format!(
                "{} is not the same on {one} and {other}\n\
                 Move the wrong one away, and that master gets the other.",
                path.display()
            )))
        })
    }

    /// Only the first master makes a secret, so that there are never two.
    async fn obtain(
        &self,
        exchange: &Exchange<'_>,
        identity: &Identity,
        secret: &SharedSecret,
    ) -> Result<Option<Vec<u8>>, Fault> {
        let is_first = exchange.0.first().is_some_and(|(node, _)| *node == self.node());
        match (exchange.sender(&secret.path), &secret.origin) {
            (Some(_), _) => Ok(exchange.receive(identity, &secret.path)),
            (None, SecretOrigin::Nowhere) => Err(Fault::refusal(format!(
                "no master has {}\nPut it on any one of them.",
                secret.path.display()
            ))),
            (None, SecretOrigin::EncryptionKey(key)) => {
                Err(Fault::refusal(format!("no master's encryption file has the key {key}")))
            }
            (None, SecretOrigin::Random) => Ok(is_first.then(secret_files::random_key)),
            (None, SecretOrigin::SigningKey) if is_first => {
                secret_files::signing_key(&self.master).await.map(Some).map_err(Fault::refusal)
            }
            (None, SecretOrigin::SigningKey) => Ok(None),
        }
    }

    /// A secret is on disk before its offer says so. A dry run keeps it in memory.
    fn keep(&self, secret: &SharedSecret, content: &[u8]) -> Result<String, Fault> {
        let (fs, path) = (self.master.env.fs, &secret.path);
        if self.rollout.options.dry_run {
            self.unwritten_secrets.borrow_mut().insert(path.clone(), content.into());
        } else {
            path.parent().map_or(Ok(()), |folder| files::create_directory(fs, folder, 0o700))?;
            files::create(fs, path, content, 0o600)?;
        }
        let what = match secret.origin {
            SecretOrigin::Nowhere => "a copy from another master",
            SecretOrigin::EncryptionKey(_) => "a copy of a key in the encryption file",
            SecretOrigin::Random | SecretOrigin::SigningKey => {
                "a new key, the same on every master"
            }
        };
        Ok(format!("create secret file {} ({what})\n", path.display()))
    }

    fn has_another_failed(&self) -> bool {
        let rollout = self.latest_rollout().filter(|it| it.round == self.assignment.round);
        rollout.is_some_and(|it| it.masters().any(|status| status.phase == NodePhase::Failed))
    }
}
