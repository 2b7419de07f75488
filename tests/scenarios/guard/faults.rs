//! The drain guard under faults: it forgets no reservation, and in doubt no guarded node drains.

use std::thread;

use serde_json::json;
use testbed::{
    Component, Json, NAMESPACE, eventually,
    guard::CONFIG_MAPS,
    holds_for,
    objects::{merged, template},
    tap::Fault,
};

use super::drains::FOUR;
use crate::{assert_has, bare, helm_install, own, shared, snippet};

#[test]
fn two_replicas_that_decide_at_once_admit_one_drain() {
    let scene = shared(2);
    scene.guarded_agent(2, json!({"maxUnavailable": 1}));
    scene.kubectl("cordon -l pool=worker").success();
    for node in FOUR[..2].iter() {
        assert_eq!(scene.evict_guard_pod(node, "dryRun=All").code, 201);
    }

    let replicas = scene.replicas();
    scene.inject(Fault::DelayPatches("/configmaps/"));
    let answers = thread::scope(|scope| {
        let ask = |at: usize| {
            let request = json!({"uid": "u", "namespace": "daemonset-scale", "name": format!("daemonset-scale-guard-{}", FOUR[at])});
            let client = scene.direct(&replicas[at], None);
            scope.spawn(move || {
                client.create("/guard", &json!({"request": request}))["response"]["allowed"] == true
            })
        };
        let calls = [0, 1].map(ask);
        eventually("the writes that wait", 2, || {
            replicas
                .iter()
                .map(|replica| replica.tap().held())
                .sum::<usize>()
        });
        scene.inject(Fault::None);
        calls.map(|call| call.join().unwrap())
    });
    assert_eq!(
        (answers[0] != answers[1], scene.reserved().len()),
        (true, 1)
    );
}

