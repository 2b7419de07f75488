//! Watches that break, stall or lag.

use serde_json::json;
use testbed::{
    Audited, Component, Json, Replica, Scene, eventually, holds_for, objects::workload, tap::Fault,
};

use crate::{collector_lookups, own, owners, shared};

fn replicas_of(scene: &Scene, replica: &Replica) -> i64 {
    scene
        .proxied_admin(replica)
        .get(&scene.view("daemonsets/agent/scale"))["spec"]["replicas"]
        .int()
}

#[test]
fn a_broken_watch_gives_way_to_live_reads() {
    let scene = own(4);
    // Until its first restart, kube-apiserver remembers every version, and none can expire.
    scene.launch(Component::ApiServer);
    scene.await_install();
    scene.refresh_discovery();
    scene.budgeted_agent(4);
    let uids = scene.uids("agent");
    for (round, (fault, logged)) in [
        (Fault::ExpireWatches, "too old resource version"),
        (Fault::CutWatches, "watch broke"),
        (Fault::StallWatches, "the watch stalled"),
    ]
    .into_iter()
    .enumerate()
    {
        let wanted = 5 + i64::try_from(round).unwrap();
        scene.inject(fault);
        scene.set_floor("agent", wanted);
        for replica in scene.replicas() {
            eventually(&format!("the scale under {fault:?}"), wanted, || {
                replicas_of(&scene, &replica)
            });
            eventually("the log", true, || {
                scene.log(replica.name()).contains(logged)
            });
        }
        scene.inject(Fault::None);
        scene.await_numbers("agent", [wanted, 4, wanted - 1, 0]);
    }
    assert_eq!(scene.uids("agent"), uids);
}

#[test]
fn a_stale_cache_never_decides_what_exists() {
    let scene = shared(2);
    scene.daemonset("gone", 2, json!({}));
    scene.budgeted_agent(2);
    scene.inject(Fault::StallWatches);
    let new = scene.create("daemonsets", &workload("new"));
    scene.delete("daemonsets/gone");
    for what in ["daemonsets/new", "daemonsets/new/scale"] {
        assert_eq!(scene.admin.get(&scene.view(what)).uid(), new.uid());
    }
    assert_eq!(scene.admin.fetch(&scene.view("daemonsets/gone")).code, 404);

    // A 404 that does not name the DaemonSet is no proof that it is gone.
    let references = owners(&scene, "agent");
    scene.inject(Fault::BareNotFound("/daemonsets"));
    let states = scene.admin.record(&scene.path("pods"));
    scene.launch(Component::ControllerManager);
    eventually("the garbage collector's lookup", true, || {
        collector_lookups(&scene).iter().any(|code| *code != 200)
    });
    holds_for(2, "writes to the pods", 0, || {
        states
            .states()
            .iter()
            .filter(|pod| pod.name().starts_with("agent-"))
            .count()
    });
    assert!(!collector_lookups(&scene).contains(&404));
    scene.inject(Fault::None);
    scene.await_agent(2);
    assert_eq!(owners(&scene, "agent"), references);
}

#[test]
fn a_lagging_follower_cannot_leave_a_budget_wrong() {
    let scene = shared(3);
    scene.budgeted_agent(3);
    let scales = |replica: &Replica| replica.metric(r#"requests_total{route="scale""#);
    let (follower, leader) = (scene.follower(), scene.leader());
    scene.route_to(Some(&follower));
    scene.admin.get(&scene.view("daemonsets/agent/scale"));
    let (answered, nudged) = (scales(&follower), leader.metric("nudges_total"));
    follower.tap().inject(Fault::StallWatches);
    scene.set_floor("agent", 4);
    crate::assert_has(
        &scene.await_failure("agent"),
        "cannot count this PDB's nodes now",
    );
    scene.route_to(Some(&leader));
    scene.await_numbers("agent", [4, 3, 3, 0]);
    assert!(scales(&follower) > answered && leader.metric("nudges_total") > nudged);
}

#[test]
fn a_watch_that_pauses_and_ends_with_events_undelivered_confirms_nothing() {
    let scene = shared(3);
    scene.budgeted_agent(3);
    let leader = scene.leader();
    eventually("linked pods", 3.0, || leader.metric("linked_pods"));
    leader.tap().inject(Fault::TruncateWatches("/pods"));
    let pod = format!("pods/{}", scene.pods("agent")[0].name());
    eventually("the leader's gauge", 0.0, || {
        scene.merge(
            &pod,
            json!({"metadata": {"annotations": {"touch": fastrand::u64(..).to_string()}}}),
        );
        leader.metric("linked_pods")
    });
    leader.tap().inject(Fault::None);
    eventually("linked pods", 3.0, || leader.metric("linked_pods"));
}

#[test]
fn a_replica_at_rest_opens_at_most_fifty_watches_a_minute() {
    let scene = shared(0);
    let replica = scene.follower();
    let at_its_start = replica.tap().watches();
    holds_for(59, "at most 50 more watches", true, || {
        replica.tap().watches() - at_its_start <= 50
    });
    assert!(replica.tap().watches() > at_its_start);
}

#[test]
fn a_proxy_that_keeps_cutting_watches_causes_no_list_and_stops_no_work() {
    let scene = shared(3);
    scene.budgeted_agent(3);
    // A list for one name only asks for the current version.
    let is_list = |call: &&Audited| {
        call.user == testbed::OUR_ACCOUNT && call.verb == "list" && call.name.is_empty()
    };
    let lists = || scene.audit().iter().filter(is_list).count();
    let before = lists();
    let leader = scene.leader();
    scene.inject(Fault::CutWatchesAfter(3));
    eventually("two cuts of the pod watch", true, || {
        scene
            .log(leader.name())
            .lines()
            .filter(|line| line.contains("watch broke") && line.contains("pods"))
            .count()
            >= 2
    });
    scene.add_node(json!({}));
    scene.await_agent(4);
    scene.set_floor("agent", 5);
    scene.await_numbers("agent", [5, 4, 4, 0]);
    assert_eq!(lists(), before);
}
