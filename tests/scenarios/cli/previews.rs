//! `check` tells the truth about other flags and a server that is down, and keeps kubectl's habits.

use serde_json::json;
use testbed::{Json, eventually, tap::Fault};

use crate::{assert_has, check, codes, own, rows, shared};

#[test]
fn a_preview_that_would_break_a_budget_says_so() {
    let scene = shared(2);
    scene.budgeted_agent(2);
    for (flags, found) in [
        ("--include-namespaces other", "WouldFail"),
        ("--link opt-in", ""),
        ("--link off", ""),
        ("--api-service=false", ""),
    ] {
        let outcome = check(&scene, &format!("{flags} -o json"));
        assert_eq!(
            (codes(&outcome.json(), "").join(" "), outcome.code),
            (found.into(), i32::from(!found.is_empty())),
            "{flags}"
        );
    }
    assert_eq!(
        check(&scene, "--include-namespaces other --fail-on never").code,
        0
    );
    assert_has(
        &scene.cli("check -n absent").failure(),
        "there is no namespace absent",
    );
}

#[test]
fn budgets_are_chosen_by_name_or_label_and_printed_as_kubectl_would() {
    let scene = shared(1);
    scene.budgeted_agent(1);
    let image = json!({"containers": [{"name": "main", "image": "registry.invalid/nfd/node-feature-discovery:v0.18.0"}]});
    scene.daemonset("nfd", 1, json!({"spec": {"template": {"spec": image}}}));
    scene.budget("nfd", json!({"maxUnavailable": 1}));
    scene.merge(
        "poddisruptionbudgets/nfd",
        json!({"metadata": {"labels": {"team": "nodes"}}}),
    );
    let names = |flags| {
        check(&scene, &format!("{flags} -o json")).json()["budgets"]
            .items()
            .iter()
            .map(|budget| budget["name"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        [names("agent"), names("pdb/nfd"), names("-l team=nodes")],
        [["agent"], ["nfd"], ["nfd"]]
    );
    assert_has(&check(&scene, "absent").failure(), "there is no PDB absent");
    eventually("the findings", "LinkHazard", || {
        codes(&check(&scene, "nfd -o json").json(), "").join(" ")
    });
    assert_eq!(
        [
            check(&scene, "nfd --fail-on warning").code,
            check(&scene, "agent --fail-on warning").code
        ],
        [1, 0]
    );

    let before_the_command = format!(
        "--kubeconfig {} --request-timeout 30 -n {} -o",
        scene.kubeconfig, scene.namespace
    );
    assert_has(
        &rows(
            &scene
                .cli(&format!("{before_the_command} wide check"))
                .success(),
        )[0],
        "LINKED DRAINS-WAIT LIMIT-ALLOWS COMPUTED-BY",
    );
    let yaml = scene
        .cli(&format!("{before_the_command} yaml check"))
        .success();
    assert_eq!(
        serde_saphyr::from_str::<serde_json::Value>(&yaml).unwrap(),
        check(&scene, "-o json").json()
    );
    assert_has(&scene.cli("version").success(), env!("CARGO_PKG_VERSION"));
    assert_has(
        &check(&scene, "--request-timeout 1ns").failure(),
        "no answer within 1ns",
    );
}

#[test]
fn a_server_that_cannot_answer_is_not_healthy_even_to_a_viewer() {
    let scene = own(1);
    scene.budgeted_agent(1);
    scene
        .kubectl(&format!(
            "create rolebinding v --clusterrole=view --user=viewer -n {}",
            scene.namespace
        ))
        .success();
    eventually("a viewer's exit code", 0, || {
        check(&scene, "--as viewer").code
    });
    // The APIService stays Available through this.
    scene.inject(Fault::BareNotFound("/subjectaccessreviews"));
    eventually("the findings", "APIServiceUnavailable", || {
        codes(&check(&scene, "--as viewer -o json").json(), "install").join(" ")
    });
    scene.begin_outage();
    assert_eq!(
        [check(&scene, "").code, check(&scene, "--as viewer").code],
        [1, 1]
    );
}
