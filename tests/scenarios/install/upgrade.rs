//! From the release b43d248. Its manifests are a fixture, and so is each format that its server stored.

use k8s_openapi::ByteString;
use serde_json::{Value, json};
use testbed::{
    API_SERVICE, Json, NAMESPACE, Scene, eventually,
    guard::{CONFIG_MAPS, PODS, annotated},
    objects::{budget, is_linked, merged, pod_path},
    pki::Authority,
};

use super::uninstall::assert_nothing_left;
use crate::{assert_has, bare, check, owners, snippet, webhooks};

const RELEASED: &str = "tests/fixtures/b43d248/manifests";
const SECRET: &str = "/api/v1/namespaces/daemonset-scale/secrets/daemonset-scale-tls";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/daemonset-scale/leases";

#[derive(Clone, Copy, PartialEq)]
enum Install {
    Default,
    /// Webhook-only with the drain guard.
    Recommended,
}

fn stored(format: &str, uid: &str) -> Value {
    let text = std::fs::read_to_string(
        testbed::root().join(format!("tests/fixtures/stored/{format}.json")),
    )
    .unwrap();
    serde_json::from_str(&text.replace("UID", uid)).unwrap()
}

/// Its pods are kept from starting, since they would run this binary.
fn before_the_release_is_installed() -> Scene {
    let scene = bare(3);
    scene.begin_outage();
    scene.daemonset("agent", 3, json!({}));
    scene
}

fn store_what_its_server_would(scene: &Scene, install: Install) {
    let pdb = merged(
        budget("agent", json!({"maxUnavailable": 1})),
        json!({"metadata": {"annotations": stored("nudge", "")}}),
    );
    scene.create("poddisruptionbudgets", &pdb);
    scene.admin.create(LEASES, &stored("lease", ""));
    let authority = Authority::new("daemonset-scale");
    let serving = authority.server(&["daemonset-scale.daemonset-scale.svc"]);
    let [ca, certificate, key] =
        [authority.pem(), serving.certificate, serving.key].map(|pem| ByteString(pem.into()));
    scene.admin.merge(
        SECRET,
        &json!({"data": {"ca.crt": ca, "tls.crt": certificate, "tls.key": key}}),
    );

    if install == Install::Default {
        let link = json!({"metadata": {"ownerReferences": stored("link", scene.get("daemonsets/agent").uid())}});
        for pod in scene.pods("agent") {
            scene.admin.merge(&pod_path(&pod), &link);
        }
        return;
    }

    scene.merge("poddisruptionbudgets/agent", annotated());
    scene.set_cordoned("worker-0", true);
    let reservations = stored(
        "reservations",
        scene.admin.get("/api/v1/nodes/worker-0").uid(),
    )
    .to_string();
    let config_map = scene.admin.merge(
        &format!("{CONFIG_MAPS}/daemonset-scale-guard"),
        &json!({"data": {"reservations": reservations}}),
    );
    let daemonset = scene
        .admin
        .get("/apis/apps/v1/namespaces/daemonset-scale/daemonsets/daemonset-scale-guard");
    let owners = [(&config_map, true), (&daemonset, false)].map(|(owner, controller)| {
        json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner.name(), "uid": owner.uid(), "controller": controller})
    });
    scene.token(NAMESPACE, "default");
    for node in ["worker-1", "worker-2"] {
        let metadata =
            json!({"name": format!("daemonset-scale-guard-{node}"), "ownerReferences": owners});
        let own = json!({"metadata": metadata, "spec": {"nodeName": node, "nodeSelector": null}});
        scene
            .admin
            .create(PODS, &merged(daemonset["spec"]["template"].clone(), own));
    }
    scene.await_guard_pods(2);
}

/// Any write to a pod would show in its resource version.
fn state(scene: &Scene) -> (Vec<Value>, Value) {
    (
        scene.pods("agent"),
        scene.admin.get(SECRET)["data"]["tls.crt"].take(),
    )
}