#[test]
fn reservations_survive_restarts_and_no_guarded_node_drains_meanwhile() {
    let scene = own(4);
    scene.guarded_agent(4, json!({"maxUnavailable": 1}));
    scene.create(
        "pods",
        &merged(
            template("other"),
            json!({"metadata": {"name": "other"}, "spec": {"nodeName": "worker-3"}}),
        ),
    );
    scene.await_pods("other", 1);

    scene.inject(Fault::CutWatches);
    eventually("the refusal", true, || {
        scene
            .try_to_evict_guard_pod("worker-0", "dryRun=All")
            .message()
            .contains("its cache is stale")
    });
    assert_has(
        &scene.drain("worker-0 --force", 2).failure(),
        "its cache is stale",
    );
    scene.inject(Fault::None);
    scene.await_admission("worker-0");

    let assert_remembered = || {
        scene.await_answer();
        assert_has(
            scene.ask_to_drain("worker-1").message(),
            "Being drained: worker-0",
        );
        eventually("the leader's gauge", 1.0, || {
            scene.leader().metric("reserved_nodes")
        });
    };
    let leader = scene.leader();
    leader.signal("KILL");
    eventually("its starts", 2, || leader.starts());
    assert_remembered();
    scene.launch(Component::ApiServer);
    assert_remembered();

    scene.begin_outage();
    assert_has(
        &scene
            .drain(
                "worker-2 --force --pod-selector=!pod-template-generation",
                20,
            )
            .failure(),
        "guard.daemonset-scale.io",
    );
    assert_eq!(
        scene.evict(&scene.pods("other")[0]),
        201,
        "no other eviction needs us"
    );
    assert_has(
        &scene
            .shell(&format!(
                "NODE=worker-2\n{}",
                snippet("docs/runbook.md", "way-out")
            ))
            .success(),
        "drained",
    );
    scene.end_outage();
    assert_remembered();
    eventually("a new guard pod on the cordoned node", true, || {
        scene.guard_pod("worker-2").is_some()
    });

    // A later release's format is neither guessed at nor overwritten.
    let (path, later) = (
        format!("{CONFIG_MAPS}/daemonset-scale-guard"),
        json!({"reservations": r#"{"version":4,"nodes":{}}"#}),
    );
    scene.admin.merge(&path, &json!({"data": later}));
    eventually("the refusal", true, || {
        scene
            .try_to_evict_guard_pod("worker-1", "")
            .message()
            .contains("is not in format 1, 2 or 3")
    });
    holds_for(3, "the ConfigMap", later, || {
        scene.admin.get(&path)["data"].take()
    });
}

#[test]
fn a_replica_whose_pod_watch_lags_admits_nothing_and_leaves_the_service_unless_both_do() {
    let scene = shared(3);
    scene.guarded_agent(3, json!({"maxUnavailable": 1}));
    let (lagging, other) = (scene.follower(), scene.leader());
    scene.route_to(Some(&lagging));
    eventually("a free drain", 201, || {
        scene.evict_guard_pod("worker-1", "dryRun=All").code
    });
    lagging.tap().inject(Fault::LagWatches("/pods"));
    scene.set_ready(&scene.only_pod_on("worker-0"), false);
    scene.set_cordoned("worker-1", true);
    assert_has(
        scene.try_to_evict_guard_pod("worker-1", "").message(),
        "cannot decide this drain now",
    );

    scene.route_to(None);
    eventually("its readiness", false, || lagging.is_ready());
    other.tap().inject(Fault::LagWatches("/pods"));
    eventually("its readiness", true, || lagging.is_ready());
    holds_for(14, "a ready replica", true, || {
        lagging.is_ready() || other.is_ready()
    });
    scene.inject(Fault::None);
    scene.await_answer();
    scene.await_refusal("worker-1", "Not healthy: agent-");
    assert_eq!([lagging.starts(), other.starts()], [1, 1]);
}

#[test]
fn its_own_replicas_are_drained_and_start_again_on_two_guarded_nodes() {
    let scene = own(0);
    let nodes = ["system-0", "system-1"];
    scene.daemonset(
        "agent",
        2,
        json!({"spec": {"template": {"spec": {"nodeSelector": {"pool": "system"}}}}}),
    );
    scene.create(
        "poddisruptionbudgets",
        &merged(
            testbed::objects::budget("agent", json!({"maxUnavailable": 1})),
            testbed::guard::annotated(),
        ),
    );
    scene.await_guard_pods(2);
    let (uids, stored) = (scene.uids("agent"), scene.admin.record(CONFIG_MAPS));
    let before = Vec::from_iter(
        scene
            .replicas()
            .iter()
            .map(|replica| replica.name().to_owned()),
    );

    // With both cordoned, the first replica to go has nowhere to start until its node is back.
    scene.kubectl("cordon -l pool=system").success();
    thread::scope(|scope| {
        for node in nodes {
            let scene = &scene;
            scope.spawn(move || {
                assert_has(&scene.drain(node, 170).success(), "drained");
                scene.set_cordoned(node, false);
            });
        }
    });
    scene.await_install();
    scene.await_guard_pods(2);
    assert!(
        scene
            .replicas()
            .iter()
            .all(|replica| !before.iter().any(|name| name == replica.name()))
    );
    assert_eq!(
        (
            stored
                .states()
                .iter()
                .map(|state| testbed::guard::reserved_in(state).len())
                .max(),
            scene.uids("agent")
        ),
        (Some(1), uids)
    );
}

#[test]
fn a_deleted_config_map_takes_nothing_with_it_and_comes_back() {
    let scene = bare(3);
    helm_install(&scene, NAMESPACE, "");
    assert_eq!(
        scene.leader().pod["spec"]["volumes"][0]["configMap"]["name"],
        "daemonset-scale-guard"
    );
    scene.guarded_agent(3, json!({"maxUnavailable": 1}));
    scene.await_admission("worker-0");
    scene.await_refusal("worker-1", "Being drained: worker-0.");
    let path = format!("{CONFIG_MAPS}/daemonset-scale-guard");
    let guard_pods = || Vec::from_iter(scene.guard_pods().iter().map(|pod| pod.uid().to_owned()));
    let before = guard_pods();
    let assert_back = || {
        eventually("the reservations", ["worker-0"], || {
            assert_ne!(scene.try_to_evict_guard_pod("worker-1", "").code, 201);
            testbed::guard::reserved_in(&scene.admin.fetch(&path).body)
        });
        scene.await_refusal("worker-1", "Being drained: worker-0.");
        assert_eq!(guard_pods(), before);
    };
    scene.admin.delete(&path);
    assert_back();

    // Now no replica remembers them.
    scene.begin_outage();
    scene.admin.delete(&path);
    scene.end_outage();
    scene.await_answer();
    assert_back();

    scene
        .helm("upgrade daemonset-scale manifests/chart -n daemonset-scale")
        .success();
    assert_back();
    scene
        .helm("uninstall daemonset-scale -n daemonset-scale")
        .success();
    eventually("what is left", (404, 0), || {
        (scene.admin.fetch(&path).code, guard_pods().len())
    });
}

#[test]
fn when_both_replicas_nodes_fall_silent_one_stays_in_the_service() {
    let scene = own(0);
    for node in ["system-0", "system-1"] {
        scene.power_off(node);
    }
    let taken_out = || {
        let logs = scene
            .replicas()
            .into_iter()
            .map(|replica| scene.log(replica.name()));
        logs.filter(|log| log.contains("took a replica on a silent node"))
            .count()
    };
    eventually("replicas that have taken the other out", 1, taken_out);
    holds_for(15, "replicas that have taken the other out", 1, taken_out);
}
