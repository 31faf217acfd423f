use super::*;

const AUDIT: &str = "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules:\n- level: Metadata\n";
const AUTHENTICATION: &str = "\
apiVersion: apiserver.config.k8s.io/v1beta1
kind: AuthenticationConfiguration
jwt:
- issuer: {url: 'https://a', audiences: [k]}
  claimMappings:
    username: {claim: sub, prefix: ''}
";
const AUTHORIZATION: &str = "\
apiVersion: apiserver.config.k8s.io/v1
kind: AuthorizationConfiguration
authorizers:
- {type: Node, name: node}
- {type: RBAC, name: rbac}
";
const ADMISSION: &str = "\
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
- name: PodSecurity
  configuration:
    kind: PodSecurityConfiguration
    defaults: {enforce: baseline}
";
const ENCRYPTION: &str = "\
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- resources: [secrets]
  providers:
  - aescbc: {keys: [{name: a, secret: aHVudGVyMmh1bnRlcjIxMg==}]}
  - identity: {}
";
const SCHEDULER: &str = "\
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
parallelism: 16
";

/// `valid` says which kind the file is of.
fn check(valid: &str, old: Option<&str>, new: &str, minor: u64) -> Check {
    let kind = KINDS.iter().find(|it| valid.contains(&format!("\nkind: {}\n", it.kind))).unwrap();
    kind.check("/f".as_ref(), old.map(Into::into), new.into(), Some(minor))
}

#[test]
fn a_valid_file_passes_however_it_was_saved() {
    for valid in [AUDIT, AUTHENTICATION, AUTHORIZATION, ADMISSION, ENCRYPTION, SCHEDULER] {
        let json = yaml::read::<Value>(valid).unwrap().to_string();
        for saved in
            [valid.into(), valid.replace('\n', "\r\n"), format!("\u{feff}---\n{valid}"), json]
        {
            assert_eq!(check(valid, None, &saved, 34).verdict, Verdict::Pass, "{saved}");
        }
    }
}

#[test]
fn a_fault_is_named_with_its_line_and_no_key_is_shown() {
    for (valid, old, new, fault) in [
        (AUDIT, "Metadata", "Metdata", "line 4: unknown value `Metdata`"),
        (AUDIT, "- level: Metadata\n", "", "line 3: a policy needs at least one rule"),
        (AUDIT, "Metadata\n", "Metadata\n  user: [a]\n", "line 5: unknown field `user`"),
        (AUDIT, "Policy", "EncryptionConfig", "line 2: its kind must be Policy"),
        (AUDIT, "Policy", "Polcy", "line 2: its kind must be Policy"),
        (AUTHENTICATION, "https", "http", "line 4: an issuer needs an https URL"),
        (AUTHENTICATION, "[k]", "[k, l]", "line 4: several audiences need"),
        (AUTHENTICATION, "[k]", "k", "line 4: audiences takes a list"),
        (AUTHENTICATION, ", prefix: ''", "", "line 6: username needs a prefix"),
        (AUTHORIZATION, "name: rbac", "name: node", "line 5: another authorizer has this name"),
        (AUTHORIZATION, "type: RBAC", "type: Webhook", "line 5: `webhook` goes with"),
        (ADMISSION, "baseline", "basline", "line 7: unknown value `basline`"),
        (ENCRYPTION, "IxMg==", "Ix", "line 6: a key needs a name, and a secret of"),
        (
            ENCRYPTION,
            "  - identity",
            "    identity",
            "line 6: each provider is an entry of its own",
        ),
        (SCHEDULER, "16", "many", "line 3: parallelism takes a number"),
    ] {
        let found = check(valid, Some(valid), &valid.replace(old, new), 34);
        assert_eq!(found.verdict, Verdict::Fail, "{fault}");
        assert!(found.evidence[0].starts_with(fault), "{:?}", found.evidence);
        assert!(!format!("{found:?}").contains("aHVudGVy"));
    }
}

#[test]
fn a_version_that_the_apiserver_does_not_read_is_refused() {
    let found = check(AUTHORIZATION, None, AUTHORIZATION, 31);
    assert!(found.evidence[0].ends_with("it reads apiserver.config.k8s.io/v1beta1"));
    let old = AUDIT.replace("/v1", "/v1beta1");
    assert_eq!(
        [23, 24].map(|it| check(AUDIT, None, &old, it).verdict),
        [Verdict::Pass, Verdict::Fail]
    );
}

#[test]
fn a_field_that_the_running_file_has_too_is_not_held_against_the_change() {
    let old = format!("{AUDIT}fromTheFuture: true\n");
    assert_eq!(
        check(AUDIT, Some(&old), &old.replace("Metadata", "None"), 34).verdict,
        Verdict::Pass
    );
    let without_rules = old.replace("- level: Metadata\n", "");
    assert_eq!(check(AUDIT, Some(&old), &without_rules, 34).verdict, Verdict::Fail);
}
