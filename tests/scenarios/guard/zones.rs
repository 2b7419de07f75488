//! `one-at-a-time` and `limit-per`, as the manual has them. The simulation has their edges.

use serde_json::{Value, json};
use testbed::{
    Scene, eventually,
    guard::{ZONE, annotation, in_zone},
};

use super::limit::await_held_rollout;
use crate::{assert_has, check, codes, shared, snippet};

/// With that many nodes in each of the zones a, b and c, and a DaemonSet of this name.
pub fn zoned(each: usize, daemonset: &str) -> (Scene, Vec<String>) {
    let scene = shared(0);
    let zones = ["a", "b", "c"]
        .into_iter()
        .flat_map(|zone| vec![zone; each]);
    let nodes = Vec::from_iter(zones.map(|zone| scene.add_node(in_zone(zone))));
    scene.daemonset(daemonset, nodes.len(), json!({}));
    (scene, nodes)
}

/// One of the manual's worked examples, on a DaemonSet of its name.
pub fn apply_example(scene: &Scene, name: &str) {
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
}

fn follow_example(name: &str) -> (Scene, Vec<String>) {
    let (scene, nodes) = zoned(3, name);
    apply_example(&scene, name);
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
            scene.reboot_and_uncordon(node);
        }
        eventually("reservations", [gone[2]], || scene.reserved());
        for node in waiting.iter().filter(|node| !gone.contains(node)) {
            scene.await_refusal(node, &format!("Being drained: {}.", gone[2]));
        }
        scene.reboot_and_uncordon(gone[2]);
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
