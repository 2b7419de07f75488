//! Linking many running pods, against resistance.

use std::time::Duration;

use serde_json::json;
use testbed::{
    Json, Scene, eventually,
    objects::{is_linked, pod_path},
    tap::Fault,
};

use crate::{assert_has, owners, shared};

fn patches_of(scene: &Scene, pod: &str) -> usize {
    scene
        .audit()
        .iter()
        .filter(|call| call.is_our_write() && call.resource == "pods" && call.name == pod)
        .count()
}

#[test]
fn linking_and_unlinking_resume_after_a_kill() {
    let scene = shared(30);
    scene.daemonset("agent", 30, json!({}));
    let original = owners(&scene, "agent");
    let leader = scene.leader();
    leader.tap().inject(Fault::HoldPatchesAfter(12));
    scene.budget("agent", json!({"maxUnavailable": 1}));
    eventually("linked pods", 12, || scene.linked("agent"));
    leader.signal("KILL");
    scene.inject(Fault::None);
    scene.await_agent(30);

    scene.inject(Fault::HoldPatchesAfter(12));
    scene.delete("poddisruptionbudgets/agent");
    eventually("linked pods", 18, || scene.linked("agent"));
    scene.begin_outage();
    scene.inject(Fault::None);
    scene.end_outage();
    eventually("the references", original, || owners(&scene, "agent"));
}

#[test]
fn retry_after_is_respected() {
    let scene = shared(30);
    scene.daemonset("agent", 30, json!({}));
    let leader = scene.leader();
    leader.tap().inject(Fault::Throttle);
    scene.budget("agent", json!({"maxUnavailable": 1}));
    let refusals = testbed::wait_for("a second round", || {
        Some(leader.tap().throttled())
            .filter(|all| all.len() > 10)
            .ok_or("one")
    });
    assert!(
        refusals[10] - refusals[0] >= Duration::from_secs(2),
        "ten are in flight at most, and then it waits"
    );
    leader.tap().inject(Fault::None);
    scene.await_agent(30);
    assert_eq!(scene.events("LinkFailed").len(), 0);
}

#[test]
fn one_refused_pod_neither_stalls_the_rest_nor_spins() {
    let scene = shared(12);
    scene.daemonset("agent", 12, json!({}));
    let stubborn = scene.pods("agent").remove(0);
    // A webhook that cannot be reached, and fails closed.
    let webhooks = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
    let webhook = json!({
        "name": "veto.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"url": format!("https://{}:1", scene.ip(252))},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["UPDATE"]}],
        "matchConditions": [{"name": "one", "expression": format!("request.name == '{}'", stubborn.name())}],
    });
    scene.admin.create(
        webhooks,
        &json!({"metadata": {"name": "veto"}, "webhooks": [webhook]}),
    );
    let probe = format!("{}?dryRun=All", pod_path(&stubborn));
    eventually("the veto", 500, || {
        scene
            .admin
            .patch(&probe, testbed::client::MERGE, &json!({}))
            .code
    });

    scene.budget("agent", json!({"maxUnavailable": 1}));
    let event = testbed::wait_for("an Event", || {
        scene.events("LinkFailed").pop().ok_or("none")
    });
    assert_eq!(
        event["involvedObject"]["uid"],
        scene.get("daemonsets/agent").uid()
    );
    assert_has(event["message"].text(), stubborn.name());
    assert_has(event["message"].text(), "veto.example.com");
    eventually("linked pods", 11, || scene.linked("agent"));
    assert!((3..8).contains(&patches_of(&scene, stubborn.name())));
    eventually("pending pods", 1.0, || {
        scene.leader().metric("pending_pods")
    });
    scene.await_numbers("agent", [12, 12, 11, 1]);
    scene.admin.delete(&format!("{webhooks}/veto"));
    scene.await_agent(12);
}

#[test]
fn a_new_pod_does_not_wait_for_a_refused_siblings_back_off() {
    let scene = shared(2);
    scene.daemonset("agent", 2, json!({}));
    let refused = scene.pods_on("worker-0").remove(0);
    let _policy = scene.refuse_updates(
        &["pods"],
        &format!("object.metadata.name == '{}'", refused.name()),
        "not on this node",
    );
    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.daemonset("free", 2, json!({}));
    scene.budget("free", json!({"maxUnavailable": 1}));
    // The sixth try comes after 31 s, and the seventh 32 s later.
    eventually("tries of the refused pod", true, || {
        patches_of(&scene, refused.name()) >= 6
    });

    // Each new pod waits a second for its link, so the sibling was due before the last of these.
    let nodes = [(); 3].map(|()| {
        let node = scene.add_node(json!({}));
        let is_free = |pod: &&serde_json::Value| pod["metadata"]["labels"]["app"] == "free";
        eventually("a link on a later pod", true, || {
            scene.pods_on(&node).iter().filter(is_free).any(is_linked)
        });
        node
    });
    assert!(scene.pods_on(&nodes[0]).iter().all(is_linked));
}

#[test]
fn a_link_that_keeps_being_undone_is_reported_and_slows_down() {
    let scene = shared(1);
    scene.daemonset("agent", 1, json!({}));
    let original = scene.pods("agent").remove(0);
    scene.budget("agent", json!({"maxUnavailable": 1}));
    let event = testbed::wait_for("an Event", || {
        if is_linked(&scene.pods("agent")[0]) {
            scene.admin.merge(
                &pod_path(&original),
                &json!({"metadata": {"ownerReferences": original["metadata"]["ownerReferences"]}}),
            );
        }
        scene.events("LinkUndone").pop().ok_or("none")
    });
    assert_has(event["message"].text(), "backing off");
    assert!((2..8).contains(&patches_of(&scene, original.name())));
    scene.await_agent(1);
    assert_eq!(scene.pods("agent")[0].uid(), original.uid());
}
