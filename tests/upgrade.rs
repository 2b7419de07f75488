//! Upgrades from an earlier release in the middle of maintenance. `scripts/check-upgrade` builds that release, and runs this.

use std::{env, path::PathBuf, thread};

use serde_json::json;
use testbed::{
    Json, Lease, NAMESPACE, Options, Scene, eventually,
    guard::{CONFIG_MAPS, PODS, annotated, assert_always_held, reserved_in},
};

const SECRET: &str = "/api/v1/namespaces/daemonset-scale/secrets/daemonset-scale-tls";

/// Each script is given the folder of its manifests as `$MANIFESTS`.
fn assert_upgrades(install: &str, upgrade: &str) {
    let previous = PathBuf::from(
        env::var_os("PREVIOUS_RELEASE").expect("scripts/check-upgrade sets PREVIOUS_RELEASE"),
    );
    let options = Options {
        previous_binary: Some(previous.join("daemonset-scale")),
        ..Options::new(env!("CARGO_BIN_EXE_daemonset-scale"))
    };
    let scene = Scene::new(Lease::bare(options), 4);
    let apply = |script: &str, manifests: PathBuf| {
        scene
            .shell(&format!("MANIFESTS='{}'\n{script}", manifests.display()))
            .success();
        scene.await_answer();
    };
    let binaries = || {
        let running = scene
            .replicas()
            .into_iter()
            .filter_map(|replica| replica.process_id());
        Vec::from_iter(running.map(|id| {
            std::fs::read_link(format!("/proc/{id}/exe"))
                .unwrap()
                .starts_with(&previous)
        }))
    };
    apply(install, previous.join("manifests"));
    assert_eq!(binaries(), [true; 2]);
    scene.refresh_discovery();
    scene.daemonset("agent", 4, json!({}));
    scene.guard("agent", json!({"maxUnavailable": 1}), annotated());
    scene.await_guard_pods(4);
    scene.await_agent(4);
    scene.drain("worker-0", 60).success();

    thread::scope(|scope| {
        // An operator's loop runs a drain again that has met a replica as it stops.
        let waiting = scope
            .spawn(|| eventually("the waiting drain", 0, || scene.drain("worker-1", 150).code));
        eventually("the wait's Events", ["DrainWaiting"], || {
            scene.node_events("worker-1")
        });
        eventually("linked pods", 2, || scene.linked("agent"));
        // Any write to a pod would show in its resource version.
        let state = || {
            (
                scene.pods("agent"),
                scene.admin.get(SECRET)["data"]["tls.crt"].take(),
            )
        };
        let (before, guard_pods) = (state(), scene.guard_pods());
        let (our_pods, stored) = (scene.admin.record(PODS), scene.admin.record(CONFIG_MAPS));

        apply(upgrade, testbed::root().join("manifests"));
        assert_eq!(binaries(), [false; 2]);
        eventually("guard pods of the previous release", 0, || {
            scene
                .guard_pods()
                .iter()
                .filter(|pod| {
                    pod["spec"]["containers"][0]["image"]
                        .text()
                        .ends_with(":previous")
                })
                .count()
        });
        scene.await_guard_pods(3);
        scene.await_refusal("worker-1", "Being drained: worker-0.");
        scene.await_numbers("agent", [4, 3, 3, 0]);
        assert_eq!((state(), waiting.is_finished()), (before, false));
        assert_always_held(
            guard_pods,
            our_pods.states(),
            &["worker-1", "worker-2", "worker-3"],
        );
        assert!(
            stored
                .states()
                .iter()
                .all(|state| reserved_in(state) == ["worker-0"])
        );

        scene.reboot_and_uncordon("worker-0");
        waiting.join().unwrap();
    });
    assert_eq!(scene.reserved(), ["worker-1"]);
    scene.cli("check -A").success();
}

#[test]
fn with_kubectl() {
    let apply = r#"kubectl apply -k "$MANIFESTS""#;
    assert_upgrades(apply, apply);
}

#[test]
fn with_helm() {
    let release = format!(r#"daemonset-scale "$MANIFESTS/chart" -n {NAMESPACE}"#);
    assert_upgrades(
        &format!("helm install {release} --create-namespace --set image.tag=previous"),
        &format!("helm upgrade {release} --reset-values"),
    );
}
