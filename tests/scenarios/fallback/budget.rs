//! The main job: an ordinary budget on a DaemonSet works.

use std::{net::TcpListener, time::Instant};

use serde_json::json;
use testbed::{DISRUPTION_CONTROLLER, Json, eventually, holds_for, objects::numbers};

use crate::{assert_has, bare, rows, shared};

#[test]
fn a_failed_budget_heals_after_the_install_and_paces_evictions() {
    let scene = bare(5);
    scene.daemonset("agent", 5, json!({}));
    scene.budget("agent", json!({"maxUnavailable": 1}));
    assert_has(
        &scene.await_failure("agent"),
        "daemonsets.apps does not implement the scale subresource",
    );
    let (pods, uids) = (scene.pods("agent"), scene.uids("agent"));
    assert_eq!(scene.evict(&pods[0]), 429);
    let stock = || {
        [
            "get ds -o name",
            "get daemonsets -o name",
            "get daemonset/agent -o jsonpath={.apiVersion}",
            "rollout status ds/agent",
        ]
        .map(|arguments| scene.kubectl(&format!("{arguments} -n {}", scene.namespace)))
        .map(|outcome| (outcome.code, outcome.stdout, outcome.stderr))
    };
    let described = || {
        scene
            .kubectl(&format!(
                "describe daemonset agent --show-events=false -n {}",
                scene.namespace
            ))
            .success()
    };
    let without_us = (stock(), described());

    // No restart of the controller manager: the budget must heal with nobody's help.
    scene.kubectl("apply -k manifests").success();
    scene.await_numbers("agent", [5, 5, 4, 1]);
    scene.await_agent(5);
    assert_eq!(scene.uids("agent"), uids, "linking restarts no pod");
    std::fs::remove_dir_all(scene.sandbox.folder.join(".kube")).unwrap();
    assert_eq!((stock(), described()), without_us);

    scene.hold_new_pods();
    assert_eq!(
        pods.iter().map(|pod| scene.evict(pod)).collect::<Vec<_>>(),
        [201, 429, 429, 429, 429]
    );
    // Until the controller manager has discovered our API, the fallback stands in.
    let callers = || {
        let calls = scene
            .audit()
            .into_iter()
            .filter(|call| call.resource == "daemonsets/scale" && call.code == 200);
        calls
            .map(|call| call.user)
            .collect::<std::collections::BTreeSet<_>>()
    };
    eventually(
        "who has read the scale",
        vec![DISRUPTION_CONTROLLER],
        || {
            crate::wake(&scene, "agent");
            Vec::from_iter(callers())
        },
    );
    eventually("the replacement", true, || {
        !scene.uids("agent").contains(pods[0].uid()) && scene.uids("agent").len() == 5
    });
    assert_eq!(scene.evict(&pods[1]), 429);
    scene.release_pods();
    scene.await_agent(5);
    assert_eq!(scene.evict(&pods[1]), 201);
}

#[test]
fn the_scale_has_the_counts_and_the_identity_of_the_daemonset() {
    let scene = shared(3);
    scene.daemonset("agent", 3, json!({}));
    eventually("ready pods", 3, || {
        scene.get("daemonsets/agent")["status"]["numberReady"].int()
    });
    let wanted = || {
        let meta = scene.get("daemonsets/agent")["metadata"].take();
        json!({
            "apiVersion": "autoscaling/v1", "kind": "Scale",
            "metadata": {
                "name": "agent", "namespace": scene.namespace, "uid": meta["uid"],
                "resourceVersion": meta["resourceVersion"], "creationTimestamp": meta["creationTimestamp"],
            },
            "spec": {"replicas": 3}, "status": {"replicas": 3, "selector": "app=agent"},
        })
    };
    testbed::wait_for("the scale", || {
        Some(scene.admin.get(&scene.view("daemonsets/agent/scale")))
            .filter(|scale| *scale != wanted())
            .map_or(Ok(()), Err)
    });
}

#[test]
fn a_daemonset_on_no_nodes_has_a_scale_of_zero() {
    let scene = shared(0);
    scene.daemonset("agent", 0, json!({}));
    scene.budget("agent", json!({"maxUnavailable": 1}));
    assert_eq!(
        scene.admin.get(&scene.view("daemonsets/agent/scale"))["spec"]["replicas"],
        0
    );
    scene.await_numbers("agent", [0, 0, 0, 0]);
    scene.add_node(json!({}));
    scene.await_agent(1);
}

