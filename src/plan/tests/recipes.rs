//! What the recipes keep and what they set, and the conditions that they do it with.

use std::path::Path;

use super::*;
use crate::change::{ParameterSource, Recipe, no_uploads};
use crate::plan::drift::{DriftStatus, compare};
use crate::plan::kubeadm::{Configuration, Export};

const API: Component = Component::Apiserver;
const ETCD: Component = Component::Etcd;
const POLICY: &str = "/etc/kubernetes/audit/policy.yaml";
const LOGS: &str = "/var/log/kubernetes/audit";
const OIDC: &str = "oidc issuerUrl=https://sso.invalid clientId=k";

/// A recipe's name, then its parameters.
fn with_parameters(line: &str) -> Change {
    let words: Vec<String> = line.split(' ').map(Into::into).collect();
    Recipe::named(&words[0]).unwrap().change(&words[1..], &no_uploads).unwrap()
}

/// A master whose one pod runs as its manifest says.
fn master(text: &str, files: Files) -> Facts {
    let mut facts = facts(text, &[]);
    let container = &facts.kubelet_pods[0].containers[0];
    facts.running[0].component = container.component.unwrap();
    facts.running[0].args = container.arguments().unwrap();
    facts.node.address = "192.0.2.1".parse().ok();
    let files = files.with("/", None, 0o755, 600);
    Facts { disk: Arc::new(files), ..facts }
}

fn with_flags(component: Component, flags: &str) -> String {
    pod(component, &format!("'{}'", flags.replace(' ', "', '")))
}

fn plan(recipe: &str, facts: &Facts) -> Result<Plan, Error> {
    apply(&with_parameters(recipe), &built_in("kubeadm"), facts)
}

/// The flags afterwards, which must be the same on a master and offline.
fn flags_after(recipe: &str, component: Component, flags: &str) -> Flags {
    let text = with_flags(component, flags);
    let facts = master(&text, Files::default());
    let after = plan(recipe, &facts).unwrap().files.pop().map_or(text.clone(), |file| file.after);
    let (change, _) = with_parameters(recipe).narrowed(|other| other == component);
    let offline =
        ConditionContext::Pods(vec![&facts.kubelet_pods[0]], &facts.node).resolve(&change).unwrap();
    assert_eq!(manifest::edit(&text, &offline.edits).unwrap(), after);
    Pod::parse(&after).unwrap().flags(component)
}

/// Each case has the flags before, and `NAME=VALUE` or `!NAME` for each flag to look at afterwards.
fn check(recipe: &str, component: Component, cases: &[(&str, &str)]) {
    for (before, expected) in cases {
        let after = flags_after(recipe, component, before);
        for word in expected.split(' ') {
            let (name, value) =
                word.split_once('=').map_or((&word[1..], None), |(n, v)| (n, Some(v)));
            assert_eq!(after.last(name), value, "{name} after {recipe} on {before}");
        }
    }
}

#[test]
fn cis_raises_a_weaker_setting_and_keeps_a_stricter_one() {
    let tls = [("10", "12"), ("11", "12"), ("12", "12"), ("13", "13")];
    for (before, after) in tls.map(|(a, b)| (format!("VersionTLS{a}"), format!("VersionTLS{b}"))) {
        let flags = flags_after("cis-control-plane", API, &format!("--tls-min-version={before}"));
        assert_eq!(flags.last("tls-min-version"), Some(&*after));
        assert_eq!(flags.last("profiling"), Some("false"));
    }
    check(
        "cis-control-plane",
        KCM,
        &[
            ("--v=1", "terminated-pod-gc-threshold=1000 bind-address=127.0.0.1"),
            ("--terminated-pod-gc-threshold=0", "terminated-pod-gc-threshold=0"),
            ("--terminated-pod-gc-threshold=9000", "terminated-pod-gc-threshold=9000"),
            ("--bind-address=::1", "bind-address=::1"),
            ("--bind-address=0.0.0.0", "bind-address=127.0.0.1"),
        ],
    );
    let lowered = [("--tls-min-version=VersionTLS13", "tls-min-version=VersionTLS12")];
    check("cis-control-plane tlsMinVersion=VersionTLS12", API, &lowered);
}

