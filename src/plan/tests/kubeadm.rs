use serde_json::json;

use super::*;
use crate::change::file::EditFile;
use crate::plan::difference::{PodOnNode, copy_setting, differences};
use crate::plan::kubeadm::{
    Configuration, Export, OwnedSetting, inventory, is_patch, shared_settings,
};

fn m1() -> NodeValues {
    NodeValues { name: Some("m1".into()), address: Some([192, 0, 2, 1].into()) }
}

fn host(flags: &str, bodies: &[&str]) -> Host {
    let mut host = Host::new(&pod(KCM, flags));
    host.facts.node = m1();
    bodies.iter().zip('a'..).for_each(|(body, name)| _ = host.declare(&name.to_string(), body));
    host
}

/// The shared configuration, and the patches for the rest.
fn kept(host: &Host, minor: u64) -> (Configuration, BTreeMap<String, serde_json::Value>) {
    let mut export = Export::new(&host.state.changes, &host.facts).unwrap();
    let (mut configuration, shared) = (
        Configuration::new(minor),
        export.shared(&host.state.changes, Some(&Configuration::new(minor))),
    );
    configuration.update(&[], &shared);
    export.leave_out_shared(&shared);
    (configuration, export.patches().0)
}

fn arguments(configuration: &Configuration) -> String {
    crate::list(configuration.flags(KCM).all().iter().map(|it| format!("{}={}", it.name, it.value)))
}

#[test]
fn the_export_has_the_shape_of_each_kubeadm_and_names_what_it_leaves_out() {
    let body = "flags: {set: {v: 2}, remove: [profiling]}, volumes: [{name: a, hostPath: /a}]";
    let host = host("--profiling", &[body]);
    assert_eq!(kept(&host, 20).0.section(KCM)["extraArgs"], json!({"v": "2"}));
    let (new, patches) = kept(&host, 34);
    assert_eq!(new.section(KCM)["extraArgs"], json!([{"name": "v", "value": "2"}]));
    assert_eq!(
        (&new.section(KCM)["extraVolumes"][0]["hostPath"], patches.len()),
        (&json!("/a"), 0)
    );
    let (patches, omitted) = Export::new(&host.state.changes, &host.facts).unwrap().patches();
    assert_eq!(patches["kube-controller-manager-quorate+json.json"][0]["value"], "--v=2");
    assert_eq!(patches.keys().filter(|name| is_patch(name)).count(), 2);
    assert_eq!(omitted, ["--profiling of kube-controller-manager"]);
}

#[test]
fn no_patch_holds_an_image() {
    let host = host("--v=1", &["image: older, env: {TZ: x}"]);
    let patches =
        crate::operations::kubeadm::patches(&host.state.changes, None, &host.facts).unwrap();
    let patches = json!(patches).to_string();
    assert!(patches.contains("TZ") && !patches.contains("older"), "{patches}");
}

#[test]
fn secret_repeated_and_per_master_settings_go_only_into_patches() {
    let host = host(
        "--service-account-issuer=old",
        &[
            "flags: {set: {own: '${node.address}', client-secret: hunter2, v: 2}}",
            "flags: {repeat: {service-account-issuer: [new, old, extra]}}",
            "flags: {set: {log-file: /logs/out}}, \
             volumes: [{name: l, hostPath: '/l/${node.name}', mountPath: /logs}]",
        ],
    );
    let (configuration, patches) = kept(&host, 34);
    assert_eq!(configuration.section(KCM), &json!({"extraArgs": [{"name": "v", "value": "2"}]}));
    let operations = patches["kube-controller-manager-quorate+json.json"].as_array().unwrap();
    let short = |it: &serde_json::Value| {
        format!("{} {}", it["path"].as_str().unwrap().rsplit('/').next().unwrap(), it["value"])
    };
    assert_eq!(
        crate::list(operations.iter().map(short)).replace('"', ""),
        "- --own=192.0.2.1, - --client-secret=hunter2, 1 --service-account-issuer=new, \
         - --service-account-issuer=extra, - --log-file=/logs/out"
    );
}

