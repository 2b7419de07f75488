//! Other workloads' PDBs never wait for us, and ours stay right under other people's policies and load.

use std::{
    net::TcpListener,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use testbed::{
    Json, Lease, Options, Scene, eventually, holds_for,
    objects::{budget, merged, template, workload},
    tap::Fault,
};

use crate::{
    HANDS_OFF, assert_has, assert_never_failed, check, codes, options, shared, shared_with,
    snippet, wake,
};

fn calls(scene: &Scene) -> f64 {
    scene.metric("fallback_completed_total") + scene.metric("fallback_declined_total")
}

/// A Widget that controls one pod.
fn widget(scene: &Scene, name: &str, app: &str, spec: Value) {
    let made = scene.create(
        "widgets",
        &json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": name}, "spec": spec}),
    );
    let owner = json!({"apiVersion": "example.com/v1", "kind": "Widget", "name": name, "uid": made.uid(), "controller": true});
    scene.create(
        "pods",
        &merged(
            template(app),
            json!({"metadata": {"name": name, "ownerReferences": [owner]}}),
        ),
    );
}

fn with_widgets(nodes: usize) -> Scene {
    let scene = shared_with(HANDS_OFF, nodes);
    scene.define("Widget");
    scene.refresh_discovery();
    scene
}

#[test]
fn failing_pdbs_of_other_workloads_never_reach_us() {
    let scene = with_widgets(1);
    let before = calls(&scene);
    let names = Vec::from_iter((0..20).map(|at| format!("w{at}")));
    for name in &names {
        widget(&scene, name, name, json!({}));
        scene.budget(name, json!({"maxUnavailable": 1}));
    }
    for name in names.iter() {
        assert_has(&scene.await_failure(name), "replicas");
    }
    assert_eq!(calls(&scene), before);

    // One that borrows our annotation gets here, and is turned away without a wait.
    let behind = || scene.metric(r#"fallback_declined_total{reason="behind""#);
    let waited = behind();
    eventually("a call", true, || {
        scene.merge(
            "poddisruptionbudgets/w0",
            json!({"metadata": {"annotations": {"daemonset-scale.io/nudged-at": "now"}}}),
        );
        calls(&scene) > before
    });
    assert_eq!(behind(), waited);
}

#[test]
fn a_tenants_pdbs_that_cannot_be_completed_get_a_bounded_share_of_the_worker() {
    let scene = shared_with(HANDS_OFF, 1);
    scene.daemonset("agent", 1, json!({}));
    scene.create("deployments", &workload("web"));
    scene.await_pods("web", 1);
    let replica = scene.follower();
    scene.route_to(Some(&replica));
    replica.tap().inject(Fault::HoldReadsOf("/replicasets"));

    // Without a bound, each read that hangs would hold the worker for its full second.
    let unreadable = || replica.metric(r#"fallback_declined_total{reason="unreadable_scale""#);
    let within = |bound| {
        replica.try_metric(&format!(
            r#"request_duration_seconds_bucket{{le="{bound}",route="fallback""#
        ))
    };
    let timed_out = || within("+Inf").unwrap_or(0.0) - within("1.0").unwrap_or(0.0);
    let (before, long_before) = (unreadable(), timed_out());
    (0..60).for_each(|at| {
        drop(scene.create(
            "poddisruptionbudgets",
            &budget(
                &format!("b{at}"),
                json!({"maxUnavailable": 1, "selector": {}}),
            ),
        ))
    });
    eventually("a call for each", true, || unreadable() >= before + 60.0);
    assert!(
        (1.0..20.0).contains(&(timed_out() - long_before)),
        "{} calls waited in full",
        timed_out() - long_before
    );

    replica.tap().inject(Fault::None);
    for at in 0..60 {
        scene.await_numbers(&format!("b{at}"), [2, 2, 1, 1]);
    }
}

#[test]
fn a_pdb_follows_the_count_under_a_policy_that_refuses_the_nudge() {
    let scene = &shared(4);
    scene.daemonset("agent", 4, json!({}));
    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.await_numbers("agent", [4, 4, 3, 1]);
    // Nothing but a nudge brings a floor to the PDB, once no sync is left in the controller's queue.
    eventually("links that are due", true, || {
        check(scene, "-o json").json()["budgets"][0]["podsToLink"] == scene.linked("agent")
    });
    let set_floor = |floor: &str| {
        crate::await_idle_controller(scene);
        scene.set_floor("agent", floor);
    };

    let _first = scene.refuse_updates(
        &["poddisruptionbudgets"],
        "true",
        "a PDB needs a team label",
    );
    set_floor("5");
    scene.await_numbers("agent", [5, 4, 4, 0]);
    assert_eq!(check(scene, "").code, 0);

    let refused = scene.metric("nudges_refused_total");
    let second = scene.refuse_updates(
        &["poddisruptionbudgets/status"],
        "request.userInfo.username.contains('daemonset-scale')",
        "no",
    );
    set_floor("6");
    let event = testbed::wait_for("an Event", || {
        scene.events("NudgeRefused").pop().ok_or("none")
    });
    assert_has(event["message"].text(), "a PDB needs a team label");
    assert!(scene.metric("nudges_refused_total") > refused);
    assert_has(&check(scene, "").stdout, "a PDB needs a team label");
    assert!(codes(&check(scene, "-o json").json(), "/agent").contains(&"NudgeRefused"));
    drop(second);
    scene.await_numbers("agent", [6, 4, 5, 0]);
}

#[test]
fn a_pdb_with_a_hundred_deployments_settles_and_one_past_the_limit_names_it() {
    let scene = with_widgets(2);
    scene.daemonset("agent", 2, json!({}));
    for at in 0..100 {
        scene.create("deployments", &workload(&format!("web-{at}")));
    }
    eventually("healthy pods", 102, || {
        scene
            .admin
            .list(&scene.path("pods"))
            .iter()
            .filter(|pod| testbed::objects::is_healthy(pod))
            .count()
    });
    scene.budget("all", json!({"maxUnavailable": 1, "selector": {}}));
    scene.await_numbers("all", [102, 102, 101, 1]);

    // New replicas must count at the very next sync.
    let states = scene.admin.record(&scene.path("poddisruptionbudgets"));
    scene.hold_new_pods();
    scene.merge("deployments/web-0", json!({"spec": {"replicas": 3}}));
    scene.await_numbers("all", [104, 102, 103, 0]);
    for _ in 0..3 {
        let before = calls(&scene);
        wake(&scene, "all");
        eventually("a sync", true, || calls(&scene) > before);
        holds_for(2, "the PDB", Some([104, 102, 103, 0]), || {
            scene.numbers("all")
        });
    }
    assert_never_failed(&states);

    for at in 0..33 {
        widget(&scene, &format!("w{at}"), "widget", json!({"replicas": 1}));
    }
    eventually("the failure", true, || {
        scene
            .await_failure("all")
            .contains("of which 32 may be custom resources")
    });
    assert!(codes(&check(&scene, "-o json").json(), "/all").contains(&"TooManyOwners"));
}

#[test]
fn a_full_priority_level_makes_our_caches_stale_unless_the_documented_flow_schema_is_applied() {
    let api_server_flags = "enable-priority-and-fairness=true max-requests-inflight=20 max-mutating-requests-inflight=10";
    let scene = Scene::new(
        Lease::bare(Options {
            api_server_flags,
            ..options()
        }),
        0,
    );
    scene.install(HANDS_OFF);

    // A webhook that never answers makes each of a tenant's writes keep its seat.
    let silent = TcpListener::bind((scene.ip(127), 0)).unwrap();
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["podtemplates"], "operations": ["CREATE"]});
    let webhook = json!({
        "name": "silent.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
        "rules": [rule], "clientConfig": {"url": format!("https://{}/", silent.local_addr().unwrap())},
    });
    let configurations = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
    scene.admin.create(
        configurations,
        &json!({"metadata": {"name": "silent"}, "webhooks": [webhook]}),
    );
    scene
        .kubectl(&format!(
            "create rolebinding t --clusterrole=cluster-admin --serviceaccount={0}:default -n {0}",
            scene.namespace
        ))
        .success();
    let tenant = scene.client_as(&scene.namespace, "default");

    let replica = scene.replicas().remove(0);
    let now = || Timestamp::now().as_second() as f64;
    let confirmed = || replica.metric(r#"cache_confirmed_timestamp_seconds{resource="pods""#);
    let age = || now() - confirmed();
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = testbed::Finally(|| is_over.store(true, Relaxed));
        for _ in 0..60 {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    tenant.call(
                        "POST",
                        &scene.path("podtemplates?dryRun=All"),
                        &json!({"metadata": {"name": "t"}, "template": template("t")}),
                    );
                    thread::sleep(std::time::Duration::from_millis(50));
                }
            });
        }
        eventually("a stale cache", true, || age() > 15.0);
        let file = scene.sandbox.write(
            "flow-schema.yaml",
            snippet("docs/operations.md", "flow-schema"),
        );
        scene
            .kubectl(&format!("apply --validate=false -f {file}"))
            .success();
        scene
            .kubectl("wait flowschema/daemonset-scale --for=condition=Dangling=False --timeout=2m")
            .success();
        // A watch from before then can still wait in the full queue. It confirms nothing past its turn of 7 s.
        let in_effect = now();
        eventually("a watch under the FlowSchema", true, || {
            confirmed() > in_effect + 7.0
        });
        holds_for(20, "a fresh cache", true, || age() <= 15.0);
        drop(silent);
    });
}