#[test]
fn the_default_quota_only_ever_raises() {
    check(
        "etcd-quota",
        ETCD,
        &[
            ("--name=a", "quota-backend-bytes=8589934592"),
            ("--quota-backend-bytes=0", "quota-backend-bytes=8589934592"),
            ("--quota-backend-bytes=4294967296", "quota-backend-bytes=8589934592"),
            ("--quota-backend-bytes=17179869184", "quota-backend-bytes=17179869184"),
            ("--quota-backend-bytes=-1", "quota-backend-bytes=-1"),
        ],
    );
    let lowered = [("--quota-backend-bytes=17179869184", "quota-backend-bytes=4294967296")];
    check("etcd-quota bytes=4Gi", ETCD, &lowered);
}

#[test]
fn a_larger_quota_in_the_environment_stays() {
    let (name, quota) = ("ETCD_QUOTA_BACKEND_BYTES", "17179869184");
    let plain = with_flags(ETCD, "--name=a");
    let in_pod = format!("{plain}    env: [{{name: {name}, value: '{quota}'}}]\n");
    let mut in_image = master(&plain, Files::default());
    in_image.running[0].environment.insert(name.into(), quota.into());
    for facts in [master(&in_pod, Files::default()), in_image] {
        let plan = plan("etcd-quota", &facts).unwrap();
        assert!(plan.is_empty());
        assert!(plan.hints[0].contains(quota) && plan.hints[0].contains("--param bytes="));
    }
}

#[test]
fn a_size_takes_a_unit() {
    let digest = |bytes| with_parameters(&format!("etcd-quota bytes={bytes}")).digest();
    assert_eq!(
        ["8Gi", "8G", "1.5Ki"].map(digest),
        ["8589934592", "8000000000", "1536"].map(digest)
    );
    for typed in ["8GB", "8GiB", "8g", "500m", "", "99E"] {
        let error =
            Recipe::named("etcd-quota").unwrap().change(&[format!("bytes={typed}")], &no_uploads);
        assert!(error.unwrap_err().to_string().contains("such as 8Gi"), "{typed}");
    }
}

#[test]
fn pod_collection_that_is_off_is_turned_on_only_when_asked() {
    let off = "--terminated-pod-gc-threshold=0";
    let refusal = plan("terminated-pod-gc", &master(&with_flags(KCM, off), Files::default()));
    assert!(refusal.unwrap_err().to_string().contains("--param threshold="));
    check("terminated-pod-gc threshold=5", KCM, &[(off, "terminated-pod-gc-threshold=5")]);
    let set = [("--terminated-pod-gc-threshold=50", "terminated-pod-gc-threshold=50")];
    check("terminated-pod-gc", KCM, &set);
}

#[test]
fn a_bind_address_that_is_already_reachable_is_not_widened() {
    check(
        "metrics-bind-address",
        KCM,
        &[
            ("--bind-address=127.0.0.1", "bind-address=0.0.0.0"),
            ("--bind-address=192.0.2.1", "bind-address=192.0.2.1"),
            ("--bind-address=::", "bind-address=::"),
        ],
    );
    let urls = |before| {
        let flags = format!("--listen-metrics-urls={before}");
        flags_after("metrics-bind-address", ETCD, &flags)
            .last("listen-metrics-urls")
            .map(String::from)
    };
    assert_eq!(urls("http://[::1]:2381").unwrap(), "http://[::1]:2381,http://192.0.2.1:2381");
    for open in ["http://0.0.0.0:2381", "http://127.0.0.1:2381,https://192.0.2.1:2382"] {
        assert_eq!(urls(open).unwrap(), open);
    }
}

#[test]
fn oidc_keeps_the_names_of_existing_users_and_groups() {
    let there = "--oidc-issuer-url=https://sso.invalid --oidc-client-id=old";
    check(
        OIDC,
        API,
        &[
            (
                "--v=1",
                "oidc-username-claim=email oidc-username-prefix=oidc: oidc-groups-prefix=oidc:",
            ),
            (
                there,
                "oidc-client-id=k !oidc-username-claim !oidc-username-prefix !oidc-groups-claim",
            ),
            (
                &format!("{there} --oidc-groups-claim=roles"),
                "oidc-groups-claim=roles !oidc-groups-prefix",
            ),
            (&format!("{there} --oidc-username-prefix=sso:"), "oidc-username-prefix=sso:"),
        ],
    );
    check(
        &format!("{OIDC} groupsClaim=g"),
        API,
        &[
            (there, "oidc-groups-claim=g oidc-groups-prefix=oidc: !oidc-username-prefix"),
            (
                &format!("{there} --oidc-groups-claim=roles"),
                "oidc-groups-claim=g !oidc-groups-prefix",
            ),
        ],
    );
}

