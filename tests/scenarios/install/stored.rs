//! What earlier releases stored opens whole. `scripts/check-upgrade` runs the releases themselves.

use k8s_openapi::ByteString;
use serde_json::{Value, json};
use testbed::{
    Json, Lease, Scene, eventually,
    guard::{CONFIG_MAPS, annotated},
    objects::{budget, merged, pod_path},
    pki::Authority,
};

use crate::{check, options};

const SECRET: &str = "/api/v1/namespaces/daemonset-scale/secrets/daemonset-scale-tls";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/daemonset-scale/leases";

fn stored(format: &str, uid: &str) -> Value {
    let text = std::fs::read_to_string(
        testbed::root().join(format!("tests/fixtures/stored/{format}.json")),
    )
    .unwrap();
    serde_json::from_str(&text.replace("UID", uid)).unwrap()
}

#[test]
fn links_the_mark_the_certificate_the_lease_and_reservations_of_each_format() {
    let scene = Scene::named(Lease::bare(options()), "stored", 3);
    scene.begin_outage();
    scene.daemonset("agent", 3, json!({}));
    scene
        .kubectl("apply --validate=false -k manifests")
        .success();

    let marked = merged(
        annotated(),
        json!({"metadata": {"annotations": stored("nudge", "")}}),
    );
    scene.create(
        "poddisruptionbudgets",
        &merged(budget("agent", json!({"maxUnavailable": 1})), marked),
    );
    scene.admin.create(LEASES, &stored("lease", ""));
    let authority = Authority::new("daemonset-scale");
    let serving = authority.server(&["daemonset-scale.daemonset-scale.svc"]);
    let [ca, certificate, key] =
        [authority.pem(), serving.certificate, serving.key].map(|pem| ByteString(pem.into()));
    scene.admin.merge(
        SECRET,
        &json!({"data": {"ca.crt": ca, "tls.crt": certificate, "tls.key": key}}),
    );
    scene.set_cordoned("worker-0", true);
    let link = json!({"metadata": {"ownerReferences": stored("link", scene.get("daemonsets/agent").uid())}});
    for node in ["worker-1", "worker-2"] {
        scene
            .admin
            .merge(&pod_path(&scene.only_pod_on(node)), &link);
    }

    // Any write to a pod would show in its resource version.
    let state = || {
        (
            scene.pods("agent"),
            scene.admin.get(SECRET)["data"]["tls.crt"].take(),
        )
    };
    let before = state();
    for format in ["reservations-1", "reservations-2"] {
        scene.begin_outage();
        let reservations =
            stored(format, scene.admin.get("/api/v1/nodes/worker-0").uid()).to_string();
        scene.admin.merge(
            &format!("{CONFIG_MAPS}/daemonset-scale-guard"),
            &json!({"data": {"reservations": reservations}}),
        );
        scene.end_outage();
        scene.await_answer();
        scene.await_guard_pods(2);
        scene.await_closed("worker-1", "worker-0, reserved since 2026-01-01T00:00:00Z");
        eventually("the leader's counts", [1.0, 2.0], || {
            ["reserved_nodes", "linked_pods"].map(|gauge| scene.leader().metric(gauge))
        });
        if format == "reservations-1" {
            assert_eq!(
                scene.admin.get(&format!("{LEASES}/daemonset-scale"))["spec"]["leaseTransitions"],
                4
            );
        }
    }
    scene.await_numbers("agent", [3, 2, 2, 0]);
    assert_eq!((state(), check(&scene, "").code), (before, 0));
}
