//! A node that is deleted or broken keeps to the zones too.

use serde_json::json;
use testbed::{
    Json, Scene, eventually,
    guard::{ZONE, annotation, in_zone},
};

use crate::{assert_has, check, codes, own, shared};

/// Two nodes in each of the zones a and b, of which one zone may be down.
fn two_zones(scene: Scene) -> Scene {
    for zone in ["a", "a", "b", "b"] {
        scene.add_node(in_zone(zone));
    }
    scene.daemonset("agent", 4, json!({}));
    scene.guard(
        "agent",
        json!({"maxUnavailable": "100%"}),
        annotation("one-at-a-time", ZONE),
    );
    scene.await_guard_pods(4);
    scene
}

fn await_room(scene: &Scene, node: &str) {
    eventually(&format!("room for {node}"), 201, || {
        scene.evict_guard_pod(node, "dryRun=All").code
    });
}

#[test]
fn a_node_that_is_deleted_with_no_drain_keeps_its_place_until_its_own_zone_replaces_it() {
    let scene = two_zones(own(0));
    scene.remove_node("worker-0");
    eventually("the reservations", ["worker-0"], || scene.reserved());
    scene.only_pod_on(&scene.add_node(in_zone("b")));
    scene.begin_outage();
    scene.end_outage();
    scene.await_answer();
    scene.await_closed(
        "worker-2",
        "and a is. Deleted and not yet replaced: worker-0.",
    );
    scene.add_node(in_zone("a"));
    await_room(&scene, "worker-2");

    // No replica sees these go, so their zone is not known. One of them has a replacement already.
    scene.await_guard_pods(5);
    scene.begin_outage();
    scene.kubectl("delete node worker-3 worker-4").success();
    scene.end_outage();
    scene.await_answer();
    scene.await_closed("worker-1", "(no label) is. Deleted and not yet replaced");
    scene.merge(
        "poddisruptionbudgets/agent",
        annotation("replacement-timeout", "0s"),
    );
    await_room(&scene, "worker-1");
}

#[test]
fn a_surge_upgrade_never_waits_for_the_timeout() {
    let scene = shared(3);
    scene.guarded_agent(3, json!({"maxUnavailable": 1}));
    eventually("the stored size", true, || {
        scene.admin.get(&format!(
            "{}/daemonset-scale-guard",
            testbed::guard::CONFIG_MAPS
        ))["data"]["reservations"]
            .text()
            .contains("/agent\":3")
    });
    for _ in 0..2 {
        scene.add_node(json!({}));
    }
    scene.await_guard_pods(5);
    for node in ["worker-0", "worker-1", "worker-2"] {
        scene.await_admission(node);
        scene.remove_node(node);
    }
    scene.await_closed("worker-3", "Deleted and not yet replaced: worker-2.");
}

#[test]
fn a_broken_node_is_set_aside_until_a_time() {
    let scene = two_zones(shared(0));
    scene.await_admission("worker-0");
    scene.kill_node("worker-0");
    scene.merge_node("worker-0", annotation("ignore-until", "next week"));
    eventually("the Event", true, || {
        scene
            .node_events("worker-0")
            .contains(&"InvalidAnnotation".into())
    });
    assert_eq!(
        codes(&check(&scene, "-o json").json(), "install"),
        ["InvalidIgnoreUntil"]
    );
    scene.await_closed("worker-2", "Dead (NotReady or unreachable): worker-0.");

    scene.merge_node(
        "worker-0",
        annotation("ignore-until", "2099-01-01T00:00:00Z"),
    );
    await_room(&scene, "worker-2");
    scene.await_numbers("agent", [3, 3, 0, 3]);
    let report = check(&scene, "-o json").json();
    assert_eq!(codes(&report, "install"), ["NodesSetAside"]);
    assert_has(
        report["findings"][0]["message"].text(),
        "worker-0 until 2099-01-01T00:00:00Z",
    );

    let soon = k8s_openapi::jiff::Timestamp::now() + std::time::Duration::from_secs(3);
    scene.merge_node("worker-0", annotation("ignore-until", soon.to_string()));
    scene.await_closed("worker-2", "Dead (NotReady or unreachable): worker-0.");
    scene.await_numbers("agent", [4, 3, 0, 3]);
}
