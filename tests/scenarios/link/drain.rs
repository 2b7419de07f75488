//! `kubectl drain --ignore-daemonsets` does what it does without us. No drain here is tried twice.

use std::thread;

use serde_json::{Value, json};
use testbed::{
    Scene, eventually, holds_for,
    objects::{is_linked, merged, review},
    process::{Outcome, run},
    tap::Fault,
    tools::Tool,
};

use crate::{assert_has, assert_never_failed, owners, shared};

fn drain(scene: &Scene, version: &str, arguments: &str) -> Outcome {
    let kubectl = Tool::kubernetes("kubectl", version).unwrap().path();
    run(scene
        .command(kubectl)
        .args(["drain", "--ignore-daemonsets"])
        .args(arguments.split_whitespace()))
}

/// The emptyDir stops a drain that does not recognise a DaemonSet pod, and the budget stops one that evicts.
fn blocking_agent(scene: &Scene, pods: usize) {
    scene.daemonset(
        "agent",
        pods,
        json!({"spec": {"template": {"spec": {"volumes": [{"name": "scratch", "emptyDir": {}}]}}}}),
    );
    scene.budget("agent", json!({"maxUnavailable": 0}));
    eventually("linked pods", pods, || scene.linked("agent"));
    let pods = pods.try_into().unwrap();
    scene.await_numbers("agent", [pods, pods, pods, 0]);
}

#[track_caller]
fn assert_drains(scene: &Scene, nodes: &str) {
    let outcome = drain(scene, "1.34", &format!("{nodes} --timeout=60s"));
    assert_has(&outcome.stderr, "ignoring DaemonSet-managed Pods");
    assert!(!outcome.success().contains("evict"));
}

fn pod_on(scene: &Scene, node: &str) -> Value {
    scene.pods_on(node).remove(0)
}

#[test]
fn one_node_several_at_once_and_all_of_them() {
    let scene = shared(8);
    blocking_agent(&scene, 8);
    let (uids, states) = (
        scene.uids("agent"),
        scene.admin.record(&scene.path("poddisruptionbudgets")),
    );
    assert_drains(&scene, "worker-0");
    assert_eq!(scene.linked("agent"), 7);
    thread::scope(|scope| {
        for node in ["worker-1", "worker-2", "worker-3"] {
            scope.spawn(|| assert_drains(&scene, node));
        }
    });
    // The first four are cordoned already, so no webhook is called for them.
    assert_drains(&scene, "-l pool=worker");
    assert_eq!((scene.linked("agent"), scene.uids("agent")), (0, uids));

    scene.merge(
        "poddisruptionbudgets/agent",
        json!({"spec": {"maxUnavailable": 1}}),
    );
    scene.await_numbers("agent", [8, 8, 7, 1]);
    scene.hold_new_pods();
    assert_eq!(
        scene
            .pods("agent")
            .iter()
            .filter(|pod| scene.evict(pod) == 201)
            .count(),
        1
    );
    scene.kubectl("uncordon -l pool=worker").success();
    eventually("linked pods", 8, || scene.linked("agent"));
    assert_never_failed(&states);
    assert_eq!(scene.events("LinkUndone").len(), 0);
}

#[test]
fn a_node_cordoned_long_before_a_new_pod_on_it_and_a_dead_node() {
    let scene = shared(2);
    blocking_agent(&scene, 2);
    let states = scene.admin.record(&scene.path("pods"));
    let node = scene.add_node(json!({"spec": {"unschedulable": true}}));
    scene.await_numbers("agent", [3, 3, 3, 0]);
    // Longer than a new pod waits for its link.
    holds_for(3, "a link on the cordoned node's pod", false, || {
        states.states().iter().any(is_linked)
    });
    assert_drains(&scene, &node);

    scene.kill_node("worker-1");
    assert_drains(&scene, "worker-1");
    assert_eq!(scene.uids("agent").len(), 3);
}

