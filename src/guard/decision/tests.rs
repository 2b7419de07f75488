use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::*;
use crate::{
    cache::fixture::Fixture,
    names,
    pdb::{coverage::Cluster, reservations::Wait},
};

/// "go", or the refusal's cause, that many seconds from now.
fn answer_after(seconds: i64, cluster: &Fixture, node: usize) -> String {
    let snapshot = cluster.snapshot();
    let node = snapshot.node(&format!("node-{node}")).unwrap();
    let now = Timestamp::now() + SignedDuration::from_secs(seconds);
    match decide(
        &snapshot.guarded(),
        node,
        snapshot.reservations(),
        &Workloads::default(),
        now,
    ) {
        Decision::Go(_) => "go".into(),
        Decision::Wait(refusal, _) => refusal.cause,
        Decision::Read(..) => panic!("no other workload"),
    }
}

fn answer(cluster: &Fixture, node: usize) -> String {
    answer_after(0, cluster, node)
}

/// The nodes that may go, reserved ones included.
fn open_nodes(cluster: &Fixture) -> Vec<usize> {
    let exists = |node: &usize| cluster.snapshot().node(&format!("node-{node}")).is_some();
    (0..9)
        .filter(exists)
        .filter(|node| answer(cluster, *node) == "go")
        .collect()
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

fn admit(cluster: &mut Fixture, node: usize) {
    let snapshot = cluster.snapshot();
    let (node, now) = (
        snapshot.node(&format!("node-{node}")).unwrap(),
        Timestamp::now(),
    );
    let mut reservations = snapshot.reservations().clone();
    let Decision::Go(place) = decide(
        &snapshot.guarded(),
        node,
        &reservations,
        &Workloads::default(),
        now,
    ) else {
        panic!("{} may not go", node.metadata.name);
    };
    reservations.reserve(node, place, now);
    cluster.store(&reservations);
}

fn set_ready_now(cluster: &mut Fixture, node: usize, status: &str) {
    let ready =
        json!({"type": "Ready", "status": status, "lastTransitionTime": Time(Timestamp::now())});
    let pod =
        json!({"spec": {"nodeName": format!("node-{node}")}, "status": {"conditions": [ready]}});
    cluster.put_custom_pod("a", &format!("a-{node}"), pod);
}

/// Nodes 0 to 2 are in zone a, 3 to 5 in b, and 6 to 8 in c. Even ones are in the pool "even".
fn zoned(limit: Value, annotations: Value) -> Fixture {
    let mut cluster = Fixture::guarded(9, None);
    for node in 0..9 {
        let (zone, pool) = (["a", "b", "c"][node / 3], ["even", "odd"][node % 2]);
        cluster.label_node(&format!("node-{node}"), json!({"zone": zone, "pool": pool}));
    }
    cluster.put_pdb("a", limit, json!({}));
    cluster.annotate_pdb("a", annotations);
    cluster
}

fn one_zone_at_a_time() -> Fixture {
    zoned(
        json!({"maxUnavailable": "100%"}),
        json!({names::ONE_AT_A_TIME_ANNOTATION: "zone"}),
    )
}

#[test]
fn a_reserved_node_uses_the_room_whatever_happens_to_it() {
    let mut cluster = Fixture::guarded(4, None);
    admit(&mut cluster, 1);
    let words = "With maxUnavailable=1 it needs 3 healthy pods, and would have 2. Being drained: node-1. \
                 The disruption budget gains room when node-1, reserved since 20";
    assert_has(&answer(&cluster, 0), words);
    cluster.delete_pod("a-1");
    cluster.put_node(
        "node-1",
        json!({"taints": [{"key": "any", "effect": "NoSchedule"}]}),
    );
    cluster.put_daemonset("a", json!({names::GUARD_ANNOTATION: "true"}), 3);
    assert_eq!(open_nodes(&cluster), [1]);
}

#[test]
fn past_the_limit_an_unhealthy_node_goes_only_if_it_is_dead_long_broken_or_always_allowed() {
    let mut cluster = Fixture::guarded(4, None);
    set_ready_now(&mut cluster, 0, "False");
    assert_eq!(open_nodes(&cluster), [0]);
    assert_has(&answer(&cluster, 1), "Not healthy: a-0 on node-0.");
    cluster.delete_pod("a-1");
    for node in [0, 1] {
        assert_has(
            &answer_after(290, &cluster, node),
            "unhealthy for 5 minutes",
        );
        assert_eq!(answer_after(301, &cluster, node), "go");
    }
    cluster.put_node(
        "node-1",
        json!({"taints": [{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}]}),
    );
    assert_eq!(open_nodes(&cluster), [1]);
    cluster.put_pdb(
        "a",
        json!({"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}),
        json!({}),
    );
    assert_eq!(open_nodes(&cluster), [0, 1]);
}

#[test]
fn a_deleted_node_keeps_its_place_until_it_is_replaced_or_given_up() {
    let mut cluster = Fixture::guarded(4, None);
    admit(&mut cluster, 1);
    cluster.delete_node("node-1");
    let mut reservations = cluster.snapshot().reservations().clone();
    reservations.nodes.get_mut("node-1").unwrap().deleted_at = Some(Timestamp::now());
    cluster.store(&reservations);
    assert_has(
        &answer_after(290, &cluster, 0),
        "Deleted and not yet replaced: node-1.",
    );
    assert_eq!(answer_after(301, &cluster, 0), "go");
    cluster.annotate_pdb("a", json!({names::REPLACEMENT_TIMEOUT_ANNOTATION: "0s"}));
    assert_eq!(answer(&cluster, 0), "go");

    cluster.annotate_pdb("a", json!({}));
    cluster.cordon("node-4", false);
    assert_has(&answer(&cluster, 0), "would have 2. No pod on: node-4.");
    cluster.put_pod("a", 4, false, true);
    assert_eq!(answer(&cluster, 0), "go");
}

#[test]
fn a_node_that_was_never_reserved_frees_its_place_unless_there_is_a_floor() {
    let [without, with] = [None, Some(4)].map(|floor| {
        let mut cluster = Fixture::guarded(4, floor);
        cluster.delete_node("node-1");
        answer(&cluster, 0)
    });
    assert_eq!(without, "go");
    assert_has(&with, "1 node below daemonset-scale.io/min-replicas=4");
}

#[test]
fn one_zone_goes_at_a_time_and_a_reserved_node_stays_in_its_zone() {
    let mut cluster = one_zone_at_a_time();
    admit(&mut cluster, 3);
    assert_eq!(open_nodes(&cluster), [3, 4, 5]);
    assert_has(
        &answer(&cluster, 0),
        "one zone at a time, and b has some. Being drained: node-3.",
    );
    cluster.label_node("node-3", json!({}));
    assert_eq!(open_nodes(&cluster), [3, 4, 5]);
    cluster.label_node("node-3", json!({"zone": "a"}));
    assert_eq!(open_nodes(&cluster), [3]);

    cluster.delete_node("node-3");
    assert_eq!(open_nodes(&cluster), [4, 5]);
    cluster.label_node("node-9", json!({"zone": "c"}));
    assert_eq!(
        open_nodes(&cluster),
        [6, 7, 8],
        "its replacement has no pod yet"
    );
}

#[test]
fn a_broken_pod_gives_its_zone_the_turn_and_two_zones_stop_all() {
    let mut cluster = one_zone_at_a_time();
    set_ready_now(&mut cluster, 0, "False");
    assert_eq!(open_nodes(&cluster), [0, 1, 2]);
    set_ready_now(&mut cluster, 3, "False");
    assert_eq!(open_nodes(&cluster), [0; 0]);
    assert_eq!(answer_after(301, &cluster, 3), "go");
}

#[test]
fn a_node_without_the_label_is_a_zone_of_its_own() {
    let mut cluster = one_zone_at_a_time();
    for node in ["node-0", "node-1"] {
        cluster.label_node(node, json!({}));
    }
    admit(&mut cluster, 0);
    assert_eq!(open_nodes(&cluster), [0]);
}

#[test]
fn the_limit_holds_in_each_zone_and_in_all_and_beside_turns() {
    let mut cluster = zoned(
        json!({"minAvailable": 1}),
        json!({names::LIMIT_PER_ANNOTATION: "zone"}),
    );
    for node in [0, 1, 3] {
        admit(&mut cluster, node);
    }
    assert_has(
        &answer(&cluster, 2),
        "needs 1 healthy pod in zone a, and would have 0. Being drained: node-0, node-1. The",
    );
    assert_eq!(answer(&cluster, 4), "go");

    let mut cluster = zoned(
        json!({"maxUnavailable": 1}),
        json!({names::LIMIT_PER_ANNOTATION: "zone"}),
    );
    admit(&mut cluster, 0);
    assert_eq!(open_nodes(&cluster), [0], "it only narrows");

    let both =
        json!({names::ONE_AT_A_TIME_ANNOTATION: "pool", names::LIMIT_PER_ANNOTATION: "zone"});
    let mut cluster = zoned(json!({"minAvailable": 2}), both);
    admit(&mut cluster, 0);
    assert_eq!(open_nodes(&cluster), [0, 4, 6, 8]);
    let snapshot = cluster.snapshot();
    let count = snapshot.guarded()[0]
        .estimate(snapshot.reservations(), Timestamp::now())
        .unwrap();
    assert_eq!(Room::of(&count).size(), 2);
    let mut closed = nodes_without_room(&count, Timestamp::now());
    closed.retain(|node| *node != "node-0");
    assert_eq!(closed.len(), 5);
}

#[test]
fn a_wrong_label_closes_the_pdb() {
    for (label, cause) in [
        ("zone=a", "is \"zone=a\", which is no label key"),
        ("zome", "none of its nodes has the label zome"),
    ] {
        for annotation in [names::ONE_AT_A_TIME_ANNOTATION, names::LIMIT_PER_ANNOTATION] {
            assert_has(
                &answer(
                    &zoned(
                        json!({"maxUnavailable": "100%"}),
                        json!({annotation: label}),
                    ),
                    0,
                ),
                cause,
            );
        }
    }
}

#[test]
fn a_late_arrival_queues_behind_another_zone_that_waits_for_its_turn() {
    let mut cluster = one_zone_at_a_time();
    let set_waits = |cluster: &mut Fixture, nodes: &[(&str, bool)]| {
        let mut reservations = cluster.snapshot().reservations().clone();
        let since = Timestamp::now();
        let wait = |is_for_turn| Wait {
            uid: String::new(),
            since,
            asked_at: since,
            pdb: "n/a".into(),
            is_for_turn,
            counts: Default::default(),
        };
        reservations.waits = nodes
            .iter()
            .map(|(node, is_for_turn)| (node.to_string(), wait(*is_for_turn)))
            .collect();
        cluster.store(&reservations);
    };
    admit(&mut cluster, 0);
    set_waits(&mut cluster, &[("node-3", true), ("node-1", false)]);
    assert_eq!(
        [answer_after(60, &cluster, 1), answer_after(10, &cluster, 2)],
        ["go"; 2]
    );
    assert_has(
        &answer_after(60, &cluster, 2),
        "node-3 in another zone has waited longer",
    );

    set_waits(&mut cluster, &[("node-3", false)]);
    assert_eq!(
        answer_after(60, &cluster, 2),
        "go",
        "that node waits for something else"
    );
    set_ready_now(&mut cluster, 1, "False");
    set_waits(&mut cluster, &[("node-3", true)]);
    assert_eq!(
        answer_after(60, &cluster, 2),
        "go",
        "that node waits for a broken pod"
    );
}
