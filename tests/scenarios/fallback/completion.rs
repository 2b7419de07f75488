//! A PDB stays right when its pods are not linked.

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use testbed::{
    Json, Lease, Options, Scene, eventually, holds_for,
    objects::{merged, numbers, template, workload},
    tap::Fault,
};

use super::conformance;
use crate::{
    HANDS_OFF, assert_has, assert_never_failed, check, may, options, shared, shared_with, wake,
    webhooks,
};

const CALLS: &str = r#"requests_total{route="fallback""#;

fn calls(scene: &Scene) -> f64 {
    scene.metric("fallback_completed_total") + scene.metric("fallback_declined_total")
}

fn declined(scene: &Scene, reason: &str) -> f64 {
    scene.metric(&format!("fallback_declined_total{{reason={reason:?}"))
}

fn unlinked_agent(scene: &Scene, pods: i64) {
    scene.daemonset("agent", pods.try_into().unwrap(), json!({}));
    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.await_numbers("agent", [pods, pods, pods - 1, 1]);
}

/// A sync that changes nothing must store nothing. Each stored version causes another sync, so many PDBs would loop.
#[track_caller]
fn assert_rests(scene: &Scene, budget: &str, app: &str) {
    let path = format!("poddisruptionbudgets/{budget}");
    let (first, states) = (
        scene.get(&path),
        scene.admin.record(&scene.path("poddisruptionbudgets")),
    );
    // The times in managed fields are whole seconds, so a sync within the same second would prove nothing.
    let start = Timestamp::now().as_second();
    eventually("the next second", true, || {
        Timestamp::now().as_second() > start
    });
    for _ in 0..3 {
        let earlier = calls(scene);
        let touch = json!({"metadata": {"annotations": {"wake": fastrand::u64(..).to_string()}}});
        scene.merge(&format!("pods/{}", scene.pods(app)[0].name()), touch);
        eventually("a sync", true, || calls(scene) > earlier);
    }
    let last = scene.merge(
        &path,
        json!({"metadata": {"labels": {"end": start.to_string()}}}),
    );
    eventually("the recording", true, || states.states().contains(&last));

    // Managed fields take a sync to settle, which is a change. Their times alone are none.
    let content = |state: &Value| {
        let mut state = merged(
            state.clone(),
            json!({"metadata": {"resourceVersion": null}}),
        );
        for entry in state["metadata"]["managedFields"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
        {
            entry["time"] = Value::Null;
        }
        state
    };
    let states = [vec![first], states.states()].concat();
    let needless = states
        .windows(2)
        .find(|pair| content(&pair[0]) == content(&pair[1]));
    assert_eq!(needless, None, "a sync stored a new version of {budget}");
}

#[test]
fn with_every_pod_linked_the_controller_does_the_sums() {
    let scene = shared(3);
    scene.budgeted_agent(3);
    let pod = scene.pods("agent").remove(0);
    let flip = || {
        for (is_ready, numbers) in [(false, [3, 2, 2, 0]), (true, [3, 3, 2, 1])] {
            scene.set_ready(&pod, is_ready);
            scene.await_numbers("agent", numbers);
        }
    };
    let reads = || {
        scene
            .audit()
            .iter()
            .filter(|call| call.resource == "daemonsets/scale" && call.code == 200)
            .count()
    };
    // After this the controller knows our API, and its own cache shows every link.
    let earlier = reads();
    eventually("a read of the scale", true, || {
        flip();
        reads() > earlier
    });
    let completed = || scene.metric("fallback_completed_total");
    let (completed_before, reads_before) = (completed(), reads());
    flip();
    assert!(reads() >= reads_before + 2);
    assert_eq!(completed(), completed_before);
}

#[test]
fn it_covers_a_scale_that_the_controller_cannot_reach() {
    let scene = shared(3);
    scene.budgeted_agent(3);
    let states = scene.admin.record(&scene.path("poddisruptionbudgets"));
    scene.inject(Fault::BareNotFound("/subjectaccessreviews"));
    eventually("a write completed for that reason", true, || {
        wake(&scene, "agent");
        scene.metric(r#"fallback_completed_total{reason="scale_unreachable""#) > 0.0
            && scene
                .audit()
                .iter()
                .any(|call| call.resource == "daemonsets/scale" && call.code == 500)
    });
    scene.set_floor("agent", 4);
    scene.await_numbers("agent", [4, 3, 3, 0]);
    assert_never_failed(&states);
}

#[test]
fn hands_off_changes_no_pod_rests_and_fails_closed() {
    let api_server_flags = "enable-admission-plugins=OwnerReferencesPermissionEnforcement";
    let scene = Scene::new(
        Lease::bare(Options {
            api_server_flags,
            ..options()
        }),
        4,
    );
    scene.daemonset(
        "agent",
        4,
        json!({"metadata": {"annotations": {"daemonset-scale.io/link": "false"}}}),
    );
    scene.budget("agent", json!({"maxUnavailable": 1}));
    let failure = scene.await_failure("agent");
    let pods = scene.pods("agent");
    scene.kubectl(&format!("apply -k {HANDS_OFF}")).success();
    scene.await_numbers("agent", [4, 4, 3, 1]);
    scene.await_install();
    assert_eq!(
        (webhooks(&scene), scene.pods("agent")),
        (
            ["fallback", "eviction", "guard", "rollout"]
                .map(String::from)
                .to_vec(),
            pods.clone()
        )
    );
    for permission in [
        "patch pods",
        "update pods",
        "delete pods",
        "create pods",
        "patch nodes",
    ] {
        assert!(!may(&scene, permission), "{permission}");
    }
    assert_has(
        &check(&scene, "").success(),
        "CalculateExpectedPodCountFailed Events are harmless",
    );

    scene.hold_new_pods();
    assert_eq!(
        pods.iter().map(|pod| scene.evict(pod)).collect::<Vec<_>>(),
        [201, 429, 429, 429]
    );
    eventually("the pods", true, || {
        scene.release_pods();
        !scene.uids("agent").contains(pods[0].uid()) && scene.numbers("agent") == Some([4, 4, 3, 1])
    });
    scene.set_floor("agent", 5);
    scene.await_numbers("agent", [5, 4, 4, 0]);
    let budget = || scene.get("poddisruptionbudgets/agent");
    assert!(
        !budget().to_string().contains(pods[0].name()),
        "an evicted pod leaves no trace: {:#}",
        budget()
    );

    let activity = || {
        (
            budget(),
            scene.metric(CALLS),
            scene.our_writes("poddisruptionbudgets"),
        )
    };
    crate::await_idle_controller(&scene);
    holds_for(8, "the PDB, the calls and our writes", activity(), activity);
    assert_eq!(scene.our_writes("pods"), 0);

    scene.begin_outage();
    wake(&scene, "agent");
    assert_eq!(
        (scene.await_failure("agent"), scene.evict(&pods[1])),
        (failure, 429)
    );
    scene.end_outage();
    scene.await_numbers("agent", [5, 4, 4, 0]);
}

#[test]
fn it_sums_other_owners_and_fails_on_a_job_as_upstream_does() {
    let scene = shared_with(HANDS_OFF, 5);
    scene.define("Widget");
    scene.refresh_discovery();
    for kind in ["deployment", "statefulset", "widget", "daemonset"] {
        conformance::start(&scene, kind, kind);
        scene.await_pods(kind, 5);
    }
    scene.daemonset("second", 5, json!({}));
    scene.create(
        "pods",
        &merged(template("bare"), json!({"metadata": {"name": "bare"}})),
    );
    scene.await_pods("bare", 1);
    scene.budget("all", json!({"maxUnavailable": "10%", "selector": {}}));
    scene.await_numbers("all", [25, 26, 22, 4]);

    // A scale that cannot be read is never guessed, and a proxy's 404 does not pass for a deleted owner.
    for fault in [
        Fault::HoldReads,
        Fault::BareNotFound("/scale"),
        Fault::BareNotFound("/apis"),
    ] {
        let without_scale = declined(&scene, "owner_without_scale");
        scene.inject(fault);
        wake(&scene, "all");
        scene.await_failure("all");
        assert_eq!(
            declined(&scene, "owner_without_scale"),
            without_scale,
            "{fault:?}"
        );
        scene.inject(Fault::None);
        scene.await_numbers("all", [25, 26, 22, 4]);
    }

    // Two ReplicaSets of one Deployment count once.
    scene.hold_new_pods();
    let restart = json!({"strategy": {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 2}}, "template": {"metadata": {"labels": {"new": "yes"}}}});
    scene.merge("deployments/deployment", json!({"spec": restart}));
    eventually("the surge", 7, || scene.pods("deployment").len());
    scene.set_tainted("worker-0", true, "second");
    scene.set_tainted("worker-1", true, "daemonset");
    eventually("the budget", Some([25, 26, 22, 4]), || {
        scene.resync("second");
        scene.numbers("all")
    });

    let before = declined(&scene, "owner_without_scale");
    let job = merged(template("job"), json!({"spec": {"restartPolicy": "Never"}}));
    scene.create(
        "jobs",
        &json!({"metadata": {"name": "job"}, "spec": {"template": job}}),
    );
    eventually(
        "the failure",
        "jobs.batch does not implement the scale subresource",
        || scene.await_failure("all"),
    );
    eventually("the reason", true, || {
        declined(&scene, "owner_without_scale") > before
    });
    assert_rests(&scene, "all", "second");
}

#[test]
fn a_replica_set_whose_deployment_is_gone_counts_by_its_own_scale() {
    let scene = shared_with(HANDS_OFF, 2);
    scene.daemonset("agent", 2, json!({}));
    // The second owner keeps the garbage collector from deleting it, and the policy from removing the first.
    let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "gone", "uid": "gone", "controller": true});
    let _policy = scene.refuse_updates(&["replicasets"], "true", "the owners stay");
    let keeper = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "agent", "uid": scene.get("daemonsets/agent").uid()});
    let replica_set =
        json!({"metadata": {"ownerReferences": [deployment, keeper]}, "spec": {"replicas": 3}});
    scene.create("replicasets", &merged(workload("web"), replica_set));
    scene.await_pods("web", 3);
    scene.budget("web", json!({"maxUnavailable": 1}));
    scene.await_numbers("web", [3, 3, 2, 1]);
    scene.budget("all", json!({"maxUnavailable": 1, "selector": {}}));
    scene.await_numbers("all", [5, 5, 4, 1]);
    assert_eq!(
        scene.get("replicasets/web")["metadata"]["ownerReferences"][0]["uid"],
        "gone"
    );
}

