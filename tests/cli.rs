//! Tests of the commands that need no master, run through the real binary.

#![allow(clippy::disallowed_methods)]

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

const TEMPLATE: &str = "tests/fixtures/platform9-master.yaml";
const CRONJOB_RECIPE: [&str; 2] = ["--recipe", "cronjob-controller-v2"];
const ADDED: &str = "        - \"--feature-gates=CronJobControllerV2=true\"\n";

struct CommandOutput {
    code: i32,
    stdout: String,
    stderr: String,
}

fn run(program: &str, args: &[&str], stdin: &str) -> CommandOutput {
    let mut command = Command::new(program);
    command.args(args).env_remove("CLICOLOR_FORCE");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().expect("the program starts");
    // A command that refuses its arguments closes the pipe unread.
    let _ = child.stdin.take().expect("it is piped").write_all(stdin.as_bytes());
    let output = child.wait_with_output().expect("the program ends");
    let text = |bytes| String::from_utf8(bytes).expect("the output is UTF-8");
    let code = output.status.code().expect("it was not killed");
    CommandOutput { code, stdout: text(output.stdout), stderr: text(output.stderr) }
}

fn quorate(parts: &[&[&str]], stdin: &str) -> CommandOutput {
    run(env!("CARGO_BIN_EXE_quorate"), &parts.concat(), stdin)
}

fn template() -> String {
    fs::read_to_string(TEMPLATE).expect("the fixture is there")
}

fn with_cronjob_recipe(manifest: &str) -> String {
    quorate(&[&["edit", "--manifest", "-"], &CRONJOB_RECIPE], manifest).stdout
}

#[test]
fn the_recipe_adds_one_line_to_the_controller_manager() {
    let edited = with_cronjob_recipe(&template());
    assert_eq!(edited.replacen(ADDED, "", 1), template());
    let pod: serde_yaml::Value = serde_yaml::from_str(&edited).unwrap();
    let command = pod["spec"]["containers"][0]["command"].as_sequence().unwrap();
    assert_eq!(command[0], "kube-controller-manager");
    assert_eq!(command.last().unwrap(), "--feature-gates=CronJobControllerV2=true");
}

#[test]
fn an_offline_plan_is_a_patch_that_gives_what_edit_prints() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("master.yaml");
    let name = path.to_str().unwrap();
    let lf = template();
    let stray_return = lf.replace("spec:\n", "# a\r# b\nspec:\n");
    for text in
        [lf.replace('\n', "\r\n"), lf.trim_end().into(), format!("\u{feff}{lf}"), stray_return, lf]
    {
        fs::write(&path, &text).unwrap();
        let plan = quorate(&[&["plan", "--manifest", name], &CRONJOB_RECIPE], "");
        assert_eq!((plan.code, fs::read_to_string(&path).unwrap()), (0, text.clone()));
        assert_eq!(run("patch", &["--binary", name], &plan.stdout).code, 0);
        assert_eq!(fs::read_to_string(&path).unwrap(), with_cronjob_recipe(&text));
    }
}

#[test]
fn exit_code_says_whether_there_is_something_to_change() {
    let plan = |manifest: &str| {
        quorate(&[&["plan", "--exit-code", "--manifest", "-"], &CRONJOB_RECIPE], manifest)
    };
    assert_eq!(plan(&template()).code, 10);
    let again = plan(&with_cronjob_recipe(&template()));
    assert_eq!((again.code, again.stdout.as_str()), (0, ""));
}

#[test]
fn the_diff_is_coloured_only_when_asked_or_on_a_terminal() {
    let plan = |color| {
        quorate(&[&["plan", "--manifest", TEMPLATE, "--color", color], &CRONJOB_RECIPE], "").stdout
    };
    assert!(plan("always").contains(&format!("\x1b[32m+{}\x1b[0m\n", ADDED.trim_end())));
    assert!(!plan("auto").contains('\x1b'));
}

