//! Deleting a DaemonSet while the garbage collector is busy, at the controller manager's default QPS.

use std::thread;

use serde_json::{Value, json};
use testbed::{
    Component, Lease, Options, Scene,
    client::MERGE,
    eventually, holds_for,
    objects::{pod_path, workload},
    tap::Fault,
};

use crate::{assert_has, collector_lookups, options, own, owners, shared};

const PODS: usize = 200;

fn linked_agent() -> Scene {
    let scene = Scene::new(
        Lease::bare(Options {
            has_default_qps: true,
            ..options()
        }),
        PODS,
    );
    scene.install("manifests");
    scene.budget("agent", json!({"maxUnavailable": 1}));
    make_agent(&scene);
    scene
}

fn make_agent(scene: &Scene) {
    scene.create("daemonsets", &workload("agent"));
    let leader = scene.leader();
    eventually("linked pods", PODS as f64, || leader.metric("linked_pods"));
}

fn await_no_pod(scene: &Scene) {
    eventually("any pod", 0, || {
        scene.admin.list(&scene.path("pods?limit=1")).len()
    });
}

#[test]
fn a_delete_while_the_collector_is_busy_leaves_no_pod_and_orphaning_keeps_all() {
    let scene = linked_agent();
    scene.delete("daemonsets/agent");
    await_no_pod(&scene);

    make_agent(&scene);
    let before = collector_lookups(&scene).len();
    scene.launch(Component::ControllerManager);
    // About 8 s after the restart, with most pods still to be looked at.
    eventually("the collector is at work", true, || {
        collector_lookups(&scene).len() > before + 40
    });
    scene.delete("daemonsets/agent");
    await_no_pod(&scene);

    make_agent(&scene);
    let uids = scene.uids("agent");
    scene
        .kubectl(&format!(
            "delete ds agent --cascade=orphan --timeout=170s -n {}",
            scene.namespace
        ))
        .success();
    assert!(
        owners(&scene, "agent")
            .iter()
            .all(|(_, owners)| owners.is_null())
    );
    holds_for(2, "the pods", uids, || scene.uids("agent"));
}

#[test]
fn stripping_both_references_is_refused_only_once_the_daemonset_is_gone() {
    let scene = own(1);
    scene.budgeted_agent(1);
    scene.kill(Component::ControllerManager);
    let path = format!("{}?dryRun=All", pod_path(&scene.pods("agent")[0]));
    let set_owners = |owners: Value| {
        scene.admin.patch(
            &path,
            MERGE,
            &json!({"metadata": {"ownerReferences": owners}}),
        )
    };
    assert_eq!(set_owners(Value::Null).code, 200);
    scene
        .kubectl(&format!(
            "delete ds agent --cascade=foreground --wait=false -n {}",
            scene.namespace
        ))
        .success();
    assert_eq!(set_owners(Value::Null).code, 403);
    scene.merge(
        "daemonsets/agent",
        json!({"metadata": {"finalizers": null}}),
    );
    assert_has(
        set_owners(Value::Null).message(),
        "DaemonSet agent is deleted",
    );
    assert_eq!(
        set_owners(json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "c", "uid": "c"}]))
            .code,
        200
    );

    // The race follows a restart of the controller manager, which is when kube-apiserver is busiest.
    scene.inject(Fault::HoldReads);
    thread::scope(|scope| {
        let stripping = scope.spawn(|| set_owners(Value::Null).code);
        holds_for(3, "an answer while our read hangs", false, || {
            stripping.is_finished()
        });
        scene.inject(Fault::None);
        assert_eq!(stripping.join().unwrap(), 403);
    });

    scene.inject(Fault::Fail("/daemonsets/agent", 2));
    assert_has(
        set_owners(Value::Null).message(),
        "DaemonSet agent is deleted",
    );
    scene.inject(Fault::Fail("/daemonsets/agent", usize::MAX));
    assert_has(
        set_owners(Value::Null).message(),
        "cannot tell whether DaemonSet agent",
    );
}

#[test]
fn an_orphaning_delete_finishes_while_the_daemonset_cannot_be_read() {
    let scene = shared(3);
    scene.budgeted_agent(3);
    let uids = scene.uids("agent");
    scene.inject(Fault::Fail("/daemonsets/agent", usize::MAX));
    scene
        .kubectl(&format!(
            "delete ds agent --cascade=orphan --timeout=170s -n {}",
            scene.namespace
        ))
        .success();
    assert!(
        owners(&scene, "agent")
            .iter()
            .all(|(_, owners)| owners.is_null())
    );
    assert_eq!(scene.uids("agent"), uids);
}