#[test]
fn the_budget_follows_the_count_and_then_we_rest() {
    let scene = shared(3);
    scene.budgeted_agent(3);
    let node = scene.add_node(json!({}));
    scene.await_agent(4);
    scene.remove_node(&node);
    scene.await_agent(3);

    scene.set_floor("agent", 4);
    scene.await_numbers("agent", [4, 3, 3, 0]);
    scene.set_floor("agent", 0);
    scene.await_agent(3);
    let budget = scene.get("poddisruptionbudgets/agent");
    assert_eq!(
        budget["metadata"]["generation"], 1,
        "the spec is never written"
    );

    eventually("budgets out of sync", 0.0, || {
        scene.leader().metric("budgets_out_of_sync")
    });
    // It can come a second after the last link.
    eventually("the Event about the links", true, || {
        let mut calls = scene.audit().into_iter();
        calls.any(|call| call.is_our_write() && call.resource == "events")
    });
    let activity = || {
        let writes = scene
            .audit()
            .iter()
            .filter(|call| call.is_our_write() && call.resource != "leases")
            .count();
        (
            writes,
            scene
                .replicas()
                .iter()
                .map(|replica| scene.log(replica.name()))
                .collect::<Vec<_>>(),
        )
    };
    // Longer than a turn of a watch.
    holds_for(12, "our writes and our logs", activity(), activity);
}

/// A nudge makes the status write in flight conflict, so quick nudges could keep a slow one from ever being stored.
#[test]
fn nudges_leave_a_slow_controller_time_to_write() {
    let scene = shared(3);
    scene.budgeted_agent(3);
    let silent = TcpListener::bind((scene.ip(250), 0)).unwrap();
    silent.set_nonblocking(true).unwrap();
    let webhook = json!({
        "name": "slow.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "failurePolicy": "Ignore", "timeoutSeconds": 1,
        "clientConfig": {"url": format!("https://{}", silent.local_addr().unwrap())},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": scene.namespace}},
        "rules": [{"apiGroups": ["policy"], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["poddisruptionbudgets/status"]}],
    });
    let configurations = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
    scene.admin.create(
        configurations,
        &json!({"metadata": {"name": "slow"}, "webhooks": [webhook]}),
    );
    eventually("a call to the webhook", true, || {
        scene.merge("poddisruptionbudgets/agent/status?dryRun=All", json!({}));
        silent.accept().is_ok()
    });

    let started = Instant::now();
    let before = scene.our_writes("poddisruptionbudgets");
    scene.set_floor("agent", 4);
    scene.await_numbers("agent", [4, 3, 3, 0]);
    let nudges = (scene.our_writes("poddisruptionbudgets") - before) as u64;
    let took = started.elapsed();
    assert!(
        (1..=took.as_secs() + 3).contains(&nudges),
        "{nudges} nudges in {took:?}"
    );
    scene.admin.delete(&format!("{configurations}/slow"));
}

#[test]
fn rollouts_pass_with_no_failed_moment() {
    let scene = shared(5);
    scene.budgeted_agent(5);
    let states = scene.admin.record(&scene.path("poddisruptionbudgets"));
    for surge in [0, 2] {
        let before = scene.uids("agent");
        let strategy =
            json!({"rollingUpdate": {"maxSurge": surge, "maxUnavailable": i32::from(surge == 0)}});
        let template = json!({"metadata": {"annotations": {"kubectl.kubernetes.io/restartedAt": surge.to_string()}}});
        scene.merge(
            "daemonsets/agent",
            json!({"spec": {"updateStrategy": strategy, "template": template}}),
        );
        let status = scene
            .kubectl(&format!(
                "rollout status daemonset/agent --timeout=120s -n {}",
                scene.namespace
            ))
            .success();
        assert_has(&rows(&status).pop().unwrap(), "successfully rolled out");
        scene.await_agent(5);
        assert!(scene.uids("agent").is_disjoint(&before));
    }
    crate::assert_never_failed(&states);
    let states = states.states();
    assert!(
        states
            .iter()
            .all(|state| state["status"]["expectedPods"] == 5 && numbers(state)[3] <= 1)
    );
}
