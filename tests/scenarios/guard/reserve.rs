//! `daemonset-scale reserve` and `plan`.

use serde_json::{Value, json};
use testbed::{
    Component, Json, Scene, eventually,
    guard::{ZONE, annotated, annotation, in_zone},
    objects::{budget, merged, workload},
};

use super::zones::zoned;
use crate::{assert_has, bare, own, shared};

#[track_caller]
fn await_reason(scene: &Scene, node: &str, words: &str) {
    testbed::wait_for(words, || {
        let printed = scene.log(&format!("reserve-{node}"));
        printed.contains(words).then_some(()).ok_or(printed)
    });
}

fn waiting_nodes(scene: &Scene) -> Value {
    scene.admin.get(&scene.view("daemonsets/agent"))["status"]["waitingNodes"].take()
}

#[test]
fn a_node_waits_in_service_with_its_pods_and_is_left_as_it_was_by_a_timeout_or_ctrl_c() {
    let scene = shared(3);
    scene.guarded_agent(3, json!({"maxUnavailable": 1}));
    let on_the_node = json!({"spec": {"template": {"spec": {"nodeName": "worker-1"}}}});
    scene.create("deployments", &merged(workload("web"), on_the_node));
    scene.budget("web", json!({"maxUnavailable": 1}));
    scene.await_numbers("web", [1, 1, 0, 1]);
    assert_has(
        &scene.cli("reserve node/worker-0").success(),
        "node/worker-0 has its turn, and is cordoned",
    );
    assert!(scene.is_cordoned("worker-0") && scene.reserved() == ["worker-0"]);

    let state = || {
        let pods = scene
            .admin
            .list("/api/v1/pods?fieldSelector=spec.nodeName=worker-1");
        (
            scene.admin.get("/api/v1/nodes/worker-1")["spec"].take(),
            Vec::from_iter(pods.iter().map(|pod| pod.uid().to_owned())),
        )
    };
    let before = state();
    let late = scene.cli("reserve worker-1 --timeout=1s");
    assert_eq!((late.code, late.stdout.as_str()), (1, ""));
    assert_has(&late.stderr, "is as it was: the timeout has passed");

    let mut caller = scene.start_to_reserve("worker-1", "");
    await_reason(
        &scene,
        "worker-1",
        "Node worker-1 must wait for PodDisruptionBudget",
    );
    eventually("the view", json!(["worker-1"]), || waiting_nodes(&scene));
    eventually("its Event", true, || {
        scene
            .node_events("worker-1")
            .contains(&"DrainWaiting".into())
    });
    scene.leader().metric(&format!(
        r#"last_progress_timestamp_seconds{{pdb_namespace="{}",pdb="agent""#,
        scene.namespace
    ));
    scene.reboot("worker-0");
    await_reason(&scene, "worker-1", "Back but still cordoned: worker-0.");
    let printed = scene.log("reserve-worker-1");
    assert!(
        printed
            .lines()
            .zip(printed.lines().skip(1))
            .all(|(line, next)| line != next),
        "{printed}"
    );
    caller.signal("INT");
    eventually("its exit", Some(130), || caller.exit_code());
    eventually("the view", Value::Null, || waiting_nodes(&scene));
    assert_eq!(state(), before);

    let mut caller = scene.start_to_reserve("worker-1", "");
    scene.set_cordoned("worker-0", false);
    eventually("its exit", Some(0), || caller.exit_code());
    assert!(scene.is_cordoned("worker-1") && scene.reserved() == ["worker-1"]);
    assert_eq!(scene.pods("web").len(), 1);
    scene.drain("worker-1", 170).success();
}

#[test]
fn it_names_what_the_caller_lacks_and_needs_no_more_than_that() {
    let scene = shared(2);
    scene.guarded_agent(2, json!({"maxUnavailable": 1}));
    let user = &scene.namespace;
    let reserve = |node: &str| scene.cli(&format!("reserve {node} --as {user}"));
    let grant = |name: &str, rule: &str| {
        scene
            .kubectl(&format!("create clusterrole {user}-{name} {rule}"))
            .success();
        scene
            .kubectl(&format!(
                "create clusterrolebinding {user}-{name} --clusterrole {user}-{name} --user {user}"
            ))
            .success();
    };
    let refused = reserve("worker-0");
    assert_eq!(refused.code, 2);
    assert_has(
        &refused.stderr,
        "to get/patch nodes/worker-0, and to list pods, and to create pods/eviction",
    );
    grant("nodes", "--verb get,patch --resource nodes");
    grant("pods", "--verb list --resource pods");
    eventually(
        "the refusal",
        "error: you lack the permission to create pods/eviction in namespace daemonset-scale\n",
        || reserve("worker-0").stderr,
    );
    assert_has(&reserve("absent").failure(), "there is no node absent");
    assert!(!scene.is_cordoned("worker-0") && scene.reserved().is_empty());

    grant("evictions", "--verb create --resource pods/eviction");
    eventually("its exit", 0, || reserve("worker-0").code);
    assert_eq!(scene.reserved(), ["worker-0"]);
}