#[test]
fn a_file_a_recipe_and_the_inline_form_make_the_same_edit() {
    let edit = ["edit", "--manifest", TEMPLATE];
    let inline =
        ["--component", "kube-controller-manager", "--feature-gate", "CronJobControllerV2=true"];
    let file = fs::read_to_string("recipes/cronjob-controller-v2.yaml").unwrap();
    assert_eq!(quorate(&[&edit, &inline], "").stdout, with_cronjob_recipe(&template()));
    assert_eq!(quorate(&[&edit, &["-f", "-"]], &file).stdout, with_cronjob_recipe(&template()));
}

#[test]
fn inline_flags_may_be_written_with_their_dashes() {
    let change =
        ["--component", "kube-scheduler", "--set-flag", "--v=7", "--remove-flag", "--leader-elect"];
    let edited = quorate(&[&["edit", "--manifest", TEMPLATE], &change], "").stdout;
    let scheduler = edited.split("- \"kube-scheduler\"").nth(1).unwrap();
    assert!(scheduler.contains("\"--v=7\"") && !scheduler.contains("leader-elect"));
}

#[test]
fn bad_input_exits_2_and_an_unsafe_edit_exits_3_each_with_its_cause() {
    let etcd = ["--component", "etcd", "--set-flag", "x=1"];
    let cases: [(&[&str], &str, i32, &str); 6] = [
        (&["--recipe", "cronjob-controler-v2"], TEMPLATE, 2, "cronjob-controller-v2"),
        (&["-f", "no-such.yaml"], TEMPLATE, 2, "cannot read no-such.yaml"),
        (&CRONJOB_RECIPE, "Cargo.toml", 2, "Cargo.toml"),
        (&["--component", "etcd"], TEMPLATE, 2, "changes nothing"),
        (&["--recipe", "x", "--set-flag", "v=1"], TEMPLATE, 2, "cannot be used with"),
        (&etcd, TEMPLATE, 3, "etcd"),
    ];
    for (change, manifest, code, cause) in cases {
        let ran = quorate(&[&["edit", "--manifest", manifest], change], "");
        assert_eq!((ran.code, ran.stdout.as_str()), (code, ""), "{change:?}");
        assert!(ran.stderr.contains(cause), "{}", ran.stderr);
    }
}

#[test]
fn a_mistyped_removal_is_refused_unless_accepted_and_a_repeated_one_has_nothing_to_do() {
    let remove = |command, flag, manifest: &str, more: &[&str]| {
        let change = ["--component", "etcd", "--remove-flag", flag];
        quorate(&[&[command, "--manifest", "-"], &change, more], manifest)
    };
    let manifest = "kind: Pod\nspec:\n  containers:\n  - command: [etcd, --peer-cert-file=a, --peer-crl-file=b]\n";
    for command in ["plan", "edit"] {
        let refused = remove(command, "peer-cert-fiel", manifest, &[]);
        assert_eq!((refused.code, refused.stdout.as_str()), (3, ""));
        assert!(refused.stderr.contains("did you mean --peer-cert-file?"), "{}", refused.stderr);
        assert_eq!(remove(command, "peer-cert-fiel", manifest, &["--accept", "spelling"]).code, 0);
    }
    let removed = remove("edit", "peer-crl-file", manifest, &[]).stdout;
    assert_eq!(remove("plan", "peer-crl-file", &removed, &["--exit-code"]).code, 0);
}

#[test]
fn json_output_is_one_document_with_the_exit_code_even_for_bad_usage() {
    let document = |args: &[&str]| {
        let ran = quorate(&[&["plan", "--manifest", TEMPLATE, "-o", "json"], args], "");
        let json: Value = serde_json::from_str(&ran.stdout).unwrap();
        assert_eq!(
            (&json["apiVersion"], &json["exitCode"]),
            (&"quorate/v1".into(), &ran.code.into())
        );
        json
    };
    let plan = document(&CRONJOB_RECIPE);
    assert_eq!((&plan["kind"], &plan["changed"]), (&"Plan".into(), &true.into()));
    assert!(plan["files"][0]["diff"].as_str().unwrap().contains(ADDED));
    assert!(document(&["--recipe", "none"])["error"].as_str().unwrap().contains("none"));
    assert!(document(&["--no-such-flag"])["error"].as_str().unwrap().contains("--no-such-flag"));
}

