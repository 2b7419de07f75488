//! Crashes, freezes and restarts. No pod is lost, no eviction slips through, and budgets heal by themselves.

use std::collections::BTreeSet;

use serde_json::json;
use testbed::{
    API, API_SERVICE, Component, Json, Scene, eventually, holds_for, objects::is_linked, tap::Fault,
};

use super::traffic::assert_unbroken_during;
use crate::{collector_lookups, has_mark, own, owners, shared};

/// Three budgeted pods, and their uids.
fn budgeted(scene: Scene) -> (Scene, BTreeSet<String>) {
    scene.budgeted_agent(3);
    let uids = scene.uids("agent");
    (scene, uids)
}

fn assert_refuses_evictions(scene: &Scene) {
    scene.await_failure("agent");
    let running = scene
        .pods("agent")
        .into_iter()
        .filter(|pod| pod["status"]["phase"] == "Running");
    assert_eq!(
        running
            .map(|pod| scene.try_eviction(&pod, "").code)
            .collect::<BTreeSet<_>>(),
        [429].into()
    );
}

#[test]
fn our_rolling_restart_fails_no_request() {
    let (scene, uids) = budgeted(shared(3));
    let nodes = || {
        scene
            .replicas()
            .iter()
            .map(|replica| replica.pod["spec"]["nodeName"].to_string())
            .collect::<BTreeSet<_>>()
    };
    let old = scene.replicas();
    assert_eq!(nodes().len(), 2);
    assert_unbroken_during(&scene, || {
        scene
            .kubectl("rollout restart deployment/daemonset-scale -n daemonset-scale")
            .success();
        scene.await_install();
    });
    assert!(
        scene
            .replicas()
            .iter()
            .all(|new| old.iter().all(|old| old.name() != new.name()))
    );
    assert_eq!(nodes().len(), 2);
    let our_budget =
        "/apis/policy/v1/namespaces/daemonset-scale/poddisruptionbudgets/daemonset-scale";
    eventually("our own budget", 1, || {
        scene.admin.get(our_budget)["status"]["disruptionsAllowed"].int()
    });
    scene.set_floor("agent", 4);
    scene.await_numbers("agent", [4, 3, 3, 0]);
    assert_eq!(scene.uids("agent"), uids);
}

#[test]
fn a_frozen_leader_is_replaced_and_steps_down_when_it_wakes() {
    let (scene, uids) = budgeted(shared(3));
    let (leader, follower) = (scene.leader(), scene.follower());
    scene.spare_frozen_replicas();
    leader.signal("STOP");
    eventually("the follower leads", 1.0, || follower.metric("leader "));
    leader.signal("CONT");
    eventually("the old leader", true, || {
        leader.metrics().contains("daemonset_scale_leader 0")
    });
    assert_eq!(leader.metric("linked_pods"), 0.0);
    scene.set_floor("agent", 4);
    scene.await_numbers("agent", [4, 3, 3, 0]);
    assert_eq!(
        (scene.uids("agent"), follower.metric("leader ")),
        (uids, 1.0)
    );
}

#[test]
fn the_lease_gets_its_owner_although_the_first_try_fails() {
    let scene = shared(0);
    let lease = "/apis/coordination.k8s.io/v1/namespaces/daemonset-scale/leases/daemonset-scale";
    let old = scene.admin.get(lease);
    scene.inject(Fault::Fail("/selfsubjectreviews", 1));
    scene.admin.delete(lease);
    eventually("a new Lease with an owner", true, || {
        let new = scene.admin.fetch(lease).body;
        new.uid() != old.uid() && new["metadata"]["ownerReferences"][0]["kind"] == "ServiceAccount"
    });
}

#[test]
fn pods_are_created_while_we_are_frozen() {
    let (scene, uids) = budgeted(shared(3));
    scene.spare_frozen_replicas();
    for replica in scene.replicas().iter() {
        replica.signal("STOP");
    }
    for _ in 0..2 {
        scene.add_node(json!({}));
    }
    scene.await_pods("agent", 5);
    assert_eq!(scene.linked("agent"), 3);
    for replica in scene.replicas().iter() {
        replica.signal("CONT");
    }
    scene.await_agent(5);
    assert!(scene.uids("agent").is_superset(&uids));
}

