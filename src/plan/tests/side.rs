use std::path::Path;

use super::*;

/// Each path with its entry and age. Only `/etc` is there to begin with, and `/alias` leads to it.
#[derive(Clone, Default)]
pub struct Files(BTreeMap<PathBuf, (FileEntry, u64)>);

impl Disk for Files {
    fn resolve_allowed(&self, path: &Path) -> Result<PathBuf, String> {
        self.resolve(path)
    }

    fn is_in_allowed_directory(&self, real: &Path) -> bool {
        real.starts_with("/etc")
    }

    fn resolve(&self, path: &Path) -> Result<PathBuf, String> {
        Ok(path.strip_prefix("/alias").map_or(path.into(), |rest| Path::new("/etc").join(rest)))
    }

    fn read_entry(&self, path: &Path) -> Result<Option<FileEntry>, String> {
        let etc = (path == "/etc").then(|| entry(None, 0o755));
        Ok(self.0.get(path).map(|(entry, _)| entry.clone()).or(etc))
    }

    fn is_link(&self, path: &Path) -> bool {
        path.ends_with("link")
    }

    fn children(&self, directory: &Path) -> Vec<PathBuf> {
        self.0.keys().filter(|path| path.parent() == Some(directory)).cloned().collect()
    }

    fn age(&self, path: &Path) -> Option<Duration> {
        self.0.get(path).map(|(_, age)| Duration::from_secs(*age))
    }

    fn owner(&self, _: &str) -> Result<(u32, Option<u32>), String> {
        Ok((7, None))
    }
}

fn entry(content: Option<&str>, mode: u32) -> FileEntry {
    FileEntry { content: content.map(Into::into), mode, uid: 0, gid: 0 }
}

impl Files {
    pub fn with(mut self, path: &str, content: Option<&str>, mode: u32, age: u64) -> Self {
        self.0.insert(path.into(), (entry(content, mode), age));
        self
    }

    pub fn without(mut self, path: &Path) -> Self {
        self.0.remove(path);
        self
    }

    fn facts(self) -> Facts {
        Facts { disk: Arc::new(self), ..facts(&pod(KCM, "--v=1"), &["--v=1"]) }
    }

    fn plan(self, files: &str) -> Result<Plan, Error> {
        apply(&change_of(KCM, &format!("files: [{files}]")), &built_in("kubeadm"), &self.facts())
    }
}

fn shown(plan: &Plan) -> String {
    plan.side_files.iter().map(SideEdit::masked_diff).collect()
}

#[test]
fn a_side_file_alone_restarts_its_component_and_creates_its_directories() {
    let plan = Files::default().plan("{path: /etc/a/f, content: \"x\\n\", owner: etcd}").unwrap();
    assert_eq!((plan.files.len(), &plan.forced_restarts), (0, &[KCM].into()));
    assert_eq!(
        shown(&plan),
        "create directory /etc/a (mode 0755, owner 0:0)\n\
         create file /etc/a/f (mode 0600, owner 7:0)\n\
         (its content is not shown, since it may hold a secret)\n"
    );
}

#[test]
fn etcd_is_not_shut_out_of_a_key_that_only_its_configuration_file_names() {
    let files = Files::default()
        .with("/etc/etcd.yaml", Some("key-file: '/etc/etcd.key'\n"), 0o644, 99)
        .with("/etc/etcd.key", Some(""), 0o644, 99)
        .with("/etc/other.key", Some(""), 0o644, 99);
    let (etcd, flag) = (Component::Etcd, "--config-file=/etc/etcd.yaml");
    let mut facts = Facts { disk: Arc::new(files), ..facts(&pod(etcd, flag), &[]) };
    facts.running = vec![RunningProcess { uid: 7, ..process(etcd, &[flag]) }];
    let hide = |path: &str| {
        let change = change_of(etcd, &format!("permissions: {{{path}: {{mode: '0600'}}}}"));
        apply(&change, &built_in("kubeadm"), &facts)
    };
    assert!(hide("/etc/etcd.key").unwrap_err().to_string().contains("could no longer read it"));
    assert_eq!(hide("/etc/other.key").unwrap().permissions.len(), 1);
}