#[test]
fn an_unchanged_answer_stores_no_new_version() {
    let scene = shared_with(HANDS_OFF, 3);
    unlinked_agent(&scene, 3);
    assert_rests(&scene, "agent", "agent");
    let evicted = scene.pods("agent").remove(0);
    assert_eq!(scene.evict(&evicted), 201);
    eventually("the replacement", true, || {
        !scene.uids("agent").contains(evicted.uid()) && scene.numbers("agent") == Some([3, 3, 2, 1])
    });
    assert_rests(&scene, "agent", "agent");
}

#[test]
fn the_nudge_mends_a_status_that_missed_its_pod_event() {
    let scene = shared_with(HANDS_OFF, 3);
    unlinked_agent(&scene, 3);
    let follower = scene.follower();
    scene.route_to(Some(&follower));
    follower.tap().inject(Fault::LagWatches("/pods"));
    let before = calls(&scene);
    scene.set_ready(&scene.pods("agent")[0], false);
    eventually("the controller's write", true, || calls(&scene) > before);
    follower.tap().inject(Fault::None);
    scene.await_numbers("agent", [3, 2, 2, 0]);
}

#[test]
fn it_waits_for_a_new_daemonset_that_its_watch_shows_late() {
    let scene = shared_with(HANDS_OFF, 1);
    // This PDB's pods are known by the time that the second DaemonSet comes.
    unlinked_agent(&scene, 1);
    scene.merge(
        "poddisruptionbudgets/agent",
        json!({"spec": {"selector": {"matchLabels": null}}}),
    );
    scene.await_numbers("agent", [1, 1, 0, 1]);
    let states = scene.admin.record(&scene.path("poddisruptionbudgets"));
    scene.inject(Fault::LagWatchesUntilRead("/daemonsets"));
    scene.create("daemonsets", &workload("new"));
    eventually("the recording", true, || {
        states
            .states()
            .iter()
            .any(|state| numbers(state) == [2, 2, 1, 1])
    });
    assert_never_failed(&states);
    let is_live_read = |call: &testbed::Audited| {
        call.verb == "get" && call.name == "new" && call.namespace == scene.namespace
    };
    assert!(
        scene.audit().iter().any(is_live_read),
        "the lag was never met"
    );
}

