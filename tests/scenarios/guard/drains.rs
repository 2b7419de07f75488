//! A guarded PDB holds against drains and node removal.

use std::thread;

use serde_json::{Value, json};
use testbed::{
    Json, Scene, eventually,
    guard::{CONFIG_MAPS, PODS, annotated, reserved_in, tolerant},
    holds_for,
    objects::{budget, merged, template, workload},
};

use crate::{assert_has, check, codes, snippet, with_guard};

pub const FOUR: [&str; 4] = ["worker-0", "worker-1", "worker-2", "worker-3"];

/// Four real drains at once. Returns the nodes that were out together, each time.
pub fn drain_all(scene: &Scene, most: usize) -> Vec<Vec<String>> {
    let uids = || {
        Vec::from_iter(
            scene
                .admin
                .list(&scene.path("pods"))
                .iter()
                .map(|pod| pod.uid().to_owned()),
        )
    };
    let (before, stored) = (uids(), scene.admin.record(CONFIG_MAPS));
    let (waves, printed) = scene.drain_together(&FOUR, || scene.guard_refusals());
    assert_has(
        &printed,
        &format!("must wait for PodDisruptionBudget {}/", scene.namespace),
    );
    assert_has(&printed, "Being drained: worker-");
    assert_eq!(
        stored
            .states()
            .iter()
            .map(|state| reserved_in(state).len())
            .max(),
        Some(most),
        "{waves:?}"
    );
    assert_eq!((waves.concat().len(), before.len(), uids()), (4, 4, before));
    assert!(waves.iter().all(|wave| wave.len() <= most), "{waves:?}");

    scene.await_guard_pods(4);
    eventually("reservations", 0, || scene.reserved().len());
    waves
}

/// One of the manual's worked examples, on a DaemonSet of its name.
fn follow_example(scene: &Scene, name: &str) {
    scene.daemonset(name, 4, tolerant());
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
    scene.await_guard_pods(4);
}

fn explain_node(scene: &Scene, node: &str) -> Value {
    scene.cli(&format!("explain node/{node} -o json")).json()["guard"].take()
}

#[test]
fn four_drains_go_as_each_kind_of_limit_allows_and_nothing_is_written_at_rest() {
    let scene = with_guard(4);
    follow_example(&scene, "storage");
    drain_all(&scene, 1);
    eventually("the Events", ["NodeReserved", "ReservationEnded"], || {
        scene.node_events("worker-0")
    });

    for (limit, numbers, most) in [
        (json!({"maxUnavailable": "30%"}), [4, 4, 2, 2], 2),
        (
            json!({"maxUnavailable": null, "minAvailable": 3}),
            [4, 4, 3, 1],
            1,
        ),
    ] {
        scene.merge("poddisruptionbudgets/storage", json!({"spec": limit}));
        scene.await_numbers("storage", numbers);
        drain_all(&scene, most);
    }

    let writes = || {
        scene
            .audit()
            .iter()
            .filter(|call| call.is_our_write() && !["leases", "events"].contains(&&*call.resource))
            .count()
    };
    eventually("linked pods", 0, || scene.linked("storage"));
    holds_for(8, "our writes", writes(), writes);
}

#[test]
fn a_node_is_reserved_for_all_its_pdbs_or_for_none() {
    let scene = with_guard(0);
    for labels in [
        json!({"left": "yes"}),
        json!({"left": "yes", "right": "yes"}),
        json!({"right": "yes"}),
        json!({"right": "yes"}),
    ] {
        scene.add_node(json!({"metadata": {"labels": labels}}));
    }
    for (name, side, pods) in [("agent", "left", 2), ("other", "right", 3)] {
        let placed = json!({"spec": {"template": {"spec": {"nodeSelector": {side: "yes"}}}}});
        // Here the annotation is on the DaemonSets.
        scene.daemonset(name, pods, merged(merged(tolerant(), placed), annotated()));
        scene.budget(name, json!({"maxUnavailable": 1}));
    }
    scene.await_guard_pods(4);

    scene.await_admission("worker-2");
    assert_has(
        scene.ask_to_drain("worker-1").message(),
        &format!("{}/other", scene.namespace),
    );
    scene.await_admission("worker-0");
    assert_eq!(scene.reserved(), ["worker-0", "worker-2"]);
    for node in FOUR.iter() {
        scene.set_cordoned(node, false);
    }
    eventually("reservations", 0, || scene.reserved().len());
    scene.await_guard_pods(4);

    let (waves, _) = scene.drain_together(&FOUR, || scene.guard_refusals());
    for wave in waves {
        let count = |nodes: &[&str]| {
            wave.iter()
                .filter(|node| nodes.contains(&node.as_str()))
                .count()
        };
        assert!(count(&FOUR[..2]) <= 1 && count(&FOUR[1..]) <= 1, "{wave:?}");
    }
}