#[test]
fn content_of_an_unknown_kind_is_neither_shown_nor_left_for_other_users() {
    let files = Files::default().with("/etc/public", Some("hunter2,admin,1"), 0o644, 99);
    for wanted in [
        "{path: /etc/f, content: 'hunter2,admin,1'}",
        r#"{path: /etc/f, content: '{"aadClientSecret": "hunter2"}'}"#,
        "{path: /etc/f, content: '{apiVersion: example.com/v1, kind: Policy, a: hunter2}'}",
        "{path: /etc/f, source: /etc/public}",
        "{path: /etc/public, absent: true}",
    ] {
        let plan = files.clone().plan(wanted).unwrap();
        assert!(!shown(&plan).contains("hunter2"), "{wanted}");
        assert!(
            plan.side_files[0].after.as_ref().is_none_or(|entry| entry.mode == 0o600),
            "{wanted}"
        );
    }
}

#[test]
fn an_audit_policy_is_shown_and_may_be_rolled_out_though_its_file_is_private() {
    let policy = |level| {
        format!(
            "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules:\n# No password is logged.\n\
             - level: {level}\n  resources:\n  - resources:\n    - secrets\n    - configmaps\n"
        )
    };
    let wanted = format!("{{path: /etc/f, content: {:?}}}", policy("Metadata"));
    let files = Files::default().with("/etc/f", Some(&policy("None")), 0o600, 99);
    assert!(shown(&files.plan(&wanted).unwrap()).contains("-- level: None\n+- level: Metadata\n"));
    assert_eq!(secrets::inline(&change_of(KCM, &format!("files: [{wanted}]"))), None);
}

#[test]
fn a_new_file_belongs_to_the_user_that_its_component_runs_as() {
    let owner = |facts: &Facts, rest: &str| {
        let change = change_of(KCM, &format!("files: [{{path: /etc/f, content: x, {rest}}}]"));
        on_kubeadm(&change, facts).side_files[0].after.clone().unwrap().uid
    };
    let rootless = facts(&(pod(KCM, "--v=1") + "  securityContext: {runAsUser: 998}\n"), &[]);
    assert_eq!([owner(&rootless, ""), owner(&rootless, "mode: '0644'")], [998, 0]);
    let mut by_image = Files::default().facts();
    by_image.running[0].uid = 1001;
    assert_eq!(owner(&by_image, ""), 1001);
}