fn assert_upgrades(scene: &Scene, install: Install, upgrade: &str) {
    store_what_its_server_would(scene, install);
    let (before, pods) = (state(scene), scene.admin.record(&scene.path("pods")));
    let (our_pods, old_guard_pods) = (scene.admin.record(PODS), scene.guard_pods());
    scene.end_outage();
    scene.shell(upgrade).success();
    scene.await_install();

    let leader = scene.leader();
    if install == Install::Default {
        assert_eq!(
            webhooks(scene),
            [
                "fallback", "eviction", "cordon", "owners", "guard", "rollout"
            ]
        );
        scene.await_agent(3);
        eventually("the leader's count", 3.0, || leader.metric("linked_pods"));
    } else {
        assert_eq!(
            webhooks(scene),
            ["fallback", "eviction", "guard", "rollout"]
        );
        scene.await_numbers("agent", [3, 2, 2, 0]);
        eventually("the leader's count", 1.0, || {
            leader.metric("reserved_nodes")
        });
        eventually("the guard pods' priorities", [1_000_000_000; 2], || {
            Vec::from_iter(
                scene
                    .guard_pods()
                    .iter()
                    .map(|pod| pod["spec"]["priority"].int()),
            )
        });
        crate::guard::pods::assert_always_held(
            old_guard_pods,
            our_pods.states(),
            &["worker-1", "worker-2"],
        );
        assert_has(
            scene.ask_to_drain("worker-1").message(),
            "Being drained: worker-0.",
        );
        assert_eq!(
            (
                scene.admin.fetch(API_SERVICE).code,
                pods.states().iter().any(is_linked)
            ),
            (404, false)
        );
    }
    assert_eq!((state(scene), check(scene, "").code), (before, 0));
    assert_eq!(
        scene.admin.get(&format!("{LEASES}/daemonset-scale"))["spec"]["leaseTransitions"],
        4
    );
}

fn assert_kubectl_upgrades(install: Install, from: &str, to: &str) {
    let scene = before_the_release_is_installed();
    let original = owners(&scene, "agent");
    scene
        .kubectl(&format!("apply --validate=false -k {RELEASED}{from}"))
        .success();
    assert_upgrades(
        &scene,
        install,
        &format!(
            "INSTALL={to}\n{}",
            snippet("CHANGELOG.md", "kubectl-upgrade")
        ),
    );
    scene
        .shell(&snippet("docs/operations.md", "uninstall"))
        .success();
    assert_nothing_left(&scene, &original);
}

#[test]
fn kubectl_upgrades_the_default_install() {
    assert_kubectl_upgrades(Install::Default, "", "manifests");
}

#[test]
fn kubectl_upgrades_the_recommended_install() {
    assert_kubectl_upgrades(
        Install::Recommended,
        "/overlays/recommended",
        crate::WEBHOOK_ONLY,
    );
}

const HELM_UPGRADE: &str = "upgrade daemonset-scale manifests/chart -n daemonset-scale";

#[test]
fn helm_upgrades_the_default_install() {
    let scene = before_the_release_is_installed();
    scene
        .helm(&format!(
            "install daemonset-scale {RELEASED}/chart --create-namespace -n {NAMESPACE}"
        ))
        .success();
    assert_has(
        &scene
            .helm(&format!("{HELM_UPGRADE} --reuse-values"))
            .failure(),
        "linkOnCreate",
    );
    assert_upgrades(&scene, Install::Default, &format!("helm {HELM_UPGRADE}"));
}

#[test]
fn helm_upgrades_the_recommended_install_and_never_starts_to_link() {
    let scene = before_the_release_is_installed();
    let values = format!("-f {RELEASED}/chart/values-recommended.yaml");
    scene
        .helm(&format!(
            "install daemonset-scale {RELEASED}/chart --create-namespace -n {NAMESPACE} {values}"
        ))
        .success();
    assert_has(&scene.helm(HELM_UPGRADE).failure(), "countMisscheduled");
    assert_has(
        &scene
            .helm(&format!("{HELM_UPGRADE} --set image.tag=new"))
            .failure(),
        "this install links no pod",
    );
    assert_upgrades(
        &scene,
        Install::Recommended,
        &snippet("CHANGELOG.md", "helm-upgrade"),
    );
}