#[test]
fn validate_detects_each_kind_of_file_and_reports_the_line_of_a_mistake() {
    let shipped =
        ["recipes/cronjob-controller-v2.yaml", "profiles/kubeadm.yaml", "profiles/platform9.yaml"];
    let valid = quorate(&[&["validate", "-"], &shipped], "timeouts: {settle: 10s}\n");
    assert_eq!(valid.code, 0, "{}", valid.stderr);
    let kinds: Vec<_> = valid.stdout.lines().filter_map(|line| line.rsplit(' ').next()).collect();
    assert_eq!(kinds, ["Config", "Change", "Profile", "Profile"]);

    let change = fs::read_to_string(shipped[0]).unwrap().replace("featureGates", "featureGate");
    let line = change.lines().position(|line| line.contains("featureGate")).unwrap() + 1;
    let invalid = quorate(&[&["validate", "-"]], &change);
    assert_eq!(invalid.code, 2);
    assert!(
        invalid.stderr.contains(&format!("line {line}")) && invalid.stderr.contains("featureGates")
    );
}

#[test]
fn validate_names_a_duplicate_key_a_limit_or_missing_quotes_whatever_the_kind() {
    let change = "apiVersion: quorate/v1\nkind: Change\nname: a\n";
    let aliases =
        format!("env: &e {{{}}}", (0..1000).map(|n| format!("A{n}: b, ")).collect::<String>());
    let repeats = "- {component: etcd, env: *e}\n".repeat(200);
    for (text, cause) in [
        (format!("{change}name: b\n"), "duplicate key `name`"),
        (format!("{change}edits:\n- {{component: etcd, {aliases}}}\n{repeats}"), "alias expansion"),
        ("kind: Job\nschedule: */5 * * * *\n".into(), "write `schedule: \"*/5 * * * *\"`"),
    ] {
        let ran = quorate(&[&["validate", "-"]], &text);
        assert!(ran.code == 2 && ran.stderr.contains(cause), "{}", ran.stderr);
    }
}

#[test]
fn duration_options_reject_a_capital_m_instead_of_reading_it_as_months() {
    for option in [
        "apply --lock-wait",
        "apply --verify-wait",
        "rollout --between",
        "rollout --verify-wait",
        "health --wait",
        "doctor --timeout",
    ] {
        let ran = quorate(&[&option.split(' ').collect::<Vec<_>>(), &["10M"]], "");
        assert!(ran.code == 2 && ran.stderr.contains("10m for minutes"), "{}", ran.stderr);
    }
}

#[test]
fn recipes_are_listed_and_each_prints_as_a_valid_change_file() {
    let listed: Value =
        serde_json::from_str(&quorate(&[&["recipes", "-o", "json"]], "").stdout).unwrap();
    let recipes = listed["recipes"].as_array().unwrap();
    assert_eq!(recipes.len(), fs::read_dir("recipes").unwrap().count());
    for name in recipes.iter().map(|recipe| recipe["name"].as_str().unwrap()) {
        assert!(quorate(&[&["recipes"]], "").stdout.contains(name));
        let file = quorate(&[&["recipes", name]], "").stdout;
        assert_eq!(quorate(&[&["validate", "-"]], &file).code, 0, "{name}");
    }
}

#[test]
fn an_offline_edit_applies_only_the_edits_for_that_manifest_and_notes_the_rest() {
    let edit = ["edit", "--recipe", "metrics-bind-address", "--manifest"];
    let etcd = "tests/fixtures/kubeadm-etcd.yaml";
    let without = quorate(&[&edit, &[etcd]], "");
    assert!(without.code == 2 && without.stderr.contains("--node-address"), "{}", without.stderr);
    let with =
        quorate(&[&edit, &[etcd, "--node-address", "192.0.2.7", "--param", "etcdPort=9"]], "");
    assert!(
        with.stdout.contains("--listen-metrics-urls=http://127.0.0.1:2381,http://192.0.2.7:9\n")
    );
    assert!(with.stderr.contains("kube-scheduler is not for this manifest"));
    assert_eq!(quorate(&[&edit, &[TEMPLATE]], "").code, 0);
}

