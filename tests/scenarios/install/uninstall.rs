//! Leaving nothing behind, with the very commands that the manual gives.

use serde_json::{Value, json};
use testbed::{Scene, eventually};

use crate::{assert_has, has_mark, own, owners, shared, snippet};

/// A linked DaemonSet with a marked budget, and its references from before.
pub fn link_and_mark(scene: &Scene) -> Vec<(String, Value)> {
    scene.daemonset("agent", 3, json!({}));
    let original = owners(scene, "agent");
    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.await_agent(3);
    assert!(has_mark(scene, "agent"));
    original
}

#[track_caller]
pub fn assert_nothing_left(scene: &Scene, original: &[(String, Value)]) {
    assert_eq!(owners(scene, "agent"), original);
    assert!(!has_mark(scene, "agent"));
    assert!(
        !scene.get("poddisruptionbudgets/agent")["metadata"]["annotations"]
            .to_string()
            .contains("guarded-by")
    );
    let kinds = "apiservices,mutatingwebhookconfigurations,validatingwebhookconfigurations,resourcequotas,validatingadmissionpolicies,validatingadmissionpolicybindings,\
        clusterroles,clusterrolebindings,roles,rolebindings,namespaces,secrets,leases,serviceaccounts,pods,jobs,configmaps,daemonsets.apps";
    eventually("objects of ours", Vec::<String>::new(), || {
        let all = scene.kubectl(&format!("get {kinds} -A -o name")).success();
        all.lines()
            .filter(|name| name.contains("daemonset-scale"))
            .map(String::from)
            .collect::<Vec<_>>()
    });
    scene.merge(
        "poddisruptionbudgets/agent",
        json!({"spec": {"maxUnavailable": null, "minAvailable": 1}}),
    );
    eventually("an eviction", 201, || scene.evict(&scene.pods("agent")[0]));
    scene.delete("daemonsets/agent");
    scene.await_pods("agent", 0);
}

#[test]
fn the_documented_uninstall_leaves_nothing() {
    let scene = own(3);
    let original = link_and_mark(&scene);
    let preview = scene.cli("unlink --dry-run");
    assert_has(&preview.stderr, "still installed");
    assert_has(
        &preview.success(),
        "3 pods unlinked, 1 budget unmarked (dry run)",
    );
    assert_eq!(scene.linked("agent"), 3);
    scene
        .shell(&snippet("docs/operations.md", "uninstall"))
        .success();
    assert_nothing_left(&scene, &original);
}

#[test]
fn unlink_restores_every_reference_when_we_are_gone() {
    let scene = own(3);
    let original = link_and_mark(&scene);
    scene.begin_outage();
    scene.kubectl("delete -k manifests --wait=false").success();
    let report = scene.cli("check -o json");
    assert_eq!(
        (report.code, &report.json()["install"]["podsLeftLinked"]),
        (1, &json!(3))
    );
    assert_has(
        &scene.cli("unlink").success(),
        "3 pods unlinked, 1 budget unmarked\n",
    );
    assert_eq!(
        scene.cli("unlink").success(),
        "0 pods unlinked, 0 budgets unmarked\n"
    );
    assert_eq!(
        (owners(&scene, "agent"), has_mark(&scene, "agent")),
        (original, false)
    );
}

#[test]
fn the_documented_recovery_mends_a_careless_removal() {
    let scene = own(3);
    let original = link_and_mark(&scene);
    scene.budget("doomed", json!({"maxUnavailable": 1}));
    scene.daemonset("doomed", 3, json!({}));
    eventually("linked pods", 3, || scene.linked("doomed"));
    scene.begin_outage();
    scene
        .kubectl("delete namespace daemonset-scale --wait=false")
        .success();
    scene.delete("daemonsets/doomed");
    eventually("our pods", 0, || scene.replicas().len());
    assert_eq!((scene.linked("agent"), scene.pods("doomed").len()), (3, 3));

    scene
        .shell(&snippet("docs/operations.md", "recovery"))
        .success();
    scene.await_pods("doomed", 0);
    assert_nothing_left(&scene, &original);
}

#[test]
fn unlink_keeps_to_its_namespace() {
    let scene = shared(1);
    scene.budgeted_agent(1);
    scene.begin_outage();
    assert_has(&scene.cli("unlink -n default").success(), "0 pods unlinked");
    assert_has(
        &scene.cli("unlink -n absent").failure(),
        "there is no namespace absent",
    );
    assert_has(
        &scene
            .cli(&format!("-n {} unlink", scene.namespace))
            .success(),
        "1 pod unlinked",
    );
    assert_eq!(scene.linked("agent"), 0);
}
