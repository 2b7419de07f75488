//! Every right that an install grants shows up in kube-apiserver's audit log.

use std::collections::BTreeSet;

use serde_json::json;
use testbed::{Json, OUR_ACCOUNT, Scene, eventually, objects::workload, tap::Fault};

use crate::{HANDS_OFF, WEBHOOK_ONLY, bare, wake};

/// kube-apiserver asks for these while it serves another verb: create for an apply that makes the object, and delete
/// for a change of owners under OwnerReferencesPermissionEnforcement.
const ASKED_FOR_INDIRECTLY: [&str; 4] = [
    "create configmaps",
    "create leases",
    "create secrets",
    "delete leases",
];

/// Each as a verb and a resource.
fn granted(scene: &Scene) -> BTreeSet<String> {
    let ours = |kind| {
        scene.admin.list(&format!(
            "/apis/rbac.authorization.k8s.io/v1/{kind}?labelSelector=app.kubernetes.io/name=daemonset-scale"
        ))
    };
    let roles = [ours("clusterroles"), ours("roles")].concat();
    let mut rights = BTreeSet::new();
    // That one is for our users.
    for rule in roles
        .iter()
        .filter(|role| role.name() != "daemonset-scale:view")
        .flat_map(|role| role["rules"].items())
    {
        for (verb, resource) in rule["verbs"].items().iter().flat_map(|verb| {
            rule["resources"]
                .items()
                .iter()
                .map(move |resource| (verb, resource))
        }) {
            rights.insert(format!("{} {}", verb.text(), resource.text()));
        }
    }
    assert!(rights.contains("watch daemonsets"));
    rights
}

fn unused(scene: &Scene) -> Vec<String> {
    let mut rights = granted(scene);
    for call in scene
        .audit()
        .iter()
        .filter(|call| call.user == OUR_ACCOUNT && call.code != 403)
    {
        rights.remove(&format!(
            "{} {}",
            call.verb,
            if call.resource.ends_with("/scale") {
                "*/scale"
            } else {
                &call.resource
            }
        ));
    }
    rights
        .into_iter()
        .filter(|right| !ASKED_FOR_INDIRECTLY.contains(&right.as_str()))
        .collect()
}

/// One of everything that makes the server call kube-apiserver, in a namespace of its own.
fn exercise(scene: &Scene) {
    let annotate = |what: &str, key: &str, value: &str| {
        scene.merge(what, json!({"metadata": {"annotations": {key: value}}}))
    };
    let refusal = scene.refuse_updates(&["pods"], "object.spec.nodeName == 'worker-1'", "not here");
    scene.daemonset("agent", 2, testbed::guard::annotated());
    scene.create("deployments", &workload("web"));
    scene.create("statefulsets", &workload("store"));
    scene.budget("all", json!({"maxUnavailable": 1, "selector": {}}));
    scene.await_numbers("all", [4, 4, 3, 1]);
    for at in 0..8 {
        scene.create("deployments", &workload(&format!("more-{at}")));
    }
    scene.await_numbers("all", [12, 12, 11, 1]);

    annotate(
        "daemonsets/agent",
        "daemonset-scale.io/min-replicas",
        "many",
    );
    let policy = scene.refuse_updates(
        &["poddisruptionbudgets"],
        "request.userInfo.username != 'admin'",
        "no",
    );
    eventually("the Event", 1, || scene.events("InvalidMinReplicas").len());
    let mut floor = 2;
    eventually("a nudge through the status", true, || {
        floor += 1;
        annotate(
            "daemonsets/agent",
            "daemonset-scale.io/min-replicas",
            &floor.to_string(),
        );
        scene.our_writes("poddisruptionbudgets/status") > 0
    });
    annotate("daemonsets/agent", "daemonset-scale.io/min-replicas", "0");
    drop(policy);

    scene.merge(
        "poddisruptionbudgets/all",
        json!({"spec": {"maxUnavailable": 12}}),
    );
    scene.await_guard_pods(2);
    scene.merge_node(
        "worker-0",
        testbed::guard::annotation("guard-drains", "false"),
    );
    scene.await_admission("worker-0");
    // A guard pod that is lost gets a spare.
    scene.admin.delete(&format!(
        "{}/daemonset-scale-guard-worker-1",
        testbed::guard::PODS
    ));
    eventually("a binding", true, || {
        scene
            .audit()
            .iter()
            .any(|call| call.resource == "pods/binding")
    });

    // A rollout that waits gets a condition.
    scene.merge(
        "poddisruptionbudgets/all",
        json!({"spec": {"maxUnavailable": 1}}),
    );
    scene.await_guarded_rollout("agent");
    scene.start_rollout("agent");
    eventually("a condition", true, || {
        scene.our_writes("daemonsets/status") > 0
    });

    // The pods of a DaemonSet that its watch has not shown make the fallback look that DaemonSet up.
    scene.inject(Fault::LagWatches("/daemonsets"));
    scene.create("daemonsets", &workload("late"));
    eventually("a read of it", true, || {
        wake(scene, "all");
        scene
            .audit()
            .iter()
            .any(|call| call.user == OUR_ACCOUNT && call.verb == "get" && call.name == "late")
    });
    scene.inject(Fault::None);
    drop(refusal);
    scene.delete("poddisruptionbudgets/all");
}

fn assert_all_used(kustomization: &str) {
    let scene = bare(2);
    scene.install(kustomization);
    scene.admin.fetch(&scene.view("daemonsets/any"));
    scene
        .client_as(&scene.namespace, "default")
        .fetch(&format!("{}/daemonsets", testbed::API));
    scene
        .client_as("kube-system", "disruption-controller")
        .fetch(&scene.view("daemonsets/any/scale"));
    exercise(&scene);
    eventually("rights that were never used", [""; 0], || unused(&scene));
}

#[test]
fn by_default() {
    assert_all_used("manifests");
}

#[test]
fn hands_off() {
    assert_all_used(HANDS_OFF);
}

#[test]
fn webhook_only() {
    assert_all_used(WEBHOOK_ONLY);
}
