//! One tenant's PDBs never hold up another's.

use serde_json::json;
use testbed::{
    Scene, eventually,
    objects::{budget, merged, workload},
    tap::Fault,
};

use crate::{assert_has, own};

/// It sorts before every scene's namespace.
fn neighbour(scene: &Scene) -> impl Fn(&str) -> String {
    scene
        .admin
        .create("/api/v1/namespaces", &json!({"metadata": {"name": "a"}}));
    let path = |what: &str| scene.path(what).replace(&scene.namespace, "a");
    eventually("its ServiceAccount", 200, || {
        scene.admin.fetch(&path("serviceaccounts/default")).code
    });
    path
}

#[test]
fn a_selector_too_long_for_a_url_stops_nothing_and_is_named() {
    let scene = own(2);
    let theirs = neighbour(&scene);
    scene
        .admin
        .create(&theirs("daemonsets"), &workload("agent"));
    eventually("their pods", 2, || scene.admin.list(&theirs("pods")).len());
    let values: Vec<_> = (0..3000)
        .map(|at| format!("a-long-label-value-{at:05}"))
        .chain(["agent".into()])
        .collect();
    let selector =
        json!({"matchExpressions": [{"key": "app", "operator": "In", "values": values}]});
    scene.admin.create(
        &theirs("poddisruptionbudgets"),
        &budget("huge", json!({"maxUnavailable": 1, "selector": selector})),
    );
    scene.budgeted_agent(2);
    eventually("linked pods in both", 4.0, || {
        scene.leader().metric("linked_pods")
    });
    assert_has(
        &scene.log(scene.leader().name()),
        r#"namespace="a" pdb="huge""#,
    );
}

#[test]
fn patches_that_hang_in_one_namespace_delay_no_other() {
    let scene = own(12);
    let theirs = neighbour(&scene);
    scene.daemonset("agent", 12, json!({}));
    let leader = scene.leader();
    leader.tap().inject(Fault::DelayPatches("/namespaces/a/"));
    for name in (0..10).map(|at| format!("d{at}")) {
        scene.admin.create(
            &theirs("poddisruptionbudgets"),
            &budget(&name, json!({"maxUnavailable": 1})),
        );
        let pinned = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["worker-0", "worker-1"]}]});
        let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [pinned]}}});
        scene.admin.create(
            &theirs("daemonsets"),
            &merged(
                workload(&name),
                json!({"spec": {"template": {"spec": {"affinity": affinity}}}}),
            ),
        );
    }
    eventually("their pods", 20.0, || leader.metric("pending_pods"));
    eventually("their PDBs", vec![[2, 2, 1, 1]; 10], || {
        scene
            .admin
            .list(&theirs("poddisruptionbudgets"))
            .iter()
            .map(testbed::objects::numbers)
            .collect::<Vec<_>>()
    });
    // A sync that is still queued would mend their PDBs with no nudge.
    crate::await_idle_controller(&scene);
    for at in 0..10 {
        let floor = json!({"metadata": {"annotations": {"daemonset-scale.io/min-replicas": "3"}}});
        scene
            .admin
            .merge(&theirs(&format!("daemonsets/d{at}")), &floor);
    }
    eventually("their PDBs that wait for a nudge", 10.0, || {
        leader.metric("budgets_out_of_sync")
    });
    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.await_agent(12);
    scene.set_floor("agent", 13);
    scene.await_numbers("agent", [13, 12, 12, 0]);
    eventually("our PDB to be in sync", 10.0, || {
        leader.metric("budgets_out_of_sync")
    });
    assert_eq!(leader.metric("pending_pods"), 20.0);
}
