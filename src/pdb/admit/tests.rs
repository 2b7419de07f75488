use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::SignedDuration};
use serde_json::{Value, json};

use super::*;
use crate::{
    cache::fixture::Fixture,
    names,
    pdb::{node_state::NodeState, reservations::Wait},
};

fn verdict_after(seconds: i64, cluster: &Fixture, disruption: Disruption) -> Verdict {
    let snapshot = cluster.snapshot();
    let now = snapshot.now() + SignedDuration::from_secs(seconds);
    super::admit(
        &snapshot,
        &Workloads::default(),
        snapshot.reservations(),
        disruption,
        now,
    )
}

/// "go", or why not.
fn in_words(verdict: Verdict) -> String {
    match verdict {
        Verdict::Go(_) => "go".into(),
        Verdict::Wait(reasons) => {
            Vec::from_iter(reasons.into_iter().map(|reason| reason.cause)).join(" ")
        }
        other => format!("{other:?}"),
    }
}

/// To a drain that many seconds from now.
fn answer_after(seconds: i64, cluster: &Fixture, node: usize) -> String {
    let node = cluster.snapshot().node(&format!("node-{node}")).unwrap();
    in_words(verdict_after(seconds, cluster, Disruption::Drain(node)))
}

fn answer(cluster: &Fixture, node: usize) -> String {
    answer_after(0, cluster, node)
}

fn eviction(cluster: &Fixture, pod: &str) -> String {
    let pdb = cluster.snapshot().pdbs().get("n", "a").unwrap();
    in_words(verdict_after(0, cluster, Disruption::Eviction(pdb, pod)))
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
    let node = cluster.snapshot().node(&format!("node-{node}")).unwrap();
    match verdict_after(0, cluster, Disruption::Drain(node)) {
        Verdict::Go(Some((reservations, _))) => cluster.store(&reservations),
        other => panic!("{other:?}"),
    }
}

/// By a kubelet whose clock is an hour behind.
fn set_ready_now(cluster: &mut Fixture, node: usize, status: &str) {
    let ready = json!({"type": "Ready", "status": status, "lastTransitionTime": Time(Timestamp::now() - SignedDuration::from_hours(1))});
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
    // By the clock of another replica, which is an hour behind.
    let since = Timestamp::now() - SignedDuration::from_hours(1);
    cluster.set_state("node-1", NodeState::AwaitingReplacement { since });
    assert_has(
        &answer_after(290, &cluster, 0),
        "Deleted and not yet replaced: node-1.",
    );
    assert_eq!(answer_after(301, &cluster, 0), "go");
    cluster.annotate_pdb("a", json!({names::REPLACEMENT_TIMEOUT_ANNOTATION: "0s"}));
    assert_eq!(answer(&cluster, 0), "go");

    cluster.annotate_pdb("a", json!({}));
    cluster.cordon("node-4", false);
    assert_has(
        &answer(&cluster, 0),
        "Deleted and not yet replaced: node-1. No pod on: node-4.",
    );
    cluster.put_pod("a", 4, false, true);
    assert_eq!(answer(&cluster, 0), "go");
}

fn lose(cluster: &mut Fixture, node: usize) {
    cluster.delete_node(&format!("node-{node}"));
    assert_has(&answer(cluster, 8), "has just been deleted");
    let (snapshot, uids) = (cluster.snapshot(), [format!("uid-of-node-{node}")]);
    let recorded = lost::record(
        &snapshot.guarded(),
        &uids,
        snapshot.reservations(),
        snapshot.now(),
    );
    cluster.store(&recorded);
}

/// With a Ready pod.
fn join(cluster: &mut Fixture, node: usize, zone: &str, age: SignedDuration) {
    let metadata =
        json!({"labels": {"zone": zone}, "creationTimestamp": Time(Timestamp::now() - age)});
    cluster.put_custom_node(&format!("node-{node}"), json!({"metadata": metadata}));
    cluster.put_pod("a", node, false, true);
}