#[test]
fn a_follower_that_has_not_seen_the_link_still_removes_it() {
    let scene = shared(2);
    blocking_agent(&scene, 2);
    let follower = scene.follower();
    scene.route_to(Some(&follower));
    follower.tap().inject(Fault::LagWatches("/pods"));
    let node = scene.add_node(json!({}));
    eventually("linked pods", 3, || scene.linked("agent"));
    let cordons = || follower.try_metric(r#"requests_total{route="cordon""#);
    let before = cordons();
    assert_drains(&scene, &node);
    assert!(cordons() > before);
}

#[test]
fn a_link_that_is_in_flight_during_the_cordon_does_not_land() {
    let scene = shared(2);
    blocking_agent(&scene, 2);
    let leader = scene.leader();
    scene.route_to(Some(&scene.follower()));
    assert_drains(&scene, "worker-0");
    leader.tap().inject(Fault::DelayPatches("/pods/"));
    scene.set_cordoned("worker-0", false);
    eventually("the leader's patch", 1, || leader.tap().held());
    scene.set_cordoned("worker-0", true);
    let (states, writes) = (
        scene.admin.record(&scene.path("pods")),
        scene.our_writes("pods"),
    );
    leader.tap().inject(Fault::None);
    eventually("that patch's arrival", true, || {
        scene.our_writes("pods") > writes
    });
    assert_drains(&scene, "worker-0");
    assert_eq!(states.states(), [] as [Value; 0]);
}

#[test]
fn a_dry_run_changes_nothing_and_a_forged_cordon_little() {
    let scene = shared(2);
    scene.budgeted_agent(2);
    let (before, writes) = (owners(&scene, "agent"), scene.our_writes("pods"));
    scene.kubectl("cordon worker-0 --dry-run=server").success();
    assert_eq!(
        (owners(&scene, "agent"), scene.our_writes("pods")),
        (before, writes)
    );

    let node = merged(
        scene.admin.get("/api/v1/nodes/worker-0"),
        json!({"spec": {"taints": []}}),
    );
    let forged = review(
        "Node",
        &node,
        &merged(node.clone(), json!({"spec": {"unschedulable": true}})),
    );
    let stranger = scene.direct(&scene.follower(), None);
    for _ in 0..40 {
        assert_eq!(
            stranger.create("/cordon", &forged)["response"]["allowed"],
            true
        );
    }
    // To the leader this is a cordon that is slow to be stored.
    holds_for(2, "the link", false, || {
        is_linked(&pod_on(&scene, "worker-0"))
    });
    scene.await_agent(2);
    assert!((2..=6).contains(&(scene.our_writes("pods") - writes)));
}

#[test]
fn a_cordon_outlasts_failed_calls_and_says_when_it_gives_up() {
    let scene = shared(3);
    blocking_agent(&scene, 3);
    let follower = scene.follower();
    scene.route_to(Some(&follower));
    // With the leader's patches held, only the webhook can unlink.
    scene.leader().tap().inject(Fault::DelayPatches("/pods/"));
    for (node, failing) in [("worker-0", "spec.nodeName"), ("worker-1", "/pods/")] {
        follower.tap().inject(Fault::Fail(failing, 2));
        assert_drains(&scene, node);
    }

    let before = follower.metric("cordons_incomplete_total");
    follower.tap().inject(Fault::DelayPatches("/pods/"));
    scene.set_cordoned("worker-2", true);
    assert_eq!(follower.metric("cordons_incomplete_total"), before + 1.0);
    assert_has(
        &scene.log(follower.name()),
        r#"a drain may evict them node="worker-2""#,
    );
}

#[test]
fn a_cordon_passes_while_we_are_down() {
    let scene = shared(1);
    scene.budgeted_agent(1);
    scene.begin_outage();
    scene.kubectl("cordon worker-0").success();
    assert_eq!(scene.linked("agent"), 1);
    scene.end_outage();
    eventually("linked pods", 0, || scene.linked("agent"));
}

#[test]
fn where_a_policy_refuses_the_unlink_1_34_evicts_a_linked_pod_and_keeps_to_the_budget() {
    let scene = shared(3);
    scene.daemonset("free", 3, json!({}));
    blocking_agent(&scene, 3);
    let (uids, unbudgeted) = (scene.uids("agent"), scene.uids("free"));
    let owners_change = "object.metadata.?ownerReferences != oldObject.metadata.?ownerReferences";
    let _policy = scene.refuse_updates(&["pods"], owners_change, "a pod keeps its owners");

    assert_has(&drain(&scene, "1.33", "worker-0").success(), "drained");
    assert_has(
        &drain(
            &scene,
            "1.34",
            "worker-0 --pod-selector=!pod-template-generation",
        )
        .success(),
        "drained",
    );
    assert_has(
        &drain(&scene, "1.34", "worker-0").failure(),
        "--delete-emptydir-data",
    );
    assert_has(
        &drain(
            &scene,
            "1.34",
            "worker-0 --delete-emptydir-data --timeout=3s",
        )
        .failure(),
        "violate the pod's disruption budget",
    );
    assert_eq!(scene.uids("agent"), uids);

    scene.merge(
        "poddisruptionbudgets/agent",
        json!({"spec": {"maxUnavailable": 1}}),
    );
    scene.await_agent(3);
    assert_has(
        &drain(&scene, "1.34", "worker-0 --delete-emptydir-data").success(),
        "evicted",
    );
    // It comes back on the cordoned node.
    scene.await_pods("agent", 3);
    assert_eq!(
        (
            scene.uids("agent").intersection(&uids).count(),
            scene.uids("free")
        ),
        (2, unbudgeted)
    );
}
