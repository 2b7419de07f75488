//! No eviction goes over the limit at any moment, whatever the PDB's status says.

use std::thread;

use serde_json::{Value, json};
use testbed::{
    Component, Json, Scene,
    client::Answer,
    eventually,
    guard::annotated,
    objects::{is_healthy, merged, workload},
    tap::Fault,
};

use crate::{WEBHOOK_ONLY, assert_has, await_idle_controller, has_mark, own, shared, shared_with};

const NUDGE: &str = "request.userInfo.username.contains('daemonset-scale')";

fn agent(scene: &Scene, pods: i64) {
    scene.daemonset("agent", pods.try_into().unwrap(), json!({}));
    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.await_numbers("agent", [pods, pods, pods - 1, 1]);
    eventually("the links that are due", true, || {
        crate::check(scene, "-o json").json()["budgets"][0]["podsToLink"] == scene.linked("agent")
    });
    scene.hold_new_pods();
}

fn pod_on(scene: &Scene, node: usize) -> Value {
    scene.pods_on(&format!("worker-{node}")).remove(0)
}

/// Evicts the pods on these nodes all at once.
fn evict_together(scene: &Scene, nodes: std::ops::Range<usize>) -> Vec<Answer> {
    let pods = Vec::from_iter(nodes.map(|node| pod_on(scene, node)));
    thread::scope(|scope| {
        let evictions = Vec::from_iter(
            pods.iter()
                .map(|pod| scope.spawn(|| scene.eviction(pod, ""))),
        );
        evictions
            .into_iter()
            .map(|eviction| eviction.join().unwrap())
            .collect()
    })
}

fn codes(answers: &[Answer]) -> Vec<u16> {
    let mut codes = Vec::from_iter(answers.iter().map(|answer| answer.code));
    codes.sort();
    codes
}

/// The status then promises room that is not there, as one from a lagging controller does.
fn widen_status(scene: &Scene) {
    let as_kube_apiserver = scene
        .admin
        .with_header("impersonate-user", "system:apiserver");
    let as_kube_apiserver = as_kube_apiserver.with_header("impersonate-group", "system:masters");
    as_kube_apiserver.merge(
        &scene.path("poddisruptionbudgets/agent/status"),
        &json!({"status": {"disruptionsAllowed": 9}}),
    );
}

fn checks(scene: &Scene) -> f64 {
    scene.metric("eviction_decisions_total")
}

#[test]
fn one_goes_right_after_a_taint() {
    let scene = &shared(7);
    agent(scene, 7);
    for at in 0..3 {
        scene.set_tainted(&format!("worker-{at}"), true, "agent");
    }
    assert_eq!(codes(&evict_together(scene, 3..7)), [201, 429, 429, 429]);
}

#[test]
fn none_goes_on_an_old_status_under_a_policy_that_refuses_nudges() {
    let scene = shared(4);
    agent(&scene, 4);
    let _policy = scene.refuse_updates(
        &["poddisruptionbudgets", "poddisruptionbudgets/status"],
        NUDGE,
        "no nudges",
    );
    await_idle_controller(&scene);
    scene.set_floor("agent", 5);
    for replica in scene.replicas() {
        let scale = || {
            scene
                .proxied_admin(&replica)
                .get(&scene.view("daemonsets/agent/scale"))["spec"]["replicas"]
                .int()
        };
        eventually("the replica's scale", 5, scale);
    }
    assert_eq!(scene.numbers("agent"), Some([4, 4, 3, 1]));

    for answer in evict_together(&scene, 0..4) {
        assert_eq!(answer.code, 429);
        assert_has(
            answer.message(),
            &format!("disruption budget {}/agent.", scene.namespace),
        );
        assert_has(
            answer.message(),
            "DaemonSet agent is 1 node below daemonset-scale.io/min-replicas=5.",
        );
    }
    assert_has(
        &scene
            .cli(&format!("explain pdb/agent -n {}", scene.namespace))
            .success(),
        "No, for agent-",
    );
}

#[test]
fn two_replicas_grant_one_while_the_controller_lags() {
    let scene = own(6);
    agent(&scene, 6);
    let _policy = scene.refuse_updates(&["poddisruptionbudgets/status"], NUDGE, "no nudges");
    scene.kill(Component::ControllerManager);
    widen_status(&scene);
    let [first, second] = [scene.leader(), scene.follower()];
    second.tap().inject(Fault::LagWatches("/pods"));

    scene.route_to(Some(&first));
    let answers = evict_together(&scene, 0..3);
    assert_eq!(codes(&answers), [201, 429, 429]);
    let gone = answers
        .iter()
        .position(|answer| answer.code == 201)
        .unwrap();

    // The controller drops the entry once it sees the pod go, which the second replica has not.
    scene.admin.merge(
        &scene.path("poddisruptionbudgets/agent/status"),
        &json!({"status": {"disruptedPods": null}}),
    );
    widen_status(&scene);
    scene.route_to(Some(&second));
    assert_eq!(scene.try_eviction(&pod_on(&scene, 3), "").code, 429);
    second.tap().inject(Fault::None);
    let answers = evict_together(&scene, 3..6);
    assert_eq!(codes(&answers), [429; 3]);
    assert_has(answers[0].message(), &format!("worker-{gone}"));
}