#[test]
fn a_dash_disables_the_prefix_for_users_and_for_groups() {
    let none = "oidc-username-prefix=- !oidc-groups-prefix";
    check(&format!("{OIDC} prefix=-"), API, &[("--v=1", none), ("--oidc-groups-prefix=a:", none)]);
}

#[test]
fn oidc_is_refused_beside_an_authentication_config() {
    let facts = master(&with_flags(API, "--authentication-config=/a"), Files::default());
    assert!(
        plan(OIDC, &facts).unwrap_err().to_string().contains("recipe structured-authentication")
    );
}

#[test]
fn the_default_limits_are_only_for_a_new_audit_log() {
    let unlimited = "!audit-log-maxage !audit-log-maxbackup !audit-log-maxsize";
    check(
        "audit-logging",
        API,
        &[
            ("--v=1", "audit-log-maxage=30 audit-log-maxbackup=10 audit-log-maxsize=100"),
            ("--audit-log-path=/l/a", &format!("audit-log-path=/l/a {unlimited}")),
            (&format!("--audit-log-path={LOGS}/audit.log"), unlimited),
            (
                "--audit-log-path=- --audit-log-maxage=365",
                "audit-log-maxage=365 !audit-log-maxbackup",
            ),
        ],
    );
    let one = [("--audit-log-path=/l/a", "audit-log-maxage=7 !audit-log-maxbackup")];
    check("audit-logging maxAge=7", API, &one);
    assert!(
        Recipe::named("audit-logging")
            .unwrap()
            .change(&["maxAge=030".into()], &no_uploads)
            .is_err()
    );
}

#[test]
fn rotated_logs_that_no_flag_names_get_no_default_limits() {
    let files = Files::default().with(&format!("{LOGS}/audit-2025.log"), Some(""), 0o600, 600);
    let facts = master(&with_flags(API, "--v=1"), files);
    let with_slash = &format!("audit-logging logDir={LOGS}/");
    for recipe in ["audit-logging", "audit-logging maxAge=400", with_slash] {
        assert!(plan(recipe, &facts).unwrap_err().to_string().contains("rotated audit logs"));
    }
    assert!(plan("audit-logging maxAge=400 maxBackups=0", &facts).is_ok());
}

#[test]
fn a_stricter_setting_is_kept_even_if_it_is_mistyped() {
    let facts = master(&pod(API, "'--tls-min-version VersionTLS13'"), Files::default());
    let (change, _) = recipe("cis-control-plane").narrowed(|component| component == API);
    let resolved = ConditionContext::Master(&facts).resolve(&change).unwrap();
    assert!(resolved.kept[0].contains("VersionTLS13, which stays"), "{:?}", resolved.kept);
    assert_eq!(resolved.exempt, [(API, 1)].into());
}

#[test]
fn a_condition_is_not_judged_on_a_pod_that_is_missing() {
    let change = change_of(API, "if: [{flags: [profiling]}], flags: {set: {profiling: false}}");
    let facts = master(&with_flags(ETCD, "--name=m1"), Files::default());
    assert!(matches!(apply(&change, &built_in("kubeadm"), &facts), Err(Error::Absent { .. })));
}

/// A manual audit set-up with the recipe's mount paths and volume name, but other host paths.
fn audited_by_hand() -> String {
    with_flags(API, &format!("--audit-policy-file={POLICY} --audit-log-path={LOGS}/audit.log"))
        + &format!(
            "    volumeMounts: [{{name: audit-policy, mountPath: {POLICY}}}, \
             {{name: l, mountPath: /var/log}}]\n  \
             volumes: [{{name: audit-policy, hostPath: {{path: /srv/p}}}}, \
             {{name: l, hostPath: {{path: /srv/l}}}}]\n"
        )
}

#[test]
fn an_audit_policy_a_log_and_their_mounts_stay_and_are_not_exported() {
    let (change, facts) = (recipe("audit-logging"), master(&audited_by_hand(), Files::default()));
    let plan = plan("audit-logging", &facts).unwrap();
    assert!(plan.is_empty() && plan.files.is_empty() && plan.side_files.is_empty());
    let changes = desired(&[&change]);
    assert_eq!(compare(&changes, &facts)[0].state, DriftStatus::Holds);
    assert!(Export::new(&changes, &facts).unwrap().patches().0.is_empty());
}

