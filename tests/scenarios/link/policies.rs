//! Other people's admission policies.

use serde_json::json;
use testbed::{
    Json, Lease, Options, Scene,
    client::MERGE,
    eventually, holds_for,
    objects::{merged, pod_path, template},
    wait_for,
};

use crate::{assert_has, assert_never_failed, check, codes, options};

fn apply(scene: &Scene, case: &str) {
    scene
        .kubectl(&format!("apply -f tests/fixtures/cases/{case}.yaml"))
        .success();
}

fn with_mutating_policies(namespace: &str, nodes: usize) -> Scene {
    let api_server_flags = "feature-gates=MutatingAdmissionPolicy=true runtime-config=admissionregistration.k8s.io/v1beta1=true";
    let scene = Scene::named(
        Lease::bare(Options {
            api_server_flags,
            kubernetes: "1.34".into(),
            ..options()
        }),
        namespace,
        nodes,
    );
    scene.install("manifests");
    scene
}

fn probe(scene: &Scene, extra: serde_json::Value) -> testbed::client::Answer {
    let pod = merged(
        merged(template("probe"), json!({"metadata": {"name": "probe"}})),
        extra,
    );
    scene
        .admin
        .call("POST", &scene.path("pods?dryRun=All"), &pod)
}

#[test]
fn a_policy_that_wants_an_apps_v1_controller_admits_every_pod() {
    let scene = Scene::named(
        Lease::pooled(options(), "manifests").for_good(),
        "policy",
        3,
    );
    apply(&scene, "policy-exempts-daemonsets");
    eventually("the policy", 422, || {
        probe(&scene, json!({"spec": {"hostNetwork": true}})).code
    });
    let states = scene.admin.record(&scene.path("poddisruptionbudgets"));
    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.daemonset(
        "agent",
        3,
        json!({"spec": {"template": {"spec": {"hostNetwork": true}}}}),
    );
    scene.await_agent(3);
    assert_never_failed(&states);
}

#[test]
fn a_mutator_that_chokes_on_the_link_admits_every_pod_and_one_that_stamps_pdbs_admits_the_nudge() {
    let scene = with_mutating_policies("labelled", 40);
    apply(&scene, "policy-adds-a-label");
    apply(&scene, "policy-stamps-budgets");
    eventually("the policy", json!("x"), || {
        probe(&scene, json!({})).body["metadata"]["labels"]["team"].take()
    });
    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.daemonset("agent", 40, json!({}));
    scene.await_numbers("agent", [40, 40, 39, 1]);

    let event = wait_for("an Event", || {
        scene.events("LinkFailed").pop().ok_or("none")
    });
    assert_eq!(event["involvedObject"]["kind"], "DaemonSet");
    assert_has(event["message"].text(), "duplicate entries for key");
    holds_for(
        5,
        "Events, links, and whether patches are few",
        (1, 0, true),
        || {
            (
                scene.events("LinkFailed").len(),
                scene.linked("agent"),
                scene.our_writes("pods") < 40,
            )
        },
    );
    let report = check(&scene, "-o json").json();
    assert_eq!(codes(&report, "/agent"), ["LinkRefused"]);
    assert_has(report["findings"][0]["remedy"].text(), "hands-off");

    scene.set_floor("agent", 41);
    scene.await_numbers("agent", [41, 40, 40, 0]);
    let stamp =
        scene.get("poddisruptionbudgets/agent")["metadata"]["annotations"]["last-modified-by"]
            .take();
    assert_eq!(stamp, testbed::OUR_ACCOUNT);
}

#[test]
fn a_policy_that_refuses_updates_leaves_the_budget_right_and_shows_in_a_dry_run() {
    let scene = Scene::named(
        Lease::pooled(options(), "manifests").for_good(),
        "limits",
        3,
    );
    scene.budgeted_agent(3);
    apply(&scene, "policy-refuses-updates");
    let update = format!("{}?dryRun=All", pod_path(&scene.pods("agent")[0]));
    eventually("the policy", 422, || {
        scene.admin.patch(&update, MERGE, &json!({})).code
    });
    let states = scene.admin.record(&scene.path("poddisruptionbudgets"));
    scene.add_node(json!({}));
    scene.await_numbers("agent", [4, 4, 3, 1]);
    assert_eq!(scene.linked("agent"), 3);
    assert_never_failed(&states);

    let preview = scene.cli("unlink --dry-run -n limits");
    assert_has(&preview.stdout, "0 pods unlinked");
    assert_has(&preview.failure(), "containers need limits");
    assert_has(
        &scene.cli("explain node/worker-0").success(),
        "admission refuses to unlink it",
    );
    scene.kubectl("cordon worker-0").success();
}
