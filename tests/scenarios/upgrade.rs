//! From the manifests of the releases 37bd291 and 9fccf50, which are kept as fixtures.

use serde_json::{Value, json};
use testbed::{Json, NAMESPACE, Scene, eventually, objects::is_linked};

use crate::{
    bare, check, helm_install, snippet,
    uninstall::{assert_nothing_left, link_and_mark},
    webhooks,
};

const RELEASED: &str = "tests/fixtures/37bd291/manifests";
const LAST_RELEASED: &str = "tests/fixtures/9fccf50/manifests";

/// Any write to a pod would show in its resource version.
fn state(scene: &Scene) -> (Vec<Value>, Value) {
    (
        scene.pods("agent"),
        scene.admin.get("/api/v1/namespaces/daemonset-scale/secrets/daemonset-scale-tls")["data"].take(),
    )
}

fn assert_upgraded(scene: &Scene, before: &(Vec<Value>, Value)) {
    scene.await_install();
    assert_eq!(webhooks(scene), ["fallback", "cordon", "owners"]);
    eventually("the leader's count", 3.0, || scene.leader().metric("linked_pods"));
    scene.await_numbers("agent", [2, 3, 1, 2]);
    assert_eq!(&state(scene), before);
    let lease = "/apis/coordination.k8s.io/v1/namespaces/daemonset-scale/leases/daemonset-scale";
    eventually("the Lease's owner", "ServiceAccount", || {
        scene.admin.fetch(lease).body["metadata"]["ownerReferences"][0]["kind"].text().to_owned()
    });
}

#[test]
fn this_binary_works_under_them_alone_and_kubectl_apply_upgrades() {
    let scene = bare(3);
    scene.install(RELEASED);
    let original = link_and_mark(&scene);
    assert_eq!((webhooks(&scene), check(&scene, "").code), (vec!["link".into()], 0));
    let states = scene.admin.record(&scene.path("pods"));
    let node = scene.add_node(json!({}));
    scene.await_numbers("agent", [3, 4, 2, 2]);
    assert_eq!(states.states().first().map(is_linked), Some(true), "linked as it was created");
    scene.remove_node(&node);
    eventually("the count", 2, || scene.resync("agent")["desiredNumberScheduled"].int());
    scene.await_pods("agent", 3);
    let logs: String = scene.replicas().iter().map(|replica| scene.log(replica.name())).collect();
    assert!(logs.contains("ready") && !logs.contains("WARN"), "{logs}");

    let before = state(&scene);
    scene.kubectl("apply -k manifests").success();
    assert_upgraded(&scene, &before);
    scene.shell(&snippet("docs/operations.md", "uninstall")).success();
    assert_nothing_left(&scene, &original);
}

#[test]
fn this_binary_works_under_the_last_manifests_and_kubectl_apply_upgrades() {
    let scene = bare(3);
    scene.install(LAST_RELEASED);
    link_and_mark(&scene);
    assert_eq!(check(&scene, "").code, 0);
    let before = state(&scene);
    scene.kubectl("apply -k manifests").success();
    assert_upgraded(&scene, &before);
}

#[test]
fn helm_upgrades_the_first_release_with_its_values() {
    assert_helm_upgrades(RELEASED);
}

#[test]
fn helm_upgrades_the_last_release_with_its_values() {
    assert_helm_upgrades(LAST_RELEASED);
}

fn assert_helm_upgrades(released: &str) {
    let scene = bare(3);
    scene.helm(&format!("install daemonset-scale {released}/chart --create-namespace -n {NAMESPACE}")).success();
    scene.await_install();
    scene.refresh_discovery();
    link_and_mark(&scene);
    let before = state(&scene);
    helm_install(&scene, NAMESPACE, "--reuse-values");
    assert_upgraded(&scene, &before);
}