#[test]
fn a_policy_is_replaced_only_when_a_level_is_given() {
    let files = || Files::default().with(POLICY, Some("rules: [mine]"), 0o644, 600);
    let facts = master(&with_flags(API, "--v=1"), files());
    let writes =
        |recipe| plan(recipe, &facts).unwrap().side_files.iter().any(|f| f.path == *POLICY);
    let recipes = ["audit-logging", "audit-logging level=Request"];
    assert_eq!(recipes.map(writes), [false, true]);
    let elsewhere = master(&with_flags(API, "--audit-policy-file=/etc/p.yaml"), files());
    let refusal = plan("audit-logging policyDir=/etc/new", &elsewhere).unwrap_err();
    assert!(refusal.to_string().contains("outside policyDir"));
}

#[test]
fn a_new_policy_that_an_old_mount_would_hide_is_refused() {
    let text = audited_by_hand().replace("name: audit-policy", "name: p");
    let level = |text: &str| plan("audit-logging level=Request", &master(text, Files::default()));
    assert!(level(&text).unwrap_err().to_string().contains("another mount hides"));
    assert!(level(&text.replace("/srv/p", POLICY)).is_ok());
}

/// The manifest and the files that `audit-logging` leaves on a master that had no auditing.
fn audited_by_recipe() -> (String, Files) {
    let plan = plan("audit-logging", &master(&with_flags(API, "--v=1"), Files::default())).unwrap();
    let files = plan.side_files.iter().fold(Files::default(), |files, edit| {
        let FileEntry { content, mode, .. } = edit.after.as_ref().unwrap();
        let content = content.as_deref().map(|bytes| str::from_utf8(bytes).unwrap());
        files.with(edit.path.to_str().unwrap(), content, *mode, 600)
    });
    (plan.files[0].after.clone(), files)
}

#[test]
fn what_a_recipe_set_by_default_is_still_watched_and_exported() {
    let (change, (text, files)) = (recipe("audit-logging"), audited_by_recipe());
    let facts = master(&text, files);
    let again = plan("audit-logging", &facts).unwrap();
    assert!(again.is_empty() && again.hints.is_empty());
    let changes = desired(&[&change]);
    assert_eq!(compare(&changes, &facts)[0].state, DriftStatus::Holds);
    let mut configuration = Configuration::new(20);
    configuration.update(&[], &Export::new(&changes, &facts).unwrap().shared(&changes, None));
    let exported = configuration.section(API);
    assert_eq!(exported["extraArgs"].as_object().unwrap().len(), 5);
    assert_eq!(exported["extraVolumes"].as_array().unwrap().len(), 2);

    let unmount = change_of(API, "volumes: [{name: audit-log, absent: true}]");
    let unmounted = manifest::edit(&text, &unmount.edits).unwrap();
    for (text, files, lost) in [
        (text, Files::default(), "policy.yaml is missing"),
        (unmounted, audited_by_recipe().1, "volume audit-log"),
        (with_flags(API, "--v=1"), audited_by_recipe().1, "--audit-log-maxage"),
    ] {
        let details = compare(&changes, &master(&text, files)).remove(0).details.join("\n");
        assert!(details.contains(lost), "{details}");
    }
}

#[test]
fn a_revert_beside_a_later_change_leaves_what_the_recipe_kept() {
    let text = with_flags(API, "--tls-min-version=VersionTLS13");
    let done = record(plan("cis-control-plane", &master(&text, Files::default())).unwrap());
    let now = master(&(done.files[0].after.clone() + "  priority: 1\n"), Files::default());
    let reverted = revert(&done, &built_in("kubeadm"), &now).unwrap().files.remove(0).after;
    let flags = Pod::parse(&reverted).unwrap().flags(API);
    assert_eq!(Vec::from_iter(flags.names()), ["tls-min-version"]);
    assert_eq!(flags.last("tls-min-version"), Some("VersionTLS13"));
}

#[test]
fn on_a_template_what_rendering_adds_or_fills_in_counts() {
    let sets_tls = |facts: &Facts| {
        let plan = apply(&recipe("cis-control-plane"), &built_in("platform9"), facts);
        plan.map(|plan| plan.files[0].after.contains("VersionTLS12"))
    };
    let mut appended = master(&with_flags(API, "--v=1"), Files::default());
    let args = vec!["--tls-min-version=VersionTLS13".into()];
    appended.appended.push(Appended { component: API, origin: "kube.env".into(), args });
    assert!(!sets_tls(&appended).unwrap());

    let mut filled = master(&with_flags(API, "--tls-min-version=__TLS__"), Files::default());
    for (running, raised) in [("VersionTLS13", false), ("VersionTLS10", true)] {
        filled.running[0].args = vec![format!("--tls-min-version={running}")];
        assert_eq!(sets_tls(&filled).unwrap(), raised);
    }
    filled.running.clear();
    assert!(matches!(sets_tls(&filled), Err(Error::UnresolvedPlaceholder { .. })));
}

