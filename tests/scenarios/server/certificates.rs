//! The serving certificate.

use std::collections::HashSet;

use k8s_openapi::ByteString;
use serde_json::{Value, json};
use testbed::{
    API, API_SERVICE, Json, NAMESPACE, RUNTIME, Replica, Scene, WEBHOOK,
    client::JSON_PATCH,
    eventually,
    pki::{Authority, certificates},
};

use super::traffic::assert_unbroken_during;
use crate::{assert_has, bare, helm_install, own};

const SECRET: &str = "/api/v1/namespaces/daemonset-scale/secrets/daemonset-scale-tls";

/// What a new connection gets, if kube-apiserver's bundle trusts it.
fn served(scene: &Scene, replica: &Replica) -> Option<Vec<u8>> {
    let stream = RUNTIME
        .block_on(scene.direct(replica, None).handshake("h2"))
        .ok()?;
    Some(stream.get_ref().1.peer_certificates()?[0].to_vec())
}

/// The Secret, both bundles and both replicas agree.
fn await_agreement(scene: &Scene) -> Value {
    let stored = testbed::wait_for("one CA everywhere", || {
        let data = scene.admin.fetch(SECRET).body["data"].take();
        let bundles = [
            scene.admin.get(API_SERVICE)["spec"].take(),
            scene.admin.get(WEBHOOK)["webhooks"][0]["clientConfig"].take(),
        ];
        let is_published = bundles.iter().all(|endpoint| {
            endpoint["caBundle"].is_string() && endpoint["caBundle"] == data["ca.crt"]
        });
        let ByteString(pem) = serde_json::from_value(data["tls.crt"].clone()).unwrap_or_default();
        let leaf = certificates(&String::from_utf8_lossy(&pem))
            .first()
            .map(|leaf| leaf.to_vec());
        let is_served = leaf.is_some()
            && scene
                .replicas()
                .iter()
                .all(|replica| served(scene, replica) == leaf);
        (is_published && is_served)
            .then_some(data)
            .ok_or((is_published, is_served))
    });
    eventually("the API", 200, || scene.admin.fetch(API).code);
    stored
}

#[test]
fn replicas_agree_on_one_ca_and_repair_any_damage() {
    let scene = own(0);
    let first = await_agreement(&scene);
    assert_eq!(
        scene.admin.get(API_SERVICE)["spec"]["insecureSkipTLSVerify"],
        Value::Null
    );

    scene
        .admin
        .merge(API_SERVICE, &json!({"spec": {"caBundle": null}}));
    scene
        .admin
        .patch(
            WEBHOOK,
            JSON_PATCH,
            &json!([{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]),
        )
        .ok();
    assert_eq!(
        await_agreement(&scene),
        first,
        "a wiped bundle needs no new CA"
    );
    scene
        .admin
        .merge(SECRET, &json!({"data": {"tls.key": "anVuaw=="}}));
    eventually("the damaged key", false, || {
        scene.admin.get(SECRET)["data"]["tls.key"] == "anVuaw=="
    });
    let second = await_agreement(&scene);
    scene.admin.delete(SECRET);
    assert_ne!(await_agreement(&scene)["ca.crt"], second["ca.crt"]);

    // Both start at once with no Secret.
    scene.begin_outage();
    scene.admin.delete(SECRET);
    let token = json!({"metadata": {"name": "daemonset-scale-tls", "annotations": {"kubernetes.io/service-account.name": "default"}},
        "apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/service-account-token"});
    let minted = scene.client_as(NAMESPACE, "daemonset-scale").patch(
        &format!("{SECRET}?fieldManager=x"),
        "application/apply-patch+yaml",
        &token,
    );
    assert_has(minted.message(), "may only create an Opaque Secret");
    let states = scene
        .admin
        .record("/api/v1/namespaces/daemonset-scale/secrets");
    scene.end_outage();
    await_agreement(&scene);
    let states = states.states();
    assert_eq!(
        states
            .iter()
            .filter_map(|secret| secret["data"]["ca.crt"].as_str())
            .collect::<HashSet<_>>()
            .len(),
        1
    );
}

#[test]
fn the_ca_rotates_with_no_failed_request() {
    let scene = bare(1);
    helm_install(&scene, NAMESPACE, "--set tls.lifetime=32s");
    scene.budgeted_agent(1);
    let first_ca = certificates(&scene.ca_bundle()).remove(0);
    let mut leaves = HashSet::new();
    assert_unbroken_during(&scene, || {
        eventually(
            "certificates served, and whether the first CA remains",
            (3, false),
            || {
                leaves.extend(
                    scene
                        .replicas()
                        .iter()
                        .map(|replica| served(&scene, replica).expect("a trusted certificate")),
                );
                (
                    leaves.len().min(3),
                    certificates(&scene.ca_bundle()).contains(&first_ca),
                )
            },
        );
    });
    assert!(scene.replicas().iter().all(|replica| replica.starts() == 1));
}

#[test]
fn files_are_reloaded_when_they_change() {
    let scene = bare(1);
    let (ca, secret) = (
        Authority::new("theirs"),
        "/api/v1/namespaces/default/secrets/serving",
    );
    let as_saved_on_windows = |pem: &str| format!("\u{feff}{}\r\n", pem.replace('\n', "\r\n"));
    let [first, second] = [(); 2].map(|()| ca.server(&["daemonset-scale.default.svc"]));
    let content = |certificate: &str, key: &str| json!({"metadata": {"name": "serving"}, "stringData": {"tls.crt": certificate, "tls.key": key}});
    scene.admin.create(
        "/api/v1/namespaces/default/secrets",
        &content(&first.certificate, &first.key),
    );
    let bundle = scene
        .sandbox
        .write("theirs.crt", as_saved_on_windows(&ca.pem()));
    helm_install(
        &scene,
        "default",
        &format!(
            "--set tls.type=secret,tls.secret.name=serving --set-file tls.secret.caBundle={bundle}"
        ),
    );
    scene.budgeted_agent(1);

    let replica = scene.leader();
    let leaf = |pem: &str| Some(certificates(pem)[0].to_vec());
    assert_unbroken_during(&scene, || {
        scene
            .admin
            .merge(secret, &content(&second.certificate, &first.key));
        eventually("a warning", true, || {
            scene
                .log(replica.name())
                .contains("the key does not belong to the certificate")
        });
        assert_eq!(served(&scene, &replica), leaf(&first.certificate));
        scene.admin.merge(
            secret,
            &content(
                &as_saved_on_windows(&second.certificate),
                &as_saved_on_windows(&second.key),
            ),
        );
        eventually("the new certificate", true, || {
            served(&scene, &replica) == leaf(&second.certificate)
        });
    });
    assert!(
        scene
            .admin
            .list("/api/v1/secrets")
            .iter()
            .all(|secret| secret.name() != "daemonset-scale-tls")
    );
}
