use super::*;

const MOUNTED: &str = "volumeMounts:\n    - {name: logs, mountPath: /log/}\n  \
                       volumes:\n  - {name: logs, hostPath: {path: /var/log}}";

/// The lines that an edit removes and adds.
fn delta(text: &str, component: Component, body: &str) -> String {
    let edited = edit(text, &change_of(component, body).edits).unwrap();
    let diff = similar::TextDiff::from_lines(text, &edited);
    let changes = diff.iter_all_changes().filter(|line| line.tag() != similar::ChangeTag::Equal);
    changes.map(|line| format!("{}{line}", line.tag())).collect()
}

#[test]
fn new_parts_follow_the_files_indentation_quoting_and_key_order() {
    let body = "env: {GOGC: 50}, volumes: [{name: v, hostPath: /v, readOnly: true}]";
    let sorted =
        "kind: Pod\nspec:\n  containers:\n  - command: [etcd]\n    image: i\n    name: etcd\n";
    assert_eq!(
        delta(sorted, Component::Etcd, body),
        "+    env:\n+    - name: GOGC\n+      value: \"50\"\n\
         +    volumeMounts:\n+    - mountPath: /v\n+      name: v\n+      readOnly: true\n\
         +  volumes:\n+  - hostPath:\n+      path: /v\n+    name: v\n"
    );
    let wide =
        "kind: 'Pod'\nspec:\n    containers:\n      -   name: 'etcd'\n          image: 'i'\n";
    assert_eq!(
        delta(wide, Component::Etcd, "env: {A: b}"),
        "+          env:\n+            -   name: 'A'\n+                value: 'b'\n"
    );
}

#[test]
fn an_empty_or_omitted_collection_becomes_a_block() {
    let (wanted, block) =
        (written("resources: {limits: {memory: 2Gi}}"), "\n      limits:\n        memory: 2Gi");
    for empty in [" {}", "", " null"] {
        check_edits(
            &format!("resources:{empty} # why"),
            &wanted,
            &format!("resources: # why{block}"),
        );
    }
}

#[test]
fn a_new_key_goes_after_flags_that_were_commented_out() {
    let args = "args:\n    - --a\n    # - --old";
    check_edits(
        &format!("{args}\n  # next"),
        &written("image: i"),
        &format!("{args}\n    image: i\n  # next"),
    );
}

#[test]
fn a_variable_is_changed_in_place_and_removing_the_last_one_removes_env() {
    let from = "env:\n    - name: A # keep\n      valueFrom: {fieldRef: {fieldPath: x}}";
    check_edits(
        from,
        &written("env: {A: 'yes'}"),
        "env:\n    - name: A # keep\n      value: \"yes\"",
    );
    check_edits(&format!("{from}\n    image: i"), &written("env: {A: null}"), "image: i");
    check_edits(
        "env: [{name: A, value: x}, {name: A, value: z}]",
        &written("env: {A: w}"),
        "env: [{name: A, value: w}]",
    );
}

#[test]
fn a_probe_is_patched_and_a_new_handler_replaces_the_old() {
    let patch = |body| delta(ETCD, Component::Etcd, &format!("probes: {{liveness: {{{body}}}}}"));
    assert_eq!(patch("httpGet: {path: /new}").lines().count(), 2);
    assert!(patch("tcpSocket: {port: 2381}").contains("-      httpGet:"));
}

#[test]
fn a_matching_mount_is_reused_under_whatever_name() {
    for name in ["logs", "other"] {
        let wanted =
            written(&format!("volumes: [{{name: {name}, hostPath: /var/log, mountPath: /log}}]"));
        check_edits(MOUNTED, &wanted, MOUNTED);
    }
}

#[test]
fn a_mount_can_be_swapped_for_another_in_one_change() {
    let wanted = "volumes: [{name: logs, absent: true}, {name: new, hostPath: /log}]";
    let edited = edit(&format!("{HEAD}{MOUNTED}\n"), &written(wanted)).unwrap();
    let pod = Pod::parse(&edited).unwrap();
    assert_eq!(pod.host_path(&pod.containers[0], "/log/a"), Some("/log/a".into()));
    assert!(!edited.contains("logs"));
}