#[test]
fn a_place_is_taken_only_by_a_real_eviction_and_freed_when_its_node_is_back_or_gone() {
    let scene = with_guard(4);
    scene.guarded_agent(4, json!({"maxUnavailable": 1}));

    // Some upgraders cordon the whole pool first.
    scene.kubectl("cordon -l pool=worker").success();
    assert_eq!(scene.decided_eviction("worker-0", "dryRun=All").code, 201);
    scene
        .kubectl("drain worker-1 --ignore-daemonsets --dry-run=server")
        .success();
    assert_eq!((scene.reserved().len(), scene.guard_pods().len()), (0, 4));
    assert_eq!(explain_node(&scene, "worker-1")["drainWaits"], false);

    // The eviction is admitted, and then the delete fails its precondition.
    let options = json!({"preconditions": {"uid": "another"}});
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "daemonset-scale-guard-worker-0"}, "deleteOptions": options});
    assert_eq!(
        scene
            .admin
            .call(
                "POST",
                &format!("{PODS}/daemonset-scale-guard-worker-0/eviction"),
                &eviction
            )
            .code,
        409
    );
    assert_eq!(scene.ask_to_drain("worker-0").code, 201, "a retry passes");

    let refusal = scene.drain("worker-1", 2).failure();
    assert_has(
        &refusal,
        "With maxUnavailable=1 it needs 3 healthy pods, and would have 2. Being drained: worker-0.",
    );
    let waiting = explain_node(&scene, "worker-1");
    assert!(
        waiting["drainWaits"] == true && refusal.contains(waiting["reason"].text()),
        "{waiting}"
    );
    assert!(explain_node(&scene, "worker-0")["reservedSince"].is_string());
    assert_has(
        &check(&scene, "").stdout,
        "Node worker-0 has been reserved since 20",
    );
    let leader = scene.leader();
    eventually("the gauges", [1.0, 3.0, 0.0], || {
        ["reserved_nodes", "guard_pods", "unguarded_nodes"].map(|gauge| leader.metric(gauge))
    });
    assert!(leader.metric("oldest_reservation_timestamp_seconds") > 0.0);

    // The first drain is given up. Then the second node is deleted, while its pod still looks Ready.
    scene.set_cordoned("worker-0", false);
    scene.await_admission("worker-1");
    assert!(scene.guard_pod("worker-0").is_some());
    assert_eq!(scene.ask_to_drain("worker-2").code, 429);
    scene.admin.delete("/api/v1/nodes/worker-1");
    scene.await_admission("worker-2");
    assert_eq!(scene.ask_to_drain("worker-3").code, 429);
    eventually("reservations", ["worker-2"], || scene.reserved());
}

#[test]
fn a_broken_node_can_always_be_drained_and_other_workloads_count() {
    let scene = with_guard(4);
    scene.guarded_agent(4, json!({"maxUnavailable": 1}));
    let pods = FOUR.map(|node| scene.pods_on(node).remove(0));
    for pod in pods[..2].iter() {
        scene.set_ready(pod, false);
    }
    eventually("the refusal", true, || {
        scene
            .decided_eviction("worker-3", "dryRun=All")
            .message()
            .contains("Not healthy: agent-")
    });
    for node in FOUR[..2].iter() {
        assert_has(&scene.drain(node, 60).success(), "drained");
    }

    // A node that is back counts by its pod's readiness again.
    for node in FOUR[..2].iter() {
        scene.set_cordoned(node, false);
    }
    eventually("reservations", 0, || scene.reserved().len());
    assert_eq!(scene.ask_to_drain("worker-3").code, 429);

    // Three replicas that cannot be scheduled use up a PDB that would otherwise have room.
    let nowhere =
        json!({"spec": {"replicas": 3, "template": {"spec": {"nodeSelector": {"pool": "none"}}}}});
    scene.create("deployments", &merged(workload("web"), nowhere));
    scene.merge(
        "poddisruptionbudgets/agent",
        json!({"spec": {"maxUnavailable": 5, "selector": {"matchLabels": null}}}),
    );
    scene.await_numbers("agent", [7, 2, 2, 0]);
    eventually("the refusal", true, || {
        scene
            .decided_eviction("worker-3", "dryRun=All")
            .message()
            .contains("needs 2 healthy")
    });
    scene.set_ready(&pods[0], true);
    scene.await_admission("worker-3");
}