#[test]
fn a_list_keeps_kubeadms_own_entries_and_takes_none_from_a_change_that_is_left_out() {
    let bodies = [
        "featureGates: {Kept: true}, flags: {addMembers: {controllers: [kept]}}",
        "featureGates: {Gone: true}, flags: {addMembers: {controllers: [gone]}}",
    ];
    let host = host("'--controllers=*,mine', --feature-gates=Mine=true", &bodies);
    let shared = Export::new(&host.state.changes[..1], &host.facts)
        .unwrap()
        .shared(&host.state.changes, Some(&Configuration::new(34)));
    let mut configuration = Configuration::new(34);
    configuration.update(&[], &shared);
    assert_eq!(arguments(&configuration), "controllers=*,kept, feature-gates=Kept=true");
    let export = Export::new(&host.state.changes[..1], &host.facts).unwrap();
    assert_eq!(export.shared(&host.state.changes, None)[0].defaults, ["*", "mine"]);
}

#[test]
fn a_flag_stays_out_of_the_configuration_if_kubeadms_manifest_would_not_work_with_it() {
    let shared = |bodies: &[&str]| arguments(&kept(&host("--v=1", bodies), 34).0);
    let own = "volumes: [{name: l, hostPath: '/l/${node.name}', mountPath: /log}]";
    let beside = "flags: {set: {a: /logs/a, b: /log/b}}, volumes: [{name: m, hostPath: /logs}]";
    assert_eq!(shared(&[own, beside]), "a=/logs/a");
    let probe = "probes: {liveness: {tcpSocket: {port: 1}}}";
    assert_eq!(shared(&["flags: {set: {secure-port: 1, a: 1}}", probe]), "a=1");
    assert_eq!(shared(&["flags: {set: {a: 1}}", "flags: {set: {a: '${node.name}'}}"]), "");
    let gone = ["volumes: [{name: m, hostPath: /logs}]", "volumes: [{name: m, absent: true}]"];
    assert!(kept(&host("--v=1", &gone), 34).0.section(KCM).is_null());

    let mut by_hand = host("--v=1", &["volumes: [{name: m, hostPath: /logs}]"]);
    by_hand.state.changes.clear();
    by_hand.declare("b", "flags: {set: {a: /logs/a, encryption-provider-config: /logs/e}}");
    assert_eq!(arguments(&kept(&by_hand, 34).0), "encryption-provider-config=/logs/e");
    let is_patched = |volumes| {
        let mut export = Export::new(&by_hand.state.changes, &by_hand.facts).unwrap();
        export.add_mounts(&Configuration(json!({"controllerManager": {"extraVolumes": volumes}})));
        json!(export.patches().0).to_string().contains(r#""mountPath":"/logs""#)
    };
    assert!(is_patched(json!([])) && !is_patched(json!([{"name": "m"}])));
}

#[test]
fn a_change_whose_manifest_is_broken_keeps_its_settings_and_blocks_no_other() {
    let mut host = host("--v=1", &["flags: {set: {a: 1}}"]);
    let elsewhere = crate::change::tests::change_of(Component::Scheduler, "flags: {set: {b: 1}}");
    host.state.changes.extend(desired(&[&elsewhere]));
    let owned = [OwnedSetting {
        component: Component::Scheduler,
        setting: Setting::Flag("b".into()),
        original: Vec::new(),
        written: vec!["1".into()],
        is_default_list: false,
    }];
    let shared =
        shared_settings(host.state.changes.iter(), &[], &host.facts, None, &owned).unwrap();
    assert_eq!(crate::list(shared.iter().map(|it| &it.setting)), "--b, --a");

    // The same change has the last word on a flag of the manifest that can be read.
    let later = crate::change::tests::change_of(KCM, "flags: {set: {a: 2}}");
    host.state.changes[1].change.edits.extend(later.edits);
    let (setting, written) = (Setting::Flag("a".into()), vec!["2".into()]);
    let owned = [OwnedSetting { component: KCM, setting, written, ..owned[0].clone() }];
    let shared =
        shared_settings(host.state.changes.iter(), &[], &host.facts, None, &owned).unwrap();
    assert_eq!(crate::list(shared.iter().flat_map(|it| &it.values)), "2");
}

#[test]
fn a_list_keeps_its_order_in_the_configuration_whatever_this_masters_is() {
    let host = host("--v=1", &["featureGates: {A: true}", "featureGates: {B: true}"]);
    let gates = json!([{"name": "feature-gates", "value": "B=true,A=true"}]);
    let stored = Configuration(json!({"controllerManager": {"extraArgs": gates}}));
    let shared = shared_settings(host.state.changes.iter(), &[], &host.facts, Some(&stored), &[]);
    assert_eq!(crate::list(shared.unwrap().iter().flat_map(|it| it.setting.entry())), "B, A");
}

#[test]
fn to_declare_a_change_again_alters_nothing_in_the_configuration() {
    let bodies =
        ["z", "a"].map(|it| format!("flags: {{set: {{{it}: 1}}, addMembers: {{list: [{it}]}}}}"));
    let mut host = host("--list=own", &[&bodies[0], &bodies[1]]);
    let first = kept(&host, 34).0;
    host.declare("a", &bodies[0]);
    assert_eq!((&*arguments(&first), &first), ("a=1, list=own,z,a, z=1", &kept(&host, 34).0));
}

#[test]
fn a_change_outlasts_an_upgrade_unless_it_ends_with_this_version_or_opts_out() {
    let outlasts = |keys: &str| {
        let edits = "edits: [{component: etcd, flags: {set: {a: 1}}}]";
        let text = format!("{{apiVersion: quorate/v1, kind: Change, name: a, {edits}, {keys}}}");
        desired(&[&crate::yaml::read(&text).unwrap()])[0]
            .survives_upgrade(&parse_version("1.33.4").unwrap())
    };
    let keys = ["when: {kubernetes: '<1.35'}", "when: {kubernetes: '<1.34'}", "persist: false"];
    assert_eq!(keys.map(outlasts), [true, false, false]);
}

#[test]
fn kubespray_gets_its_own_variable_where_it_has_one_and_no_text_that_it_would_evaluate() {
    let body = "flags: {set: {v: 2, profiling: false, odd: 'a\"b'}}, featureGates: {A: true}, \
                volumes: [{name: a, hostPath: /a}]";
    let (variables, omitted) = inventory(&kept(&host("--v=1", &[body]), 34).0);
    let expected = json!({
        "kube_kubeadm_controller_extra_args": {"v": "2"},
        "kube_profiling": "false",
        "kube_controller_feature_gates": ["A=true"],
        "controller_manager_extra_volumes":
            [{"name": "a", "hostPath": "/a", "mountPath": "/a", "readOnly": false}],
    });
    assert_eq!((json!(variables), &omitted[0][..5]), (expected, "--odd"));
}

#[test]
fn the_change_that_makes_masters_alike_leaves_each_its_own_address_and_shows_no_secret() {
    let m2 = NodeValues { name: Some("m2".into()), address: Some([192, 0, 2, 11].into()) };
    let model =
        "--same=192.0.2.1, --bind=192.0.2.1, --feature-gates=A=true, --client-secret=hunter2";
    let [model, other] =
        [model, "--same=192.0.2.11, --extra=1"].map(|it| Pod::parse(&pod(KCM, it)).unwrap());
    let (model, other) =
        (PodOnNode { pod: &model, node: &m1() }, PodOnNode { pod: &other, node: &m2 });
    let (mut edit, mut omitted) = (EditFile::new(KCM), differences(KCM, model, other));
    omitted.retain(|setting| !copy_setting(&mut edit, setting, model, std::slice::from_ref(&m2)));
    let expected = json!({
        "component": KCM,
        "flags": {"set": {"bind": "${node.address}"}, "remove": ["extra"]},
        "featureGates": {"A": true},
    });
    assert_eq!((json!(edit), crate::list(omitted)), (expected, "--client-secret".into()));
}