#[test]
fn a_change_file_gives_the_same_edit_however_it_was_saved() {
    let clean = fs::read_to_string("recipes/audit-logging.yaml").unwrap();
    let edited = |change: &str| quorate(&[&["edit", "-f", "-", "--manifest", TEMPLATE]], change);
    let expected = edited(&clean);
    assert!(expected.stdout.contains("audit.log") && expected.stderr.contains("policy.yaml"));
    let json = serde_yaml::from_str::<Value>(&clean).unwrap().to_string();
    for saved in [
        clean.replace('\n', "\r\n"),
        format!("\u{feff}---\n{clean}\n\n---\n"),
        format!("%YAML 1.1\n---\n{clean}...\n"),
        clean.replace('\n', " \n").trim_end().into(),
        json,
    ] {
        assert_eq!(edited(&saved).stdout, expected.stdout, "{saved}");
    }
}

#[test]
fn a_rollout_refuses_inline_secrets_and_oversized_changes_before_it_needs_a_master() {
    let with_file = |file: String| {
        let edits = format!("[{{component: etcd, files: [{{path: /etc/kubernetes/f, {file}}}]}}]");
        let change = format!("apiVersion: quorate/v1\nkind: Change\nname: f\nedits: {edits}\n");
        quorate(&[&["rollout", "--yes", "-f", "-"]], &change)
    };
    let secret = with_file("content: hunter2, secret: true".into());
    assert_eq!(secret.code, 2);
    assert!(secret.stderr.contains("stored in etcd") && !secret.stderr.contains("hunter2"));
    let large = with_file(format!("content: {}", "x".repeat(1 << 20)));
    assert_eq!((large.code, large.stderr.contains("1 MiB")), (2, true));
}

#[test]
fn an_offline_edit_applies_every_pass() {
    let pass = |name, flag| {
        format!("{{name: {name}, edits: [{{component: kube-scheduler, flags: {{set: {flag}}}}}]}}")
    };
    let passes = [pass("one", "{a: 1, b: 1}"), pass("two", "{b: 2}")].join(", ");
    let change = format!("apiVersion: quorate/v1\nkind: Change\nname: p\npasses: [{passes}]\n");
    let edited = quorate(&[&["edit", "--manifest", TEMPLATE, "-f", "-"]], &change).stdout;
    assert_eq!(["--a=1", "--b=1", "--b=2"].map(|flag| edited.contains(flag)), [true, false, true]);
}

fn scheduler_change(name: &str, body: &str) -> String {
    let edits = format!("[{{component: kube-scheduler, {body}}}]");
    format!("apiVersion: quorate/v1\nkind: Change\nname: {name}\nedits: {edits}\n")
}

fn directory_of(files: &[(&str, &str)]) -> (tempfile::TempDir, String) {
    let directory = tempfile::tempdir().expect("the temporary directory is writable");
    for (name, text) in files {
        fs::write(directory.path().join(name), text).expect("the temporary directory is writable");
    }
    let path = directory.path().display().to_string();
    (directory, path)
}