#[test]
fn a_public_export_leaves_out_what_may_be_a_secret() {
    let change = change_of(
        KCM,
        "env: {ANY: hunter2, GOMAXPROCS: 4}, flags: {set: {client-secret: /hunter2, v: 7}}",
    );
    let (changes, facts) = (desired(&[&change]), Files::default().facts());
    let mut export = crate::plan::kubeadm::Export::new(&changes, &facts).unwrap();
    let whole = format!("{:?}", export.patches());
    assert_eq!(whole.matches("hunter2").count(), 2, "{whole}");
    assert_eq!(export.withhold_secrets().len(), 2);
    for text in [format!("{:?}", export.shared(&changes, None)), format!("{:?}", export.patches())]
    {
        assert!(!text.contains("hunter2") && text.contains("GOMAXPROCS"), "{text}");
    }
    let printed = secrets::masked_document(&change).to_string();
    assert!(!printed.contains("hunter2") && printed.contains(r#""GOMAXPROCS":"4""#), "{printed}");
}

#[test]
fn a_file_that_is_right_needs_a_restart_only_if_the_process_is_older() {
    let plan = |age| {
        Files::default()
            .with("/etc/f", Some("x"), 0o600, age)
            .plan("{path: /etc/f, content: x}")
            .unwrap()
    };
    assert!(plan(61).is_empty());
    assert_eq!((plan(59).side_files.len(), plan(59).forced_restarts), (0, [KCM].into()));
}

#[test]
fn a_secret_is_never_shown_however_it_comes_or_goes() {
    let files = Files::default().with("/etc/private", Some("hunter2"), 0o600, 99).with(
        "/etc/public",
        Some(""),
        0o604,
        99,
    );
    for wanted in [
        "{path: /etc/f, content: hunter2, secret: true}",
        "{path: /etc/f, content: 'BEGIN PRIVATE KEY hunter2'}",
        "{path: /etc/f, source: /etc/private}",
        "{path: /etc/private, absent: true}",
        "{path: /etc/private, content: other}",
        "{path: /etc/public, source: /etc/private}",
    ] {
        let plan = files.clone().plan(wanted).unwrap();
        assert!(
            shown(&plan).contains("secret file") && !shown(&plan).contains("hunter2"),
            "{wanted}"
        );
        assert!(
            plan.side_files[0].after.as_ref().is_none_or(|entry| entry.mode == 0o600),
            "{wanted}"
        );
    }
}

#[test]
fn the_digest_covers_a_sources_content() {
    let digest = |content| {
        let files = Files::default().with("/s", Some(content), 0o600, 99);
        files.plan("{path: /etc/f, source: /s}").unwrap().digest(&built_in("kubeadm"))
    };
    assert_ne!(digest("a"), digest("b"));
}

#[test]
fn a_side_file_edit_that_would_lose_data_or_cannot_be_made_is_refused() {
    let files =
        Files::default().with("/etc/d", None, 0o755, 99).with("/etc/d/f", Some("x"), 0o644, 99);
    for (wanted, reason) in [
        ("{path: /etc/d, absent: true}", "still holds /etc/d/f"),
        ("{path: /etc/link, absent: true}", "is a link"),
        ("{path: /etc/d, content: x}", "is a directory now"),
        ("{path: /etc/g, source: /nowhere}", "not a file on this master"),
        ("{path: /etc/n, content: x}, {path: /etc/n/f, content: x}", "not be a directory"),
    ] {
        let message = files.clone().plan(wanted).unwrap_err().to_string();
        assert!(message.contains(reason), "{wanted}: {message}");
    }
    assert!(files.plan("{path: /etc/d, absent: true}, {path: /etc/d/f, absent: true}").is_ok());
}

#[test]
fn a_revert_removes_what_the_run_made_and_keeps_what_came_later() {
    let done = record(Files::default().plan("{path: /etc/d/f, content: x}").unwrap());
    let made =
        Files::default().with("/etc/d", None, 0o755, 99).with("/etc/d/f", Some("x"), 0o600, 99);
    let undo = |files: Files| revert(&done, &built_in("kubeadm"), &files.facts());

    assert_eq!(undo(made.clone()).unwrap().side_files.len(), 2);
    let with_log = undo(made.clone().with("/etc/d/log", Some("y"), 0o600, 1)).unwrap();
    assert_eq!(
        (with_log.side_files.len(), &*with_log.hints[0]),
        (1, "/etc/d stays, since it is not empty")
    );
    assert!(matches!(
        undo(made.with("/etc/d/f", Some("later"), 0o644, 1)),
        Err(Error::Irreversible(_))
    ));
    assert!(undo(Files::default()).unwrap().is_empty());
}

#[test]
fn removing_a_file_that_is_not_there_beside_one_spelt_like_it_is_a_near_miss() {
    let misses = |present| {
        let disk = Files::default().with(present, Some(""), 0o644, 90);
        disk.plan("{path: /etc/policy.yml, absent: true}").unwrap().near_misses.len()
    };
    assert_eq!(["/etc/policy.yaml", "/etc/policy.yml", "/etc/policy.yml~"].map(misses), [1, 0, 0]);
}