fn read(body: &str, parameters: &[&str]) -> Result<Change, change::Error> {
    let text = format!("apiVersion: quorate/v1\nkind: Change\nname: a\n{body}");
    let pairs: Vec<_> = parameters.iter().map(ToString::to_string).collect();
    Change::read(&text, ParameterSource::Pairs(&pairs), Path::new("/"))
}

#[test]
fn a_later_pass_sees_what_an_earlier_one_set() {
    let change = read(
        "passes:\n\
         - {name: a, edits: [{component: etcd, flags: {set: {a: 1}}}]}\n\
         - {name: b, edits: [{component: etcd, unless: [{flags: [a]}], flags: {set: {a: 2}}}]}",
        &[],
    );
    let changes: Vec<_> =
        change.unwrap().passes().into_iter().map(|pass| pass.change.into()).collect();
    let facts = master(&with_flags(ETCD, "--name=a"), Files::default());
    let plans =
        crate::plan::passes(&changes, 0, Default::default(), &built_in("kubeadm"), facts).unwrap();
    assert_eq!([0, 1].map(|pass| plans[pass].files.len()), [1, 0]);
}

#[test]
fn a_default_and_the_same_value_given_are_different_changes_also_once_stored() {
    let changes = ["etcd-quota", "etcd-quota bytes=8Gi"].map(with_parameters);
    let stored = changes.clone().map(|change| serde_json::to_string(&change).unwrap());
    let [default, given] = stored.map(|json| serde_json::from_str::<Change>(&json).unwrap());
    assert_ne!(default.digest(), given.digest());
    assert_eq!(given.digest(), set(ETCD, "quota-backend-bytes=8589934592").digest());
    assert_eq!([default, given], changes);
}

#[test]
fn a_mistake_in_a_condition_reports_its_line_even_after_an_edit_that_is_ruled_out() {
    let first = "parameters: {p: {default: 1}}\nedits:\n\
                 - {component: etcd, if: [{given: p}], restart: true}\n";
    for (body, expected) in [
        ("unless: [{notGiven: q}]", "parameter `q`"),
        ("unless: [{}]", "takes flags, file"),
        ("if: [{matches: a, given: p}]", "go with `flags`"),
        ("if: [{flags: [a], matches: '('}]", "regular expression"),
        ("if: [{flags: [a], atLeast: 8Gi}]", "whole number"),
        ("if: [{file: a}]", "full path"),
        ("refuse: because", "two edits"),
    ] {
        let edits = format!("{first}- {{component: etcd, restart: true, {body}}}");
        let message = read(&edits, &[]).unwrap_err().to_string();
        assert!(message.starts_with("line 7") && message.contains(expected), "{body}: {message}");
    }
}

#[test]
fn a_parameter_works_in_values_that_are_not_text() {
    let head = "parameters: {v: {}, n: {default: 5}, c: {default: etcd}, o: {optional: true}}\n";
    let change = |body: &str, v| read(&format!("{head}{body}"), &[v]);
    let with_parameters = "when: {kubernetes: '>=1.${params.n}'}\n\
        verify: [{fileAppears: '/${params.n}'}, {fileAppears: '${params.o}'}]\n\
        edits:\n- component: ${params.c}\n  featureGates:\n    A: ${params.v}\n    B: ${params.o}\n  \
        probes: {liveness: {timeoutSeconds: '${params.o}', periodSeconds: '${params.n}'}}\n  \
        volumes: [{name: v, hostPath: /v, readOnly: '${params.v}'}]";
    let written_out = "when: {kubernetes: '>=1.5'}\nverify: [{fileAppears: /5}]\n\
        edits: [{component: etcd, featureGates: {A: true}, probes: {liveness: {periodSeconds: 5}}, \
        volumes: [{name: v, hostPath: /v, readOnly: true}]}]";
    assert_eq!(change(with_parameters, "v=true").unwrap(), change(written_out, "v=true").unwrap());
    for (value, expected) in [("v=maybe", "true or false"), ("v=true, C: true", "one word")] {
        let message = change(with_parameters, value).unwrap_err().to_string();
        assert!(message.starts_with("line 10") && message.contains(expected), "{message}");
    }
}
