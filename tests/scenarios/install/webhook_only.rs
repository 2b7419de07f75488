//! The install with no APIService, and installs with no hook Job.

use serde_json::json;
use testbed::{API_SERVICE, Lease, NAMESPACE, Scene, eventually, objects::numbers};

use super::uninstall::{assert_nothing_left, link_and_mark};
use crate::{
    WEBHOOK_ONLY, assert_has, bare, check, guard::drains::drain_all, helm_install, may, options,
    own, owners, shared_with, snippet, wake, webhooks,
};

const VALUES: &str = "--set apiService.enabled=false";

#[test]
fn pdbs_follow_the_count_drains_wait_and_an_outage_stops_no_namespace() {
    let scene = shared_with(WEBHOOK_ONLY, 4);
    assert_eq!(
        (scene.admin.fetch(API_SERVICE).code, webhooks(&scene)),
        (
            404,
            vec![
                "fallback".into(),
                "eviction".into(),
                "guard".into(),
                "rollout".into()
            ]
        )
    );
    scene.guarded_agent(4, json!({"maxUnavailable": 1}));
    scene.await_numbers("agent", [4, 4, 3, 1]);
    assert_has(
        &check(&scene, "--fail-on warning").success(),
        "webhook-only",
    );
    drain_all(&scene, 1);
    scene.merge(
        "daemonsets/agent",
        json!({"metadata": {"annotations": {"daemonset-scale.io/min-replicas": "5"}}}),
    );
    scene.await_numbers("agent", [5, 4, 4, 0]);
    scene.add_node(json!({}));
    scene.await_numbers("agent", [5, 5, 4, 1]);

    scene.begin_outage();
    wake(&scene, "agent");
    scene.await_failure("agent");
    assert_eq!(scene.evict(&scene.pods("agent")[0]), 429);
    scene.kubectl("create namespace passing").success();
    scene
        .kubectl("delete namespace passing --timeout=120s")
        .success();
    scene.end_outage();
    scene.await_numbers("agent", [5, 5, 4, 1]);
}

#[test]
fn helm_moves_between_all_three_installs_and_uninstalls_this_one() {
    let scene = bare(3);
    scene.daemonset("agent", 3, json!({}));
    let original = owners(&scene, "agent");
    helm_install(&scene, NAMESPACE, "");
    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.await_agent(3);
    let states = scene.admin.record(&scene.path("poddisruptionbudgets"));

    for (floor, values, linked) in [
        (4, "--set link=off", 0),
        (5, VALUES, 0),
        (6, "--set link=all", 3),
        (7, VALUES, 0),
    ] {
        helm_install(&scene, NAMESPACE, values);
        assert_eq!(may(&scene, "patch pods"), linked > 0);
        assert!(linked > 0 || owners(&scene, "agent") == original);
        scene.merge(
            "daemonsets/agent",
            json!({"metadata": {"annotations": {"daemonset-scale.io/min-replicas": floor.to_string()}}}),
        );
        scene.await_numbers("agent", [floor, 3, floor - 1, 0]);
        eventually("linked pods", linked, || scene.linked("agent"));
    }
    assert!(states.states().iter().all(|state| numbers(state)[3] <= 1));
    scene
        .helm(&format!("uninstall daemonset-scale -n {NAMESPACE}"))
        .success();
    scene
        .kubectl(&format!("delete namespace {NAMESPACE} --wait=false"))
        .success();
    assert_nothing_left(&scene, &original);
}

#[test]
fn kubectl_moves_to_it_as_the_manual_says_and_uninstalls_it() {
    let scene = own(3);
    let original = link_and_mark(&scene);
    scene
        .shell(&snippet("docs/operations.md", "to-webhook-only"))
        .success();
    scene.set_floor("agent", 4);
    scene.await_numbers("agent", [4, 3, 3, 0]);
    scene.set_floor("agent", 0);
    scene.await_numbers("agent", [3, 3, 2, 1]);
    eventually("check", 0, || check(&scene, "--fail-on warning").code);
    assert!(!may(&scene, "create subjectaccessreviews"));
    scene
        .shell(&snippet("docs/operations.md", "uninstall"))
        .success();
    assert_nothing_left(&scene, &original);
}

#[test]
fn without_hooks_there_is_no_job_and_unlink_by_hand_does_their_work() {
    let scene = Scene::new(Lease::bare(options()), 3);
    let jobs = scene.admin.record("/apis/batch/v1/jobs");
    helm_install(&scene, NAMESPACE, "--set hooks.enabled=false");
    let original = link_and_mark(&scene);
    assert!(!may(&scene, "delete apiservices/v1.daemonset-scale.io"));
    let hands_off =
        scene.helm("template daemonset-scale manifests/chart --set hooks.enabled=false,link=off");
    assert!(!hands_off.success().contains("daemonset-scale-unlink"));

    scene
        .shell(&snippet("docs/operations.md", "uninstall-without-hooks"))
        .success();
    scene
        .kubectl(&format!("delete namespace {NAMESPACE} --wait=false"))
        .success();
    assert_nothing_left(&scene, &original);
    assert_eq!(jobs.states().len(), 0);
}
