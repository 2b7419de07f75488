//! A PDB never allows more than a Deployment's would.

use serde_json::json;
use testbed::{
    Json, Lease, Options, Scene, eventually,
    objects::{is_healthy, merged, numbers},
    tap::Fault,
};

use crate::{check, options, shared};

/// On nodes that exist. A deleted node's pod takes its node out of the count as it goes, which rightly frees its slot.
fn granted(scene: &Scene) -> usize {
    scene.hold_new_pods();
    let nodes = scene.admin.list("/api/v1/nodes");
    let pods: Vec<_> = nodes
        .iter()
        .flat_map(|node| scene.pods_on(node.name()))
        .collect();
    pods.iter()
        .filter(|pod| is_healthy(pod) && scene.evict(pod) == 201)
        .count()
}

#[test]
fn pods_of_deleted_nodes_do_not_widen_it() {
    let scene = shared(10);
    scene.budgeted_agent(10);
    let states = scene.admin.record(&scene.path("poddisruptionbudgets"));
    for at in 0..3 {
        scene.admin.delete(&format!("/api/v1/nodes/worker-{at}"));
    }
    scene.add_node(json!({}));
    eventually("the DaemonSet's own count", 8, || {
        scene.resync("agent")["desiredNumberScheduled"].int()
    });
    scene.await_numbers("agent", [11, 11, 10, 1]);
    assert_eq!(granted(&scene), 1);
    assert_eq!(
        states.states().iter().map(|state| numbers(state)[3]).max(),
        Some(1)
    );
}

/// The controller reads its pods first and the scales afterwards, so it can count a pod that we have seen go.
/// Each DaemonSet under the PDB makes that moment longer.
#[test]
fn collecting_the_pods_of_deleted_nodes_does_not_widen_it() {
    let scene = shared(4);
    let agents = Vec::from_iter((0..10).map(|at| format!("agent-{at}")));
    for agent in agents.iter() {
        scene.daemonset(agent, 4, json!({}));
    }
    scene.budget("all", json!({"maxUnavailable": 1, "selector": {}}));
    eventually("linked pods", 40, || {
        agents
            .iter()
            .map(|agent| scene.linked(agent))
            .sum::<usize>()
    });
    scene.await_numbers("all", [40, 40, 39, 1]);
    let states = scene.admin.record(&scene.path("poddisruptionbudgets"));
    for at in 1..4 {
        scene.admin.delete(&format!("/api/v1/nodes/worker-{at}"));
    }
    for agent in &agents {
        eventually("the DaemonSet's own count", 1, || {
            scene.resync(agent)["desiredNumberScheduled"].int()
        });
    }
    scene.delete("pods?gracePeriodSeconds=0&fieldSelector=spec.nodeName!=worker-0");
    scene.await_numbers("all", [10, 10, 9, 1]);
    let history = Vec::from_iter(states.states().iter().map(numbers));
    assert_eq!(
        history.iter().map(|numbers| numbers[3]).max(),
        Some(1),
        "{history:?}"
    );
}

#[test]
fn a_dead_node_uses_it_up_and_a_viewer_sees_the_same_count() {
    let scene = shared(4);
    scene.budgeted_agent(4);
    scene.kill_node("worker-0");
    eventually("the DaemonSet's own count", 3, || {
        scene.resync("agent")["desiredNumberScheduled"].int()
    });
    scene.await_numbers("agent", [4, 3, 3, 0]);
    assert_eq!(granted(&scene), 0);

    scene
        .kubectl(&format!(
            "create rolebinding v --clusterrole=view --group=viewers -n {}",
            scene.namespace
        ))
        .success();
    let viewer = "--as someone --as-group viewers --as-group system:authenticated";
    eventually("a viewer's exit code", 0, || check(&scene, viewer).code);
    let report = check(&scene, &format!("{viewer} -o json")).json();
    assert_eq!(
        report["budgets"][0]["withScale"],
        report["budgets"][0]["now"]
    );
    assert_eq!(report["install"]["flagsKnown"], false);
}

#[test]
fn a_widened_selector_does_not_widen_it_and_a_blind_replica_still_serves_the_scale() {
    let scene = Scene::new(
        Lease::bare(Options {
            has_default_qps: true,
            ..options()
        }),
        10,
    );
    for _ in 0..190 {
        scene.add_node(json!({"metadata": {"labels": {"pool": "later"}}}));
    }
    scene.install("manifests");
    scene.daemonset(
        "agent",
        10,
        json!({"spec": {"updateStrategy": {"type": "OnDelete"}}}),
    );
    scene.budget("agent", json!({"maxUnavailable": 0}));
    eventually("linked pods", 10, || scene.linked("agent"));
    scene.await_numbers("agent", [10, 10, 10, 0]);
    let states = scene.admin.record(&scene.path("poddisruptionbudgets"));
    scene.merge(
        "daemonsets/agent",
        json!({"spec": {"template": {"spec": {"nodeSelector": null}}}}),
    );
    scene.await_numbers("agent", [202, 202, 202, 0]);
    assert_eq!(
        states.states().iter().map(|state| numbers(state)[3]).max(),
        Some(0)
    );

    scene.inject(Fault::CutWatches);
    eventually("a closed PDB", None, || {
        crate::wake(&scene, "agent");
        scene.set_floor("agent", 203);
        scene.numbers("agent")
    });
    assert_eq!(
        scene.admin.get(&scene.view("daemonsets/agent/scale"))["spec"]["replicas"],
        203
    );
}

#[test]
fn tainted_nodes_leave_the_scale_and_stay_in_the_status_also_when_the_pdb_is_replaced() {
    let scene = shared(7);
    scene.budgeted_agent(7);
    let states = scene.admin.record(&scene.path("poddisruptionbudgets"));
    for at in 0..3 {
        scene.set_tainted(&format!("worker-{at}"), true, "agent");
    }
    eventually("the scale", 4, || {
        scene.admin.get(&scene.view("daemonsets/agent/scale"))["spec"]["replicas"].int()
    });
    let path = scene.path("poddisruptionbudgets/agent");
    eventually("a corrected status", true, || {
        scene.admin.get(&path).condition("DisruptionAllowed")["message"]
            .text()
            .contains("leaves out")
    });

    // `kubectl replace` drops our annotation.
    eventually("the replacement", 200, || {
        let bare = merged(
            scene.admin.get(&path),
            json!({"metadata": {"annotations": null}}),
        );
        scene.admin.call("PUT", &path, &bare).code
    });
    eventually("the mark", true, || crate::has_mark(&scene, "agent"));
    scene.await_agent(7);
    for state in states.states() {
        assert_eq!(numbers(&state), [7, 7, 6, 1], "{state}");
    }
}

/// The controller's own sums stay the same here, so it finds nothing to write.
#[test]
fn a_change_that_the_scale_does_not_show_reaches_the_status() {
    let scene = shared(3);
    scene.budgeted_agent(3);
    scene.set_floor("agent", 3);
    crate::await_idle_controller(&scene);
    scene.admin.delete("/api/v1/nodes/worker-0");
    scene.await_numbers("agent", [4, 3, 3, 0]);
}
