use super::*;

fn block(script: &str) -> String {
    format!(
        "command:\n    - bash\n    - -euo\n    - pipefail\n    - -c\n    - |\n      {}",
        script.replace('\n', "\n      ")
    )
}

#[test]
fn a_script_of_continued_lines_gains_and_loses_whole_lines() {
    let script = |flags: &str| {
        block(&format!(
            "# kube-apiserver --v=9\nif true; then echo \"it's up\"; fi\nA=1 exec kube-apiserver \\\n  {flags} 2>&1"
        ))
    };
    check(
        &script("--gone x \\\n  --ip=\"${IP}\" \\\n  --v=1"),
        &["gone", "v=2", "new=it's"],
        &script("--ip=\"${IP}\" \\\n  --v=2 \\\n  '--new=it'\\''s'"),
    );
}

#[test]
fn a_script_keeps_its_folding_and_its_quotes() {
    let folded = |tail: &str| {
        format!(
            "command:\n    - sh\n    - -c\n    - mkfifo p; (tee l < p & ) ; exec kube-apiserver\n      {tail} > p"
        )
    };
    check(
        &folded("--a=1\n      --v=1"),
        &["v=2", "p=oidc:"],
        &folded("--a=1\n      --v=2 '--p=oidc:'"),
    );
    check(
        r#"command: [sh, -c, "echo \"\u00e9\"\nkube-apiserver --v=1"]"#,
        &["v=a\"b"],
        r#"command: [sh, -c, "echo \"\u00e9\"\nkube-apiserver '--v=a\"b'"]"#,
    );
    check(
        "command: [sh, -c, 'kube-apiserver ''--a'' --v=1']",
        &["v=a b"],
        "command: [sh, -c, 'kube-apiserver ''--a'' ''--v=a b''']",
    );
}

#[test]
fn a_list_that_a_script_passes_on_is_edited_as_a_list() {
    let head = "command: [sh, -c, 'set -e; exec kube-apiserver \"$@\"', --]\n    args: ";
    check(&format!("{head}[--v=1]"), &["v=2"], &format!("{head}[--v=2]"));
}

#[test]
fn an_unclear_script_is_refused_with_the_line_that_makes_it_so() {
    for (script, reason) in [
        ("true\nkube-apiserver --v=1 $FLAGS", "passes it $FLAGS"),
        ("shift\nkube-apiserver \"$@\"", "passes it \"$@\""),
        ("if a; then kube-apiserver\nelse kube-apiserver; fi", "more than one place"),
        ("kube-apiserver\ncat <<END", "here-document"),
        ("true\nkube-apiserver {--a,--v=1}", "passes it {"),
        ("kube-apiserver\neval x", "uses `eval`"),
        ("kube-apiserver\nf() { :; }", "a function"),
        ("kube-apiserver \\\n--a='x", "closing"),
    ] {
        let message = refusal(&block(script), &edits(&["v=2"]));
        assert!(
            message.starts_with("line 12: ") && message.contains(reason),
            "{script}: {message}"
        );
    }
    let merged = written("flags: {addMembers: {a: [B]}}");
    assert!(refusal(&block("kube-apiserver --a=x$Y"), &merged).contains("placeholder"));
}

#[test]
fn other_edits_do_not_depend_on_the_script() {
    let script = block("kube-apiserver $FLAGS");
    check_edits(&script, &written("image: new"), &format!("{script}\n    image: new"));
}

#[test]
fn only_the_line_that_starts_the_server_is_edited() {
    let script = |v| {
        block(&format!(
            "N=$((1+2)); kube-apiserver --version\nnohup kube-apiserver --a \"$A\" --v {v}>log"
        ))
    };
    check(&script("\"2\""), &["v=x"], &script("x"));
}

#[test]
fn a_plain_script_gets_quotes_when_it_needs_them() {
    check(
        "command: [sh, -c, kube-apiserver]",
        &["a=x,y"],
        "command: [sh, -c, \"kube-apiserver --a=x,y\"]",
    );
}