#[test]
fn a_volume_stays_while_another_container_mounts_it() {
    let text = MOUNTED
        .replace("\n  volumes", "\n  - volumeMounts: [{name: logs, mountPath: /l}]\n  volumes");
    let gone = delta(
        &format!("{HEAD}{text}\n"),
        Component::Apiserver,
        "volumes: [{name: logs, absent: true}]",
    );
    assert_eq!(gone, "-    volumeMounts:\n-    - {name: logs, mountPath: /log/}\n");
}

#[test]
fn what_would_make_the_pod_invalid_is_refused() {
    for (wanted, reason) in [
        (
            "volumes: [{name: b, hostPath: /log}]",
            "line 6: cannot edit kube-apiserver safely: volume logs is already mounted at /log, from /var/log",
        ),
        (
            "volumes: [{name: b, hostPath: /var/log, mountPath: /log, readOnly: true}]",
            "for writing",
        ),
        ("volumes: [{name: logs, hostPath: /b}]", "choose another name"),
        (
            "volumes: [{name: a, hostPath: /a}, {name: b, hostPath: /b, mountPath: /a}]",
            "two volumes",
        ),
        ("resources: {requests: {cpu: 2}, limits: {cpu: 1500m}}", "more cpu than its limit"),
        ("probes: {startup: {periodSeconds: 5}}", "not exactly one of"),
        ("probes: {startup: {httpGet: {port: web}}}", "no port"),
    ] {
        let message = refusal(MOUNTED, &written(wanted));
        assert!(message.contains(reason), "{wanted}: {message}");
    }
}

#[test]
fn an_etcd_flag_that_is_set_elsewhere_is_refused_saying_where() {
    let attempt = |rest: &str, body| {
        let text = format!("kind: Pod\nspec:\n  containers:\n  - command: [etcd{rest}\n");
        edit(&text, &change_of(Component::Etcd, body).edits).map_err(|error| error.to_string())
    };
    let (flag, variable) =
        ("flags: {set: {max-wals: 6}}", "]\n    env: [{name: ETCD_MAX_WALS, value: '5'}]");
    assert!(attempt(variable, flag).unwrap_err().contains("ETCD_MAX_WALS in its `env`"));
    let script = "x]\n  - command: [sh, -c, ETCD_MAX_WALS=5 etcd]";
    assert!(attempt(script, flag).unwrap_err().contains("in its script"));
    assert!(attempt(", --max-wals=5]", "env: {ETCD_MAX_WALS: 6}").is_err());
    assert!(attempt(", --config-file=/e.yml]", flag).unwrap_err().contains("from /e.yml"));
    assert!(attempt(variable, "flags: {set: {max-wals: 6}}, env: {ETCD_MAX_WALS: null}").is_ok());
}

#[test]
fn comments_are_kept_when_the_entries_around_them_change() {
    for (before, wanted, after) in [
        ("env: # why\n    - name: A", "env: {A: null}", "env: [] # why"),
        (
            "env: [\n     # old\n     ]",
            "env: {A: b}",
            "env: [{name: A, value: b}\n     # old\n     ]",
        ),
        (
            "startupProbe:\n      exec:\n        command:\n        - a # why\n        - b",
            "probes: {startup: {exec: {command: [a, c, d]}}}",
            "startupProbe:\n      exec:\n        command:\n        - a # why\n        - c\n        - d",
        ),
    ] {
        check_edits(before, &written(wanted), after);
    }
}

#[test]
fn new_variables_keep_their_order_and_a_read_only_mount_stays_so() {
    let wanted = written("env: {Z: a, B: $(Z)}");
    check_edits(
        "env: [{name: A}]",
        &wanted,
        "env: [{name: A}, {name: Z, value: a}, {name: B, value: \"$(Z)\"}]",
    );
    let read_only = MOUNTED.replace("/log/}", "/log/, readOnly: true}");
    check_edits(
        &read_only,
        &written("volumes: [{name: logs, hostPath: /var/log, mountPath: /log}]"),
        &read_only,
    );
}
