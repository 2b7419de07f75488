//! `one-at-a-time` and `limit-per`. The unit tests of the guard's decision have more of their edges.

use serde_json::{Value, json};
use testbed::{
    Scene, eventually,
    guard::{ZONE, annotation, in_zone},
    holds_for,
    objects::merged,
};

use super::limit::await_held_rollout;
use crate::{assert_has, check, codes, snippet, with_guard};

/// With that many nodes in each of the zones a, b and c, and a DaemonSet of this name.
fn zoned(each: usize, daemonset: &str) -> (Scene, Vec<String>) {
    let scene = with_guard(0);
    let zones = ["a", "b", "c"]
        .into_iter()
        .flat_map(|zone| vec![zone; each]);
    let nodes = Vec::from_iter(zones.map(|zone| scene.add_node(in_zone(zone))));
    scene.daemonset(daemonset, nodes.len(), json!({}));
    (scene, nodes)
}

fn one_zone_at_a_time(each: usize) -> Scene {
    let (scene, nodes) = zoned(each, "agent");
    scene.guard(
        "agent",
        json!({"maxUnavailable": "100%"}),
        annotation("one-at-a-time", ZONE),
    );
    scene.await_guard_pods(nodes.len());
    scene
}

/// One of the manual's worked examples, on a DaemonSet of its name.
fn follow_example(name: &str) -> (Scene, Vec<String>) {
    let (scene, nodes) = zoned(3, name);
    let in_the_namespace = format!(
        "kubectl() {{ command kubectl -n {} \"$@\"; }}",
        scene.namespace
    );
    scene
        .shell(&format!(
            "{in_the_namespace}\n{}",
            snippet("docs/usage.md", name)
        ))
        .success();
    scene.await_guard_pods(9);
    (scene, nodes)
}

#[test]
fn the_storage_example_drains_nine_nodes_in_three_waves() {
    let (scene, nodes) = follow_example("storage");
    scene.await_closed("worker-0", "Within minReadySeconds");
    scene.merge(
        "daemonsets/storage",
        json!({"spec": {"minReadySeconds": 1}}),
    );
    scene.await_numbers("storage", [9, 9, 0, 9]);
    assert_eq!(codes(&check(&scene, "-o json").json(), "/storage"), [""; 0]);

    let names = Vec::from_iter(nodes.iter().map(String::as_str));
    scene.kubectl("cordon -l pool=worker").success();
    for _ in 0..3 {
        // The order changes nothing: after the first, exactly its zone may go.
        let waiting = Vec::from_iter(names.iter().filter(|node| {
            scene.admin.get(&format!("/api/v1/nodes/{node}"))["spec"]["unschedulable"] == true
        }));
        let mut gone = Vec::new();
        eventually("drained nodes", 3, || {
            let answers = std::thread::scope(|scope| {
                let asks =
                    Vec::from_iter(waiting.iter().map(|node| {
                        scope.spawn(|| (**node, scene.evict_guard_pod(node, "").code))
                    }));
                Vec::from_iter(asks.into_iter().map(|ask| ask.join().unwrap()))
            });
            gone.extend(
                answers
                    .into_iter()
                    .filter(|(_, code)| *code == 201)
                    .map(|(node, _)| node),
            );
            gone.len()
        });
        gone.sort();
        assert!(
            names.chunks(3).any(|zone| zone == gone) && scene.reserved() == gone,
            "{gone:?}"
        );

        // The zone is whole only with its last node.
        for node in &gone[..2] {
            scene.set_cordoned(node, false);
        }
        eventually("reservations", [gone[2]], || scene.reserved());
        for node in waiting.iter().filter(|node| !gone.contains(node)) {
            scene.await_refusal(node, &format!("Being drained: {}.", gone[2]));
        }
        scene.set_cordoned(gone[2], false);
    }
}