#[test]
fn a_directory_several_files_several_documents_and_their_rendering_are_the_same_set() {
    let [a, b] =
        ["a", "b"].map(|it| scheduler_change(it, &format!("flags: {{set: {{{it}: 010}}}}")));
    let saved = format!("\u{feff}{}", b.replace('\n', "\r\n"));
    let others =
        [("README.md", "# x"), (".a.yaml", "{"), ("a.yaml~", "{"), ("p.yaml", "kind: Policy")];
    let (_kept, path) =
        directory_of(&[&[("a.yaml", &*a), ("b.YML", &*saved)][..], &others].concat());
    let edited = |files: &[&str], stdin: &str| {
        quorate(&[&["edit", "--manifest", TEMPLATE, "-f"], files], stdin).stdout
    };
    let expected = edited(&[&path], "");
    assert!(expected.contains("--a=010") && expected.contains("--b=010"), "{expected}");
    assert_eq!(edited(&[&format!("{path}/a.yaml"), &format!("{path}/b.YML")], ""), expected);
    assert_eq!(edited(&["-"], &format!("---\n{a}---\n# nothing\n---\n{b}...\n")), expected);

    let rendered = quorate(&[&["render", "-f", &path]], "").stdout;
    assert_eq!(edited(&["-"], &rendered), expected);
    let cut_short = &rendered[..rendered.rfind("{\"apiVersion\"").unwrap()];
    for broken in ["", cut_short] {
        let ran = quorate(&[&["rollout", "-f", "-", "--name", "set", "--prune", "--yes"]], broken);
        assert!(ran.code == 2 && ran.stderr.contains("standard input"), "{}", ran.stderr);
    }
}

#[test]
fn the_error_names_both_files_when_two_changes_conflict_or_share_a_name() {
    let first = scheduler_change("a", "flags: {set: {feature-gates: A=true}}");
    for (second, cause) in [
        (scheduler_change("b", "featureGates: {B: true}"), "disagree about --feature-gates"),
        (scheduler_change("a", "flags: {set: {v: 1}}"), "both declare a"),
    ] {
        let (_kept, path) = directory_of(&[("one.yaml", &first), ("two.yaml", &second)]);
        for command in
            [&["validate", &path][..], &["validate", "-f", &path], &["rollout", "-f", &path]]
        {
            let CommandOutput { code, stderr, .. } = quorate(&[command], "");
            let named = ["one.yaml", "two.yaml", cause].iter().all(|it| stderr.contains(it));
            assert!(code == 2 && named, "{stderr}");
        }
    }
}

#[test]
fn errors_count_lines_from_the_start_of_the_file_and_a_doubtful_file_is_not_skipped() {
    let good = scheduler_change("a", "restart: true");
    let ran = quorate(
        &[&["validate", "-"]],
        &format!("{good}---\n{}", scheduler_change("b", "flgs: {}")),
    );
    assert!(ran.stderr.contains("line 9"), "{}", ran.stderr);
    for doubtful in ["", "# off\n", &good.replace("Change", "Chnage"), "kind: ["] {
        let (_kept, path) = directory_of(&[("a.yaml", &good), ("b.yaml", doubtful)]);
        assert!(quorate(&[&["validate", &path]], "").stderr.contains("b.yaml"), "{doubtful}");
    }
    assert!(quorate(&[&["rollout", "-f", "-", "--prune"]], &good).stderr.contains("--name"));
}

#[test]
fn an_upload_is_rendered_byte_for_byte_without_substituting_variables() {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let text = "a: ${node.name} ${params.x} ${secret.y}\r\n";
    let change = scheduler_change("a", "files: [{path: /etc/kubernetes/f, upload: f.yaml}]");
    let (_kept, path) = directory_of(&[("a.yaml", &change), ("f.yaml", text)]);
    let policy = format!("policy={path}/f.yaml");
    for source in [&["-f", &path][..], &["--recipe", "audit-logging", "--param", &policy]] {
        let rendered = quorate(&[&["render"], source], "").stdout;
        let list: Value = serde_json::from_str(&rendered).unwrap();
        let encoded = list["items"][0]["edits"][0]["files"][0]["base64"].as_str().unwrap();
        assert_eq!(BASE64_STANDARD.decode(encoded).unwrap(), text.as_bytes());
        assert_eq!(quorate(&[&["render", "-f", "-"]], &rendered).stdout, rendered);
    }
    let missing = quorate(&[&["validate", "-"]], &change);
    assert!(missing.code == 2 && missing.stderr.contains("quorate render"), "{}", missing.stderr);
}