#[test]
fn a_lost_node_keeps_its_place_until_its_own_zone_replaces_it() {
    let mut cluster = one_zone_at_a_time();
    lose(&mut cluster, 0);
    join(&mut cluster, 9, "b", SignedDuration::ZERO);
    assert_eq!(open_nodes(&cluster), [1, 2]);
    assert_eq!(answer_after(301, &cluster, 8), "go");
    join(&mut cluster, 10, "a", SignedDuration::ZERO);
    assert_eq!(answer(&cluster, 8), "go");
}

#[test]
fn nodes_missing_below_the_floor_are_a_zone_of_their_own() {
    let mut cluster = one_zone_at_a_time();
    cluster.put_daemonset("a", json!({names::FLOOR_ANNOTATION: "10"}), 9);
    assert_eq!(open_nodes(&cluster), [0; 0]);
    assert_has(
        &answer(&cluster, 0),
        "1 node below daemonset-scale.io/min-replicas=10",
    );
}

#[test]
fn a_replacement_that_came_first_counts_once_while_it_is_new_or_the_other_node_is_out_of_service() {
    for (minutes, is_cordoned, is_replaced) in
        [(1, false, true), (20, true, true), (20, false, false)]
    {
        let mut cluster = Fixture::guarded(4, None);
        cluster.store(&Reservations {
            sizes: [("n/a".into(), 4)].into(),
            ..Reservations::default()
        });
        cluster.cordon("node-0", is_cordoned);
        join(&mut cluster, 4, "", SignedDuration::from_mins(minutes));
        admit(&mut cluster, 0);
        cluster.delete_node("node-0");
        assert_eq!(
            answer(&cluster, 1) == "go",
            is_replaced,
            "{minutes} {is_cordoned}"
        );
        if is_replaced {
            admit(&mut cluster, 1);
            cluster.delete_node("node-1");
            assert_has(
                &answer(&cluster, 2),
                "Deleted and not yet replaced: node-1.",
            );
        }
    }
}

#[test]
fn the_old_pods_ready_status_proves_nothing_of_a_node_that_registers_again() {
    let mut cluster = Fixture::guarded(9, None);
    lose(&mut cluster, 0);
    cluster.put_custom_node("node-0", json!({"metadata": {"uid": "new"}}));
    assert_has(&answer(&cluster, 1), "Not healthy: a-0 on node-0.");
    assert_eq!(answer_after(181, &cluster, 1), "go");
    set_ready_now(&mut cluster, 0, "False");
    set_ready_now(&mut cluster, 0, "True");
    assert_eq!(answer(&cluster, 1), "go");
}

#[test]
fn a_node_that_is_set_aside_does_not_count_while_it_is_down_and_the_time_has_not_come() {
    let mut cluster = zoned(
        json!({"maxUnavailable": 1}),
        json!({names::ONE_AT_A_TIME_ANNOTATION: "zone"}),
    );
    cluster.put_daemonset("a", json!({names::FLOOR_ANNOTATION: "9"}), 9);
    set_ready_now(&mut cluster, 0, "False");
    let mut is_open = |value: &str, seconds| {
        let metadata = json!({"labels": {"zone": "a"}, "annotations": {names::IGNORE_UNTIL_ANNOTATION: value}});
        cluster.put_custom_node("node-0", json!({"metadata": metadata}));
        answer_after(seconds, &cluster, 8) == "go"
    };
    let soon = (Timestamp::now() + SignedDuration::from_secs(60)).to_string();
    assert_eq!(
        [
            is_open("next week", 0),
            is_open(&soon, 61),
            is_open(&soon, 0)
        ],
        [false, false, true]
    );
}

fn rollout_after(seconds: i64, cluster: &Fixture, at: usize) -> String {
    let pod = Fixture::pod(
        "a",
        &format!("a-{at}"),
        json!({"spec": {"nodeName": format!("node-{at}")}}),
    );
    in_words(verdict_after(seconds, cluster, Disruption::Rollout(&pod)))
}