#[test]
fn kube_apiserver_and_the_controller_manager_restart() {
    let (scene, uids) = budgeted(shared(3));
    let references = owners(&scene, "agent");
    let starts = || [0, 1].map(|at| scene.replicas()[at].starts());
    let starts_before = starts();
    let before = collector_lookups(&scene).len();
    scene.launch(Component::ControllerManager);
    eventually("the garbage collector has asked us", true, || {
        collector_lookups(&scene).len() > before
    });

    scene.launch(Component::ApiServer);
    scene.add_node(json!({}));
    scene.await_agent(4);
    assert!(scene.uids("agent").is_superset(&uids));
    assert_eq!(
        references
            .iter()
            .filter(|pod| owners(&scene, "agent").contains(pod))
            .count(),
        3
    );
    assert_eq!(starts(), starts_before);
}

#[test]
fn in_an_outage_pods_stay_and_evictions_are_refused() {
    let (scene, uids) = budgeted(shared(3));
    scene.budget("doomed", json!({"maxUnavailable": 1}));
    scene.daemonset("doomed", 3, json!({}));
    scene.await_numbers("doomed", [3, 3, 2, 1]);
    scene.begin_outage();
    scene.launch(Component::ControllerManager);
    assert_refuses_evictions(&scene);
    scene.delete("daemonsets/doomed");
    scene.add_node(json!({}));
    scene.await_pods("agent", 4);
    scene
        .kubectl("delete pods --all -n daemonset-scale")
        .success();
    eventually("our own new pods", 2, || scene.replicas().len());
    holds_for(3, "the first pods", true, || {
        scene.uids("agent").is_superset(&uids)
    });

    scene.end_outage();
    scene.await_agent(4);
    scene.await_pods("doomed", 0);
    assert!(scene.uids("agent").is_superset(&uids));
}

#[test]
fn the_apiservice_is_deleted_in_an_outage_and_installed_again() {
    let (scene, uids) = budgeted(own(3));
    scene.begin_outage();
    scene.admin.delete(API_SERVICE);
    eventually("our API", 404, || scene.admin.fetch(API).code);
    // It makes the garbage collector look up the owner of every pod.
    scene.launch(Component::ControllerManager);
    assert_refuses_evictions(&scene);
    holds_for(5, "the pods", uids.clone(), || scene.uids("agent"));
    scene.kubectl("apply -k manifests").success();
    scene.end_outage();
    scene.await_agent(3);
    assert_eq!(scene.uids("agent"), uids);
}

#[test]
fn without_the_apiservice_we_unlink() {
    let (scene, uids) = budgeted(own(3));
    scene.admin.delete(API_SERVICE);
    eventually("linked pods, and the mark", (0, false), || {
        (scene.linked("agent"), has_mark(&scene, "agent"))
    });
    let states = scene.admin.record(&scene.path("pods"));
    scene.add_node(json!({}));
    scene.await_pods("agent", 4);
    eventually("the new pod's states", false, || states.states().is_empty());
    holds_for(2, "a link on the new pod", false, || {
        states.states().iter().any(is_linked)
    });
    assert_refuses_evictions(&scene);
    scene.kubectl("apply -k manifests").success();
    scene.await_agent(4);
    assert!(scene.uids("agent").is_superset(&uids));
}

#[test]
fn our_rights_are_revoked_and_restored() {
    let (scene, uids) = budgeted(own(3));
    scene
        .kubectl(
            "delete clusterrolebindings,rolebindings -A -l app.kubernetes.io/name=daemonset-scale",
        )
        .success();
    // An open watch outlives the right to it, so each replica goes blind in its own time.
    for replica in scene.replicas() {
        eventually("a read with no watch and no live read", 503, || {
            scene
                .proxied_admin(&replica)
                .fetch(&scene.view("daemonsets/agent/scale"))
                .code
        });
    }
    assert_eq!(
        scene.admin.fetch(&scene.view("daemonsets/absent")).code,
        503,
        "absence is never a guess"
    );
    scene.add_node(json!({}));
    scene.await_pods("agent", 4);
    assert_refuses_evictions(&scene);
    scene.kubectl("apply -k manifests").success();
    scene.await_agent(4);
    assert!(scene.uids("agent").is_superset(&uids));
}