#[test]
fn none_goes_in_doubt_or_while_we_are_down_and_other_pdbs_never_need_us() {
    let scene = shared_with(WEBHOOK_ONLY, 3);
    agent(&scene, 3);
    scene.create(
        "deployments",
        &merged(workload("web"), json!({"spec": {"replicas": 3}})),
    );
    scene.budget("web", json!({"maxUnavailable": 2}));
    scene.create("daemonsets", &workload("integer"));
    scene.budget("integer", json!({"minAvailable": 1}));
    eventually("the other PDBs", [Some([3, 3, 1, 2]); 2], || {
        scene.release_pods();
        ["web", "integer"].map(|name| scene.numbers(name))
    });
    let evict_others = || {
        ["web", "integer"]
            .map(|app| scene.evict(scene.pods(app).iter().find(|pod| is_healthy(pod)).unwrap()))
    };
    assert_eq!((evict_others(), checks(&scene)), ([201; 2], 0.0));

    let pod = scene.pods("agent").remove(0);
    await_idle_controller(&scene);
    scene.inject(Fault::CutWatches);
    eventually("stale caches", true, || {
        scene.replicas().iter().all(|replica| {
            let pdb = json!({"metadata": {"annotations": {"daemonset-scale.io/probe": ""}}});
            let probe =
                json!({"request": {"uid": "u", "dryRun": true, "object": pdb, "oldObject": {}}});
            scene
                .direct(replica, None)
                .create("/eviction", &probe)
                .to_string()
                .contains("stale")
        })
    });
    let answer = scene.try_eviction(&pod, "");
    assert!(
        answer.code == 429 && answer.message().contains("its cache is stale"),
        "{answer:?}"
    );

    scene.begin_outage();
    assert_eq!(scene.numbers("agent"), Some([3, 3, 2, 1]));
    let answer = scene.try_eviction(&pod, "");
    assert!(
        answer.code == 500 && answer.message().contains("eviction.daemonset-scale.io"),
        "{answer:?}"
    );
    assert_eq!(evict_others(), [201; 2]);
    assert_has(
        &scene
            .cli(&format!("explain pdb/agent -n {}", scene.namespace))
            .success(),
        "the eviction check does not work",
    );

    // The way out needs no server, although nobody has removed the mark.
    scene.merge(
        "poddisruptionbudgets/agent",
        json!({"spec": {"maxUnavailable": null, "minAvailable": 2}}),
    );
    scene.await_numbers("agent", [3, 3, 2, 1]);
    assert_eq!((has_mark(&scene, "agent"), scene.evict(&pod)), (true, 201));
}

#[test]
fn a_pdb_has_the_mark_in_the_first_status_that_opens_it() {
    let scene = shared(3);
    scene.daemonset("agent", 3, json!({}));
    let _policy = scene.refuse_updates(
        &["poddisruptionbudgets", "poddisruptionbudgets/status"],
        NUDGE,
        "no nudges",
    );
    let states = scene.admin.record(&scene.path("poddisruptionbudgets"));
    scene.budget("agent", json!({"maxUnavailable": 1}));
    eventually("the PDB", Some([3, 3, 2, 1]), || {
        crate::wake(&scene, "agent");
        scene.numbers("agent")
    });
    let mut open = states.states();
    open.retain(|state| state["status"]["disruptionsAllowed"].int() > 0);
    assert!(!open.is_empty());
    assert!(
        open.iter().all(
            |state| state["metadata"]["annotations"]["daemonset-scale.io/nudged-at"].is_string()
        )
    );
}

#[test]
fn an_integer_min_available_that_its_daemonset_guards_counts_a_reserved_node() {
    let scene = crate::shared(3);
    scene.daemonset("agent", 3, annotated());
    scene.budget("agent", json!({"minAvailable": 2}));
    scene.await_guard_pods(3);
    eventually("the mark", true, || has_mark(&scene, "agent"));
    scene.await_admission("worker-0");
    scene.route_to(Some(&scene.leader()));
    eventually("the leader's gauge", 1.0, || {
        scene.leader().metric("reserved_nodes")
    });
    scene.await_numbers("agent", [3, 3, 2, 1]);
    assert_has(
        scene.eviction(&pod_on(&scene, 1), "").message(),
        "Being drained: worker-0.",
    );
    assert_eq!(scene.evict(&pod_on(&scene, 0)), 201);
}
