use super::*;

fn list(items: &[&str]) -> String {
    format!("args:\n    - {}", items.join("\n    - "))
}

#[test]
fn a_mistyped_flag_is_removed_or_replaced_like_any_other() {
    for typo in [
        "--event-ttl 2h",
        "--event-ttl = 2h",
        "–event-ttl=2h",
        "—event‑ttl 2h",
        "-event-ttl=2h",
        "“--event-ttl=2h”",
        "--event-ttl=\"2h\"",
        "--event-ttl\n      - 2h",
    ] {
        let before = list(&["--profiling", typo, "--v=1"]);
        check(&before, &["event-ttl"], &list(&["--profiling", "--v=1"]));
        for value in ["2h", "3h"] {
            let valid = format!("--event-ttl={value}");
            check(&before, &[&valid[2..]], &list(&["--profiling", &valid, "--v=1"]));
        }
        check(&before, &["profiling=false"], &list(&["--profiling=false", typo, "--v=1"]));
    }
    check(&list(&["--a 1", "--a=2"]), &["a=2"], &list(&["--a=2"]));
    check(&list(&["–a", "x"]), &["a=z"], &list(&["--a", "z"]));
}

#[test]
fn a_list_in_quotes_is_written_without_them_or_refused() {
    let before = list(&["--feature-gates=\"A=true,B=false\""]);
    check(&before, &["B=true"], &list(&["--feature-gates=A=true,B=true"]));
    let message = refusal(&list(&["--feature-gates=\"A=true\",\"B=false\""]), &edits(&["B=true"]));
    assert!(message.contains("quotes"), "{message}");
}

#[test]
fn two_flags_joined_in_one_argument_can_only_be_edited_together() {
    for joined in ["--a=1\n     - --b=2", "--a=1 --b=2", "--a\n    - x\n     - \"--b=2\""] {
        for wanted in ["a=3", "a", "b"] {
            let message = refusal(&list(&[joined]), &edits(&[wanted]));
            assert!(message.contains("the value of --a contains --b"), "{joined}: {message}");
        }
    }
    let before = list(&["--a=1\n     - --b=2", "--v=1"]);
    check(&before, &["a=1", "b=2"], &list(&["--a=1", "--v=1", "--b=2"]));
    check(&before, &["v=2"], &before.replace("v=1", "v=2"));
}

#[test]
fn valid_arguments_are_not_reported_as_typos() {
    let valid =
        ["-v4", "-v=2", "--a", "x y", "--b=c - d", "--n", "'-1'", "--j={\"a\":\"b\"}", "--e="];
    let pod = Pod::parse(&format!("{HEAD}{}\n", list(&valid))).unwrap();
    assert_eq!(pod.typos(Component::Apiserver), []);
}

#[test]
fn markup_that_was_written_by_mistake_can_be_replaced() {
    let before = list(&["--id={{ id }}", "--v=1"]);
    check(&before, &["id=kube"], &list(&["--id=kube", "--v=1"]));
    check(&before, &["id"], &list(&["--v=1"]));
    assert!(refusal(&before, &edits(&["v=2"])).contains("unrendered"));
}