#[test]
fn the_last_pod_of_a_deleted_daemonset_fails_no_pdb() {
    let scene = shared_with(HANDS_OFF, 3);
    unlinked_agent(&scene, 3);
    let pod = format!("pods/{}", scene.pods("agent")[0].name());
    scene.merge(
        &pod,
        json!({"metadata": {"finalizers": ["example.com/hold"]}}),
    );
    scene.delete("daemonsets/agent");
    eventually("a status without its pods", Some([0; 4]), || {
        wake(&scene, "agent");
        scene.numbers("agent")
    });
    scene.merge(&pod, json!({"metadata": {"finalizers": null}}));
}

#[test]
fn an_eviction_whose_delete_never_happens_frees_its_slot_after_two_minutes() {
    let scene = shared_with(HANDS_OFF, 3);
    unlinked_agent(&scene, 3);
    let pods = scene.pods("agent");
    // The budget is taken first, and then the delete fails its precondition.
    assert_eq!(
        scene.evict(&merged(
            pods[0].clone(),
            json!({"metadata": {"uid": "another"}})
        )),
        409
    );
    scene.await_numbers("agent", [3, 2, 2, 0]);
    let listed = || {
        scene.get("poddisruptionbudgets/agent")["status"]["disruptedPods"][pods[0].name()]
            .is_string()
    };
    assert_has(
        &check(&scene, "").stdout,
        &format!(
            "Listed in disruptedPods, as evicted but not yet deleted: 1 pod ({}",
            pods[0].name()
        ),
    );
    holds_for(100, "the entry and the answer", (true, 429), || {
        (listed(), scene.eviction(&pods[1], "dryRun=All").code)
    });
    scene.await_numbers("agent", [3, 3, 2, 1]);
    assert_eq!((listed(), scene.evict(&pods[1])), (false, 201));
}
