//! What the controls are judged from on one host.

use std::path::PathBuf;

use serde_json::Value;

use crate::change::Component::{self, Apiserver};
use crate::change::file::{ChangeFile, EditFile};
use crate::change::{Change, Flags};
use crate::cluster::http::REQUEST_TIMEOUT;
use crate::host::eviction;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::plan::desired::DesiredState;
use crate::plan::{self, Facts, read_text};
use crate::profile::Profile;
use crate::protocol::run::event::Fault;
use crate::{cause, targets, yaml};

/// What verifiers outside the cluster fetch, in order to trust its service-account tokens.
const ISSUER_PATHS: [&str; 2] = ["/.well-known/openid-configuration", "/openid/v1/jwks"];

pub struct Host {
    pub facts: Facts,
    pub profile: Profile,
    pub desired: DesiredState,
    /// The running kubelet's `/configz`.
    pub kubelet: Result<Value, String>,
    /// Those of `ISSUER_PATHS` that the apiserver serves with no credentials.
    pub public_paths: Vec<&'static str>,
    /// In bytes, what the audit log can take before the kubelet evicts pods.
    pub room_for_logs: u64,
}

impl Host {
    pub async fn read(master: &Master) -> Result<Self, Fault> {
        let node = master.node().await;
        let mut host = Self {
            facts: targets::facts(master).await?,
            profile: master.profile().clone(),
            desired: master.desired_for(&[], false).await?,
            kubelet: node
                .kubelet_config()
                .await
                .map_err(|why| format!("its /configz cannot be read: {why}")),
            public_paths: public_paths(&node).await,
            room_for_logs: 0,
        };
        let log = host.path(Apiserver, "audit-log-path").unwrap_or("/var/log/kubernetes".into());
        let [free, size] = eviction::space(master.env.fs, &log).unwrap_or_default();
        host.room_for_logs = free.saturating_sub(eviction::threshold(master.env, &log, size));
        Ok(host)
    }

    /// The flags of the component's newest process.
    pub fn flags(&self, component: Component) -> Result<Flags, String> {
        let own = self.facts.running.iter().filter(|process| process.component == component);
        let process =
            own.min_by_key(|process| process.age).ok_or(format!("{component} is not running"))?;
        Ok(Flags::parse(&targets::effective_arguments(
            component,
            &process.args,
            &process.environment,
        )))
    }

    /// The host path of what a flag of the running process names.
    pub fn path(&self, component: Component, flag: &str) -> Option<PathBuf> {
        let flags = self.flags(component).ok()?;
        let named = flags.last(flag).filter(|path| path.starts_with('/'))?;
        match self.facts.kubelet_pods.iter().find_map(|pod| Some((pod, pod.container(component)?)))
        {
            Some((pod, container)) => pod.host_path(container, named),
            None => Some(named.into()),
        }
    }

    pub fn text(&self, component: Component, flag: &str) -> Option<String> {
        read_text(&*self.facts.disk, &self.path(component, flag)?).ok()?
    }

    /// `None` if the flag is not set. The error says that its file cannot be read.
    pub fn document(&self, component: Component, flag: &str) -> Option<Result<Value, String>> {
        self.flags(component).ok()?.last(flag).filter(|path| !path.is_empty())?;
        let document = self.text(component, flag).and_then(|text| yaml::read(&text).ok());
        Some(document.ok_or(format!("the file that --{flag} names cannot be read")))
    }

    /// Plans the edits on this host, so that only a fix which quorate would make is offered.
    pub fn try_out(&self, edits: Vec<EditFile>) -> Result<Vec<EditFile>, String> {
        let required = edits.iter().map(|edit| EditFile { if_present: false, ..edit.clone() });
        let file = ChangeFile {
            name: "a-cis-fix".into(),
            edits: required.collect(),
            ..ChangeFile::default()
        };
        let change = Change::try_from(file).map_err(|error| cause::chain(&error))?;
        let plan = plan::update(&change.into(), &self.desired, &self.profile, &self.facts);
        let first_line = |text: String| text.lines().next().unwrap_or_default().to_owned();
        plan.map(|_| edits).map_err(|error| first_line(cause::chain(&error)))
    }

    pub fn apiserver_has(&self, flag: &str) -> bool {
        self.flags(Apiserver).is_ok_and(|flags| flags.last(flag).is_some_and(|it| !it.is_empty()))
    }
}

async fn public_paths(node: &Node) -> Vec<&'static str> {
    let mut public = Vec::new();
    for path in ISSUER_PATHS.into_iter().filter(|_| node.api.is_ok()) {
        let reply = node
            .http
            .get(&format!("https://{}{path}", node.apiserver()), &[], REQUEST_TIMEOUT)
            .await;
        public.extend(reply.is_ok_and(|reply| reply.status == 200).then_some(path));
    }
    public
}