#[test]
fn it_rides_out_the_loss_of_the_replicas_and_of_kube_apiserver_and_an_unguarded_node_goes_meanwhile()
 {
    let scene = own(2);
    scene.guarded_agent(2, json!({"maxUnavailable": 1}));
    scene.await_admission("worker-0");
    let mut caller = scene.start_to_reserve("worker-1", "");
    await_reason(&scene, "worker-1", "Being drained: worker-0.");

    scene.begin_outage();
    await_reason(&scene, "worker-1", "failed calling webhook");
    let unguarded =
        scene.add_node(json!({"spec": {"taints": [{"key": "other", "effect": "NoSchedule"}]}}));
    scene.cli(&format!("reserve {unguarded}")).success();
    assert!(scene.is_cordoned(&unguarded));
    scene.end_outage();

    scene.kill(Component::ApiServer);
    await_reason(&scene, "worker-1", "Connection refused");
    scene.launch(Component::ApiServer);
    scene.await_answer();
    assert!(caller.exit_code().is_none() && !scene.is_cordoned("worker-1"));
    scene.reboot_and_uncordon("worker-0");
    eventually("its exit", Some(0), || caller.exit_code());
    assert!(scene.is_cordoned("worker-1") && scene.reserved() == ["worker-1"]);
}

#[test]
fn a_zone_keeps_its_turn_for_a_caller_only_while_that_is_there_and_can_follow() {
    let (scene, nodes) = zoned(2, "agent");
    scene.merge_node(
        &nodes[1],
        json!({"metadata": {"labels": {"pinned": "true"}}}),
    );
    scene.daemonset(
        "pinned",
        1,
        json!({"spec": {"template": {"spec": {"nodeSelector": {"pinned": "true"}}}}}),
    );
    scene.guard("pinned", json!({"maxUnavailable": 0}), annotated());
    scene.guard(
        "agent",
        json!({"maxUnavailable": 1}),
        annotation("one-at-a-time", ZONE),
    );
    scene.await_guard_pods(6);
    scene.await_admission(&nodes[0]);

    // The second node of the first zone can never go.
    let mut callers = [1, 2, 3].map(|at| scene.start_to_reserve(&nodes[at], ""));
    eventually("waiting drains", 3.0, || {
        scene.leader().metric("waiting_drains")
    });
    scene.reboot_and_uncordon(&nodes[0]);
    await_reason(
        &scene,
        &nodes[2],
        &format!("{} is left in the zone that has it", nodes[1]),
    );
    let first = testbed::wait_for("a turn", || {
        (1..3)
            .find(|at| callers[*at].exit_code() == Some(0))
            .ok_or(())
    });

    // The other caller in the second zone is killed.
    let mut next_zone = scene.start_to_reserve(&nodes[4], "");
    callers[3 - first].signal("KILL");
    scene.reboot_and_uncordon(&nodes[first + 1]);
    eventually("the third zone's turn", Some(0), || next_zone.exit_code());
    assert_eq!(scene.reserved(), [nodes[4].as_str()]);
    assert!(callers[0].exit_code().is_none() && !scene.is_cordoned(&nodes[1]));
}

#[test]
fn a_plan_works_before_the_install_names_what_cannot_go_and_is_admitted_wave_by_wave() {
    let scene = bare(0);
    let nodes = ["a", "a", "a", "b", "b"].map(|zone| scene.add_node(in_zone(zone)));
    scene.daemonset("agent", 5, json!({}));
    let plan = |arguments: &str| scene.cli(&format!("plan {arguments} -o json")).json();
    assert_eq!(plan("-l pool=worker")["waves"], json!([{"nodes": nodes}]));
    scene.create(
        "poddisruptionbudgets",
        &merged(
            budget("agent", json!({"maxUnavailable": 2})),
            annotation("one-at-a-time", ZONE),
        ),
    );
    let before = plan("-l pool=worker");
    assert_eq!(
        (before["waves"].items().len(), &before["blocked"]),
        (3, &json!([]))
    );
    assert_has(
        &scene.cli("plan worker-3 node/worker-4").success(),
        "2 nodes can go in 1 wave, under ",
    );
    for (arguments, cause) in [
        ("absent", "there is no node absent"),
        ("-l pool=none", "no node matches the selector pool=none"),
        (
            "--as nobody",
            "budgets: poddisruptionbudgets.policy is forbidden",
        ),
    ] {
        assert_has(&scene.cli(&format!("plan {arguments}")).failure(), cause);
    }

    scene.install("manifests");
    scene.await_guard_pods(5);
    assert_eq!(plan("-l pool=worker"), before);
    for wave in before["waves"].items() {
        for node in wave["nodes"].items() {
            assert_eq!(scene.ask_to_drain(node.text()).code, 201);
        }
        for node in wave["nodes"].items() {
            scene.reboot_and_uncordon(node.text());
        }
        eventually("reservations", 0, || scene.reserved().len());
        scene.await_caches();
    }

    // The status has room, and the guard has none.
    for node in [&nodes[0], &nodes[3]] {
        scene.set_ready(&scene.only_pod_on(node), false);
    }
    scene.merge(
        "poddisruptionbudgets/agent",
        json!({"spec": {"maxUnavailable": 4}}),
    );
    scene.await_numbers("agent", [5, 3, 1, 2]);
    eventually("closed PDBs", 1.0, || {
        scene.leader().metric("budgets_closed")
    });
    let explained = scene
        .cli(&format!("explain pdb/agent -n {}", scene.namespace))
        .success();
    assert!(
        explained.contains("room for 0 pods") && !explained.contains("allows 2"),
        "{explained}"
    );
    let stuck = plan("worker-1");
    assert_eq!(
        (&stuck["waves"], stuck["blocked"][0]["node"].text()),
        (&json!([]), "worker-1")
    );
    assert_has(
        stuck["blocked"][0]["reason"].text(),
        "and b is. Not healthy: agent-",
    );
}