#[test]
fn a_pdb_that_allows_nothing_lets_one_pod_roll_at_a_time() {
    let mut cluster = Fixture::guarded(3, None);
    cluster.put_pdb("a", json!({"maxUnavailable": 0}), json!({}));
    assert_eq!(rollout_after(0, &cluster, 0), "go");
    cluster.delete_pod("a-0");
    assert_has(&rollout_after(0, &cluster, 1), "No pod on: node-0.");
}

#[test]
fn a_rollout_finishes_a_zone_first_unless_its_controller_does_not_come_to_it() {
    let mut cluster = one_zone_at_a_time();
    let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    let new = json!({"metadata": {"labels": {"pod-template-generation": "2"}}, "spec": {"nodeName": "node-3"}, "status": ready});
    cluster.put_custom_pod("a", "a-3", new);
    assert_has(&rollout_after(0, &cluster, 0), "b has old pods left");
    assert_eq!(
        [
            rollout_after(0, &cluster, 4),
            rollout_after(61, &cluster, 0)
        ],
        ["go"; 2]
    );
}

#[test]
fn one_zone_goes_at_a_time_and_a_reserved_node_stays_in_its_zone() {
    let mut cluster = one_zone_at_a_time();
    admit(&mut cluster, 3);
    assert_eq!(open_nodes(&cluster), [3, 4, 5]);
    assert_has(
        &answer(&cluster, 0),
        "one zone may be down at a time, and b is. Being drained: node-3.",
    );
    cluster.label_node("node-3", json!({}));
    assert_eq!(open_nodes(&cluster), [3, 4, 5]);
    cluster.label_node("node-3", json!({"zone": "a"}));
    assert_eq!(open_nodes(&cluster), [3]);

    cluster.delete_node("node-3");
    assert_eq!(open_nodes(&cluster), [4, 5]);
    cluster.label_node("node-9", json!({"zone": "b"}));
    cluster.put_pod("a", 9, false, false);
    assert_has(
        &answer(&cluster, 0),
        "and b is. Not healthy: a-9 on node-9. The",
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
    let (room, now) = (Room::of(&count), snapshot.now());
    let closed = Vec::from_iter(
        Loss::of_each_node(&count, now)
            .filter(|loss| loss.node != Some("node-0") && refusal(&room, loss, now).is_some()),
    );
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
            since,
            asked_at: since,
            pdb: "n/a".into(),
            is_for_turn,
            for_pod: None,
            is_in_service: false,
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

fn note_wait(cluster: &mut Fixture, node: usize, pdb: &str, is_in_service: bool) {
    let (mut stored, now) = (
        cluster.snapshot().reservations().clone(),
        cluster.snapshot().now(),
    );
    let wait = Wait {
        since: now,
        asked_at: now,
        pdb: pdb.into(),
        is_for_turn: pdb == "n/a",
        for_pod: None,
        is_in_service,
    };
    stored.waits.insert(format!("node-{node}"), wait);
    cluster.store(&stored);
}

/// Stores the last turn as the leader does, that many seconds from now, and then ends every reservation.
fn release_all_after(seconds: i64, cluster: &mut Fixture) {
    let snapshot = cluster.snapshot();
    let (mut stored, now) = (
        snapshot.reservations().clone(),
        snapshot.now() + SignedDuration::from_secs(seconds),
    );
    let count = snapshot.guarded()[0]
        .estimate(snapshot.reservations(), now)
        .unwrap();
    stored.pdbs.get_mut("n/a").unwrap().last_turn = turns::last(&count, now);
    stored.nodes.clear();
    cluster.store(&stored);
}

#[test]
fn a_zone_keeps_its_turn_for_a_node_that_another_pdb_has_held_but_not_for_good() {
    let mut cluster = one_zone_at_a_time();
    admit(&mut cluster, 0);
    note_wait(&mut cluster, 3, "n/a", false);
    note_wait(&mut cluster, 1, "n/other", false);
    for _ in 0..2 {
        release_all_after(0, &mut cluster);
        assert_has(
            &answer(&cluster, 3),
            "node-1 is left in the zone that has it",
        );
        assert_eq!(open_nodes(&cluster), [0, 1, 2]);
    }
    release_all_after(31, &mut cluster);
    assert_eq!(answer(&cluster, 3), "go");
}

#[test]
fn a_node_that_came_late_keeps_no_turn_for_its_zone() {
    let mut cluster = one_zone_at_a_time();
    admit(&mut cluster, 0);
    note_wait(&mut cluster, 3, "n/a", false);
    cluster.set_clock(Timestamp::now() + SignedDuration::from_secs(25));
    note_wait(&mut cluster, 1, "n/other", false);
    release_all_after(0, &mut cluster);
    assert_eq!(answer(&cluster, 3), "go");
    assert_has(
        &answer(&cluster, 1),
        "node-3 in another zone has waited longer",
    );
}

#[test]
fn a_node_in_service_that_has_stopped_asking_soon_holds_up_nobody() {
    let mut cluster = one_zone_at_a_time();
    admit(&mut cluster, 0);
    note_wait(&mut cluster, 1, "n/other", true);
    release_all_after(0, &mut cluster);
    assert_has(&answer_after(8, &cluster, 3), "node-1 is left");
    assert_eq!(answer_after(10, &cluster, 3), "go");
}

#[test]
fn a_refusal_tells_its_blockers_apart_and_promises_room_only_for_a_single_one() {
    let mut cluster = Fixture::guarded(9, None);
    cluster.put_pdb("a", json!({"maxUnavailable": 3}), json!({}));
    let booted =
        |id| json!({"spec": {"unschedulable": true}, "status": {"nodeInfo": {"bootID": id}}});
    for node in 0..3 {
        cluster.put_custom_node(&format!("node-{node}"), booted("first"));
        admit(&mut cluster, node);
    }
    cluster.put_custom_node("node-1", booted("second"));
    cluster.delete_node("node-2");
    cluster.put_node(
        "node-3",
        json!({"taints": [{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}]}),
    );
    for node in [3, 4] {
        set_ready_now(&mut cluster, node, "False");
    }
    assert_has(
        &answer(&cluster, 8),
        "Being drained: node-0. Dead (NotReady or unreachable): node-3. Back but still cordoned: node-1. \
         Deleted and not yet replaced: node-2. Not healthy: a-4 on node-4. \
         The disruption budget needs at least 3 of those pods back.",
    );

    let mut cluster = one_zone_at_a_time();
    for node in [0, 3] {
        set_ready_now(&mut cluster, node, "False");
    }
    assert_has(
        &answer(&cluster, 8),
        "and a, b are. Not healthy: a-0 on node-0, a-3 on node-3. The disruption budget needs at least 2 of",
    );
}

#[test]
fn an_evicted_pod_uses_the_room_and_a_reserved_nodes_own_pod_may_go() {
    let mut cluster = Fixture::guarded(3, None);
    assert_eq!(eviction(&cluster, "a-1"), "go");
    cluster.set_status(
        "a",
        json!({"disruptedPods": {"a-0": Time(Timestamp::UNIX_EPOCH)}}),
    );
    assert_has(
        &eviction(&cluster, "a-1"),
        "With maxUnavailable=1 it needs 2 healthy pods, and would have 1. Not healthy: a-0 on node-0.",
    );

    cluster.set_status("a", json!({}));
    admit(&mut cluster, 0);
    assert_has(&eviction(&cluster, "a-1"), "Being drained: node-0.");
    cluster.put_pod("a", 2, false, false);
    assert_eq!(eviction(&cluster, "a-0"), "go");
}

#[test]
fn a_guarded_pdb_holds_a_rollout_but_never_of_a_pod_that_is_spare_or_unwanted() {
    let mut cluster = Fixture::guarded(4, None);
    let waits = |cluster: &Fixture, at: usize| rollout_after(0, cluster, at) != "go";
    cluster.put_pod("a", 0, false, false);
    assert!(waits(&cluster, 1));
    cluster.put_pod("a", 0, false, true);
    cluster.reserve(&["node-0"]);
    assert_eq!(
        [0, 1, 2, 3].map(|at| waits(&cluster, at)),
        [false, true, true, true]
    );

    let surge = json!({"spec": {"nodeName": "node-1"}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    cluster.put_custom_pod("a", "a-new", surge);
    cluster.put_node(
        "node-2",
        json!({"taints": [{"key": "k", "effect": "NoExecute"}]}),
    );
    cluster.put_node(
        "node-3",
        json!({"taints": [{"key": "k", "effect": "NoSchedule"}]}),
    );
    assert_eq!(
        [1, 2, 3].map(|at| waits(&cluster, at)),
        [false, false, true]
    );
}

#[test]
fn a_daemonset_with_no_pod_left_still_counts_with_its_reservations_and_its_floor() {
    let mut cluster = Fixture::guarded(3, None);
    let own_zone = |floor: Option<&str>| {
        let template =
            json!({"metadata": {"labels": {"app": "a"}}, "spec": {"nodeSelector": {"zone": "z"}}});
        json!({"metadata": {"annotations": {names::FLOOR_ANNOTATION: floor}}, "spec": {"template": template}})
    };
    cluster.put_custom_daemonset("z", own_zone(Some("1")));
    assert_has(&answer(&cluster, 0), "DaemonSet z is 1 node below");

    cluster.put_custom_daemonset("z", own_zone(None));
    let mut reservations = Reservations::default();
    let gone =
        serde_json::from_value(json!({"metadata": {"name": "gone", "uid": "gone"}})).unwrap();
    let at = NodeAtReservation {
        sizes: [("n/z".into(), 1)].into(),
        ..Default::default()
    };
    reservations.reserve(&gone, at, None, Timestamp::now());
    cluster.store(&reservations);
    assert_has(&answer(&cluster, 0), "Deleted and not yet replaced: gone.");
}

#[test]
fn every_removal_taint_makes_the_guard_pod_go_first_and_keeps_its_node_in_the_count() {
    for key in [
        "eks.amazonaws.com/nodegroup",
        "karpenter.sh/disrupted",
        "ToBeDeletedByClusterAutoscaler",
        "node.machine.sapcloud.io/preserved",
    ] {
        let mut cluster = Fixture::guarded(4, None);
        cluster.put_node(
            "node-0",
            json!({"taints": [{"key": key, "value": "unschedulable", "effect": "NoSchedule"}]}),
        );
        cluster.put_guard_pod("node-0", "Running");
        assert_has(
            &eviction(&cluster, "a-0"),
            "the guard pod there must go first",
        );
        cluster.delete_pod("a-0");
        cluster.put_daemonset("a", json!({names::GUARD_ANNOTATION: "true"}), 3);
        assert_has(&answer_after(60, &cluster, 1), "No pod on: node-0.");
        assert_eq!(answer_after(301, &cluster, 1), "go");
    }
}

#[test]
fn not_registered_is_doubt_for_all_but_a_node_that_goes_anyway() {
    let mut cluster = Fixture::guarded(3, None);
    cluster.put_pdb("a", json!({"minAvailable": 1}), json!({}));
    admit(&mut cluster, 0);
    cluster.unregister();
    assert_has(&eviction(&cluster, "a-1"), "being installed or removed");
    assert_eq!(open_nodes(&cluster), [0]);
}

#[test]
fn a_stored_pdb_that_is_missing_holds_its_nodes_beside_another_and_gives_every_reason() {
    let mut cluster = Fixture::guarded(3, None);
    cluster.add("b", 3, 0);
    cluster.annotate_pdb("b", json!({names::GUARD_ANNOTATION: "true"}));
    admit(&mut cluster, 0);
    assert_eq!(
        answer(&cluster, 1)
            .matches("Being drained: node-0.")
            .count(),
        2
    );

    // A replica that starts now has never seen the PDB "b".
    let mut restarted = Fixture::guarded(3, None);
    restarted.put_pdb("a", json!({"maxUnavailable": 3}), json!({}));
    restarted.put_daemonset("b", json!({}), 3);
    restarted.store(cluster.snapshot().reservations());
    assert_has(&answer(&restarted, 1), "half a minute to come back");

    cluster.delete_pdb("b");
    let mut stored_after = |seconds| {
        let (snapshot, mut stored) = (
            cluster.snapshot(),
            cluster.snapshot().reservations().clone(),
        );
        let now = snapshot.now() + SignedDuration::from_secs(seconds);
        missing::update(&snapshot, &snapshot.guarded(), &mut stored, now, now);
        cluster.store(&stored);
        Vec::from_iter(stored.pdbs.into_keys()).join(" ")
    };
    assert_eq!(
        [0, 29, 31].map(&mut stored_after),
        ["n/a n/b", "n/a n/b", "n/a"]
    );
}

#[test]
fn a_stored_daemonset_that_is_missing_holds_every_node() {
    let mut cluster = Fixture::guarded(3, None);
    let mut stored = Reservations::default();
    missing::remember(&cluster.snapshot().guarded()[0], &mut stored);
    cluster.store(&stored);
    assert_eq!(open_nodes(&cluster), [0, 1, 2]);
    stored
        .pdbs
        .get_mut("n/a")
        .unwrap()
        .daemon_sets
        .insert("gone".into());
    cluster.store(&stored);
    assert_has(&answer(&cluster, 0), "or its DaemonSet was just deleted");
}

#[test]
fn a_new_node_that_only_its_pod_shows_does_not_replace_a_node_that_goes_later() {
    let mut cluster = Fixture::guarded(3, None);
    cluster.put_pod("a", 3, false, true);
    admit(&mut cluster, 0);
    cluster.cordon("node-3", false);
    cluster.delete_node("node-0");
    assert_has(
        &answer(&cluster, 1),
        "Deleted and not yet replaced: node-0.",
    );
}

#[test]
fn a_ready_pod_keeps_to_the_limit_while_its_successor_warms_up() {
    let mut cluster = Fixture::guarded(3, None);
    let daemonset = json!({"metadata": {"annotations": {names::GUARD_ANNOTATION: "true"}}, "spec": {"minReadySeconds": 100}});
    cluster.put_custom_daemonset("a", daemonset);
    let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    cluster.put_custom_pod(
        "a",
        "a-new",
        json!({"spec": {"nodeName": "node-0"}, "status": ready}),
    );
    for pod in ["a-0", "a-new"] {
        assert_has(&eviction(&cluster, pod), "it needs 2 healthy pods");
    }
}

#[test]
fn the_pods_of_a_deleted_daemonset_stop_nothing() {
    let mut cluster = Fixture::guarded(3, None);
    let old = |deleted: Option<Time>| {
        let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "a", "uid": "earlier", "controller": true});
        json!({"metadata": {"ownerReferences": [owner], "deletionTimestamp": deleted}, "spec": {"nodeName": "node-2"}})
    };
    cluster.put_custom_pod("a", "old", old(None));
    assert_has(&answer(&cluster, 0), "DaemonSet a is not known");
    assert_eq!(
        answer_after(16, &cluster, 0),
        "go",
        "it is not a new one that the cache lacks"
    );
    cluster.put_custom_pod("a", "old", old(Some(Time(Timestamp::now()))));
    assert_eq!(answer(&cluster, 0), "go");
}

#[test]
fn the_daemonsets_status_says_how_many_nodes_lack_a_pod() {
    let mut cluster = Fixture::guarded(3, None);
    cluster.cordon("excluded", false);
    let with_status = |cluster: &mut Fixture, desired, generation| {
        let status = json!({"desiredNumberScheduled": desired, "currentNumberScheduled": 3, "observedGeneration": 1});
        let metadata =
            json!({"generation": generation, "annotations": {names::GUARD_ANNOTATION: "true"}});
        cluster.put_custom_daemonset("a", json!({"metadata": metadata, "status": status}));
        answer(cluster, 0)
    };
    assert_has(&with_status(&mut cluster, 4, 1), "No pod on: excluded.");
    assert_has(&with_status(&mut cluster, 3, 2), "No pod on: excluded.");
    assert_eq!(with_status(&mut cluster, 3, 1), "go");
    cluster.put_guard_pod("node-1", "Running");
    cluster.delete_pod("a-1");
    assert_has(&answer_after(60, &cluster, 0), "No pod on: node-1.");
}

#[test]
fn a_pod_may_have_gone_just_before_a_list_and_the_status_cannot_speak_for_its_node() {
    let mut cluster = Fixture::guarded(3, None);
    let status = json!({"desiredNumberScheduled": 2, "currentNumberScheduled": 2});
    cluster.put_custom_daemonset(
        "a",
        json!({"metadata": {"annotations": {names::GUARD_ANNOTATION: "true"}}, "status": status}),
    );
    cluster.begin_to_list_pods();
    for node in [0, 1] {
        cluster.put_pod("a", node, false, true);
    }
    cluster.start_watching();
    assert_has(&answer(&cluster, 0), "No pod on: node-2.");
    assert_eq!(answer_after(16, &cluster, 0), "go");
}

#[test]
fn min_ready_seconds_is_measured_on_our_clock_or_on_the_kubelets_alone() {
    let mut cluster = Fixture::guarded(2, None);
    let daemonset = json!({"metadata": {"annotations": {names::GUARD_ANNOTATION: "true"}}, "spec": {"minReadySeconds": 100}});
    cluster.put_custom_daemonset("a", daemonset);
    let report = |cluster: &mut Fixture, seconds| {
        let heartbeat = Time(
            Timestamp::now() - SignedDuration::from_hours(1) + SignedDuration::from_secs(seconds),
        );
        for node in ["node-0", "node-1"] {
            cluster.put_custom_node(node, json!({"status": {"conditions": [{"type": "Ready", "lastHeartbeatTime": heartbeat}]}}));
        }
    };
    for node in 0..2 {
        cluster.delete_pod(&format!("a-{node}"));
        set_ready_now(&mut cluster, node, "True");
    }
    report(&mut cluster, 50);
    assert_has(&answer(&cluster, 0), "Within minReadySeconds");
    report(&mut cluster, 102);
    assert_eq!(answer(&cluster, 0), "go");

    set_ready_now(&mut cluster, 1, "False");
    set_ready_now(&mut cluster, 1, "True");
    assert_has(
        &answer_after(90, &cluster, 0),
        "Within minReadySeconds: a-1",
    );
    assert_eq!(answer_after(101, &cluster, 0), "go");
}

#[test]
fn a_pod_that_was_only_let_go_takes_its_node_past_no_limit() {
    let mut cluster = Fixture::guarded(3, None);
    let spec = json!({"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"});
    cluster.put_pdb(
        "a",
        spec,
        json!({"disruptedPods": {"a-0": Time(Timestamp::now())}}),
    );
    set_ready_now(&mut cluster, 1, "False");
    assert_eq!(open_nodes(&cluster), [1]);
}

#[test]
fn the_status_has_room_for_a_pod_that_its_reserved_nodes_drain_must_evict_whatever_else_is_down() {
    let allowed = |cluster: &Fixture| {
        let snapshot = cluster.snapshot();
        let count =
            snapshot.guarded()[0].count(&Workloads::default(), Purpose::Status, snapshot.now());
        count.unwrap().numbers().disruptions_allowed
    };
    let mut cluster = Fixture::guarded(3, None);
    cluster.start_watching();
    admit(&mut cluster, 0);
    set_ready_now(&mut cluster, 1, "False");
    assert_eq!(allowed(&cluster), 0);
    cluster.put_node(
        "node-0",
        json!({"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}),
    );
    assert_eq!(allowed(&cluster), 1);
    assert_has(&eviction(&cluster, "a-2"), "Being drained: node-0.");

    // kubectl has listed it, if it lost its link only after the cordon.
    for (unlinked_at, room) in [("6", 0), ("8", 1)] {
        cluster.put_pod("a", 0, true, true);
        cluster.put_custom_node(
            "node-0",
            json!({"metadata": {"resourceVersion": "7"}, "spec": {"unschedulable": true}}),
        );
        let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        cluster.put_custom_pod("a", "a-0", json!({"metadata": {"resourceVersion": unlinked_at}, "spec": {"nodeName": "node-0"}, "status": ready}));
        assert_eq!(allowed(&cluster), room);
    }
}