#[test]
fn the_ingress_example_keeps_one_pod_in_each_zone() {
    let (scene, nodes) = follow_example("ingress");
    for zone in nodes.chunks(3) {
        scene.await_admission(&zone[0]);
        scene.await_admission(&zone[1]);
        scene.await_refusal(&zone[2], &format!("needs 1 healthy pod in {ZONE} "));
        assert_has(
            scene.eviction(&scene.only_pod_on(&zone[2]), "").message(),
            "needs 1 healthy pod in",
        );
    }
    let last = Vec::from_iter(nodes.chunks(3).map(|zone| scene.only_pod_on(&zone[2])));
    scene.merge(
        "daemonsets/ingress",
        json!({"spec": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": 9}}}}),
    );
    scene.start_rollout("ingress");
    await_held_rollout(&scene);
    assert!(last.iter().all(|pod| {
        scene
            .uids("ingress")
            .contains(pod["metadata"]["uid"].as_str().unwrap())
    }));
}

#[test]
fn evictions_and_rollouts_keep_to_the_zone_whose_turn_it_is() {
    let scene = one_zone_at_a_time(2);
    let pods = Vec::from_iter((0..6).map(|at| scene.only_pod_on(&format!("worker-{at}"))));
    scene.hold_new_pods();
    assert_eq!([0, 2, 1].map(|at| scene.evict(&pods[at])), [201, 429, 201]);
    scene.await_refusal("worker-2", "at a time, and a is");
    for node in ["worker-0", "worker-1"] {
        scene.only_pod_on(node);
    }
    scene.release_pods();

    scene.await_admission("worker-2");
    scene.merge(
        "daemonsets/agent",
        json!({"spec": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": 6}}}}),
    );
    let old = Vec::from_iter((0..6).map(|at| {
        scene.only_pod_on(&format!("worker-{at}"))["metadata"]["uid"]
            .as_str()
            .unwrap()
            .to_owned()
    }));
    scene.start_rollout("agent");
    let kept = || Vec::from_iter(old.iter().map(|uid| scene.uids("agent").contains(uid)));
    eventually("the old pods", [true, true, false, false, true, true], kept);
    await_held_rollout(&scene);
    assert_eq!(kept(), [true, true, false, false, true, true]);
}

#[test]
fn a_zone_stays_down_through_a_change_of_label_and_a_replacement_elsewhere() {
    let scene = one_zone_at_a_time(2);
    scene.await_admission("worker-0");
    scene.merge_node("worker-0", in_zone("b"));
    scene.await_caches();
    scene.await_refusal("worker-2", "and a is. Being drained: worker-0.");

    scene.remove_node("worker-0");
    scene.await_refusal(
        "worker-2",
        "and a is. Deleted and not yet replaced: worker-0.",
    );
    scene.hold_new_pods();
    let new = scene.only_pod_on(&scene.add_node(in_zone("c")));
    scene.await_refusal("worker-2", "and c is. Not healthy: ");

    // Broken pods in two zones stop both, and in one they stop only the others.
    let broken = scene.only_pod_on("worker-3");
    scene.set_ready(&broken, false);
    scene.await_closed("worker-4", "and b is. Not healthy: ");
    scene.set_ready(&new, true);
    scene.await_admission("worker-2");
}

#[test]
fn several_pdbs_hold_with_their_own_labels_and_a_node_without_one_goes_alone() {
    let scene = with_guard(0);
    for labels in [
        json!({ZONE: "a", "rack": "x"}),
        json!({ZONE: "a", "rack": "x"}),
        json!({ZONE: "a", "rack": "y"}),
        json!({"rack": "y"}),
        json!({"rack": "y"}),
    ] {
        scene.add_node(json!({"metadata": {"labels": labels}}));
    }
    for name in ["agent", "other"] {
        scene.daemonset(name, 5, json!({}));
    }
    let both = merged(
        annotation("one-at-a-time", ZONE),
        annotation("limit-per", "rack"),
    );
    scene.guard("agent", json!({"minAvailable": 1}), both);
    scene.guard(
        "other",
        json!({"maxUnavailable": "100%"}),
        annotation("one-at-a-time", "rack"),
    );
    scene.await_guard_pods(5);

    scene.await_admission("worker-0");
    scene.await_closed(
        "worker-1",
        "/agent. With minAvailable=1 it needs 1 healthy pod in rack x,",
    );
    scene.await_closed(
        "worker-2",
        "/other. It lets nodes be down in one rack at a time",
    );
    scene.set_cordoned("worker-0", false);
    scene.await_admission("worker-3");
    scene.await_refusal("worker-4", "and worker-3 (no label) is");
}

#[test]
fn drains_that_keep_arriving_in_one_zone_do_not_keep_its_turn() {
    let scene = one_zone_at_a_time(2);
    let (mut out, mut next) = ("worker-0", "worker-1");
    scene.await_admission(out);
    // The zone is never whole, for as long as the guard plays along.
    eventually("a refusal in the zone whose turn it is", true, || {
        scene.await_refusal("worker-2", "and a is");
        if scene
            .ask_to_drain(next)
            .message()
            .contains("worker-2 in another zone has waited longer")
        {
            return true;
        }
        scene.set_cordoned(out, false);
        eventually("reservations", [next], || scene.reserved());
        (out, next) = (next, out);
        false
    });
    scene.set_cordoned(out, false);
    eventually("reservations", 0, || scene.reserved().len());
    holds_for(2, "the late arrival", 429, || scene.ask_to_drain(next).code);
    scene.await_admission("worker-2");
    scene.set_cordoned("worker-2", false);
    scene.await_admission(next);
}

#[test]
fn a_wrong_label_is_refused_and_reported() {
    let (scene, _) = zoned(1, "agent");
    scene.guard(
        "agent",
        json!({"maxUnavailable": "100%"}),
        annotation("one-at-a-time", "zone=a\n"),
    );
    scene.await_guard_pods(3);
    let assert_reported = |cause: &str| {
        scene.await_refusal("worker-0", cause);
        assert_has(
            scene.eviction(&scene.only_pod_on("worker-1"), "").message(),
            cause,
        );
        let report = check(&scene, "-o json").json();
        assert!(
            codes(&report, "/agent").contains(&"InvalidAnnotation"),
            "{report}"
        );
        assert_has(&check(&scene, "").stdout, cause);
        let has_cause = |event: &Value| event["message"].as_str().unwrap().contains(cause);
        eventually("the Event", true, || {
            scene.events("InvalidAnnotation").iter().any(has_cause)
        });
    };
    assert_reported(r#"daemonset-scale.io/one-at-a-time is "zone=a\n", which is no label key"#);
    scene.merge(
        "poddisruptionbudgets/agent",
        annotation("one-at-a-time", "zome"),
    );
    assert_reported("none of its nodes has the label zome");
}
