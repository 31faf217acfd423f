use super::*;
use crate::plan::drift::{DriftStatus, compare};

const KEY: &str = "c2VjcmV0IGtleQ==";
const CONFIG: &str = "/etc/kubernetes/encryption/config.yaml";

fn disk(mode: u32) -> Files {
    Files::default().with("/etc/kubernetes", None, 0o755, 900).with(
        "/etc/kubernetes/encryption.key",
        Some(KEY),
        mode,
        900,
    )
}

fn encrypt(text: &str, disk: Files) -> Result<Vec<Plan>, Error> {
    let sets = recipe("encryption-at-rest").passes().into_iter().map(|pass| pass.change.into());
    passes(
        &Vec::from_iter(sets),
        0,
        Default::default(),
        &built_in("kubeadm"),
        Facts { disk: Arc::new(disk), ..facts(text, &[]) },
    )
}

fn config(plan: &Plan) -> String {
    let edit = plan.side_files.iter().find(|edit| edit.path.as_os_str() == CONFIG).unwrap();
    String::from_utf8(edit.after.clone().unwrap().content.unwrap()).unwrap()
}

#[test]
fn each_pass_is_planned_on_the_one_before_and_no_diff_shows_the_key() {
    let plans = encrypt(&pod(Component::Apiserver, "--v=1"), disk(0o600)).unwrap();
    assert_eq!([plans[0].files.len(), plans[1].files.len()], [1, 0]);
    for plan in &plans[..2] {
        assert!(config(plan).contains(KEY));
        assert!(!format!("{:?}", plan.masked_diffs()).contains(KEY));
    }

    assert!(plans[1].side_files[0].masked_diff().ends_with(
        " secrets:\n-  write identity (no encryption)\n-  read  secretbox key key1: <masked>\n\
         +  write secretbox key key1: <masked>\n+  read  identity (no encryption)\n"
    ));

    let done = disk(0o600).with("/etc/kubernetes/encryption", None, 0o755, 900).with(
        CONFIG,
        Some(&config(&plans[1])),
        0o600,
        900,
    );
    let passes = recipe("encryption-at-rest").passes();
    let state = |disk: Files| {
        let facts = Facts { disk: Arc::new(disk), ..facts(&plans[0].files[0].after, &[]) };
        Vec::from_iter(
            compare(&desired(&[&passes[0].change, &passes[1].change]), &facts)
                .iter()
                .map(|drift| drift.state),
        )
    };
    assert_eq!(state(done.clone()), [DriftStatus::Holds]);
    assert_eq!(
        state(done.clone().with(CONFIG, Some(&config(&plans[0])), 0o600, 900)),
        [DriftStatus::Drifted]
    );
    assert!(encrypt(&plans[0].files[0].after, done).unwrap().iter().all(Plan::is_empty));
}

#[test]
fn a_key_that_others_can_read_is_refused() {
    let error = encrypt(&pod(Component::Apiserver, "--v=1"), disk(0o644)).unwrap_err();
    assert!(error.to_string().contains("chmod it to 0600"));
}

#[test]
fn only_an_inline_secret_is_kept_out_of_etcd() {
    for body in [
        "files: [{path: /etc/t, content: x, secret: true}]",
        "files: [{path: /etc/t, content: '-----BEGIN PRIVATE KEY-----'}]",
        "env: {DB_PASSWORD: hunter2}",
        "env: {OS_PASS: /hunter2}",
        r#"files: [{path: /etc/t, content: '{"aadClientSecret": "x"}'}]"#,
        "flags: {set: {client-secret: hunter2}}",
    ] {
        assert!(secrets::inline(&change_of(KCM, body)).is_some(), "{body}");
    }
    assert_eq!(
        secrets::inline(&change_of(KCM, "files: [{path: /etc/t, source: /k, secret: true}]")),
        None
    );
    for recipe in crate::change::Recipe::ALL {
        let change =
            Change::read(recipe.text, crate::change::ParameterSource::Examples, "/".as_ref())
                .unwrap();
        assert_eq!(secrets::inline(&change), None, "{}", recipe.name);
    }
}