#[test]
fn a_full_node_is_reported_and_a_guard_pod_gives_way_to_a_users_pod() {
    let scene = with_guard(1);
    let slots =
        |pods: &str| json!({"status": {"capacity": {"pods": pods}, "allocatable": {"pods": pods}}});
    let [full, tight] = ["1", "2"].map(|pods| scene.add_node(slots(pods)));
    scene.daemonset(
        "agent",
        3,
        merged(
            tolerant(),
            json!({"spec": {"template": {"spec": {"priorityClassName": "system-node-critical"}}}}),
        ),
    );
    scene.create(
        "poddisruptionbudgets",
        &merged(budget("agent", json!({"maxUnavailable": 1})), annotated()),
    );

    eventually("the finding", true, || {
        check(&scene, "").stdout.contains(&format!(
            "does not hold 1 node ({full}), because its guard pod has failed (OutOfpods"
        ))
    });
    eventually("the gauge", 1.0, || {
        scene.leader().metric("unguarded_nodes")
    });
    eventually("the Events", ["GuardPodFailed"], || {
        scene.node_events(&full)
    });
    scene
        .admin
        .merge(&format!("/api/v1/nodes/{full}/status"), &slots("10"));
    scene.await_guard_pods(3);

    let urgent = json!({"metadata": {"name": "urgent"}, "spec": {"priorityClassName": "system-cluster-critical", "nodeSelector": {"kubernetes.io/hostname": tight}}});
    scene.create("pods", &merged(template("urgent"), urgent));
    scene.await_pods("urgent", 1);
    assert!(scene.guard_pod(&tight).is_none());
    assert_eq!(
        codes(&check(&scene, "-o json").json(), "install"),
        ["UnguardedNodes"]
    );
}

/// One pass of Karpenter's termination controller over a tainted node: ordinary pods, then daemons, then the node.
fn terminate(scene: &Scene, node: &str) -> bool {
    let is_daemon = |pod: &Value| {
        pod["metadata"]["ownerReferences"]
            .items()
            .iter()
            .any(|owner| owner["kind"] == "DaemonSet")
    };
    let tolerates =
        |toleration: &Value| toleration["key"].is_null() && toleration["effect"] != "NoExecute";
    let mut pods = scene.admin.list(&format!(
        "/api/v1/pods?fieldSelector=spec.nodeName={node},status.phase!=Failed"
    ));
    pods.retain(|pod| !pod["spec"]["tolerations"].items().iter().any(tolerates));
    let Some(tier) = pods.iter().map(is_daemon).min() else {
        scene.admin.delete(&format!("/api/v1/nodes/{node}"));
        return true;
    };
    assert!(
        pods.iter()
            .filter(|pod| is_daemon(pod) == tier)
            .all(|pod| [201, 404, 429].contains(&scene.evict(pod)))
    );
    false
}

#[test]
fn karpenter_replaces_three_nodes_one_at_a_time_under_a_floor() {
    let scene = with_guard(4);
    follow_example(&scene, "ingress");
    scene.hold_new_pods();
    let mut leaving = FOUR[..3].to_vec();
    thread::scope(|scope| {
        for node in &leaving {
            scope.spawn(|| {
                scene.set_taints(
                    node,
                    json!([{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]),
                )
            });
        }
    });
    let mut pass = || {
        leaving.retain(|node| !terminate(&scene, node));
        leaving.len()
    };

    for left in [2, 1, 0] {
        eventually("nodes left", left, &mut pass);
        holds_for(2, "nodes left with no replacement", left, &mut pass);
        let new = scene.add_node(json!({}));
        eventually("its pod", "Running", || {
            scene
                .pods_on(&new)
                .first()
                .map_or(String::new(), |pod| pod["status"]["phase"].text().into())
        });
        holds_for(
            2,
            "nodes left while the replacement is not Ready",
            left,
            &mut pass,
        );
        scene.set_ready(&scene.pods_on(&new)[0], true);
    }
    scene.await_guard_pods(4);
}
