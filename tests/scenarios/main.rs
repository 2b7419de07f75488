//! Behaviour, proved on a real control plane with the shipped manifests. Run it with `scripts/test`.

// Tests start in the order of their names, and these take longest.
#[path = "soak/mod.rs"]
mod a_soak;
mod bed;
mod cli;
mod eviction;
mod fallback;
mod guard;
mod install;
mod link;
mod scale;
mod server;

use serde_json::Value;
use testbed::{
    Json, Lease, Options, Scene, client::Recording, objects::is_failed, process::Outcome,
};

fn options() -> Options {
    Options::new(env!("CARGO_BIN_EXE_daemonset-scale"))
}

/// The default install, on a cluster that later scenarios use again.
fn shared(nodes: usize) -> Scene {
    Scene::new(Lease::pooled(options(), "manifests"), nodes)
}

/// The default install, on a cluster that this scenario may damage.
fn own(nodes: usize) -> Scene {
    Scene::new(Lease::pooled(options(), "manifests").for_good(), nodes)
}

const HANDS_OFF: &str = "manifests/overlays/hands-off";
const WEBHOOK_ONLY: &str = "manifests/overlays/webhook-only";

/// Another install, on a cluster that later scenarios use again.
fn shared_with(kustomization: &'static str, nodes: usize) -> Scene {
    Scene::new(Lease::pooled(options(), kustomization), nodes)
}

/// The default install, with a replica on each of two kube-apiservers.
fn with_two_api_servers(nodes: usize) -> Scene {
    let scene = Scene::new(
        Lease::bare(Options {
            has_second_api_server: true,
            ..options()
        }),
        nodes,
    );
    scene.install("manifests");
    scene
}

/// A cluster without us.
fn bare(nodes: usize) -> Scene {
    Scene::new(Lease::bare(options()), nodes)
}

/// Installs the chart, or upgrades it, with helm's own arguments.
fn helm_install(scene: &Scene, namespace: &str, arguments: &str) {
    let install = format!(
        "upgrade --install daemonset-scale manifests/chart --create-namespace -n {namespace} {arguments}"
    );
    scene.helm(&install).success();
    scene.await_install();
    scene.refresh_discovery();
}

/// Each pod's uid and owner references.
fn owners(scene: &Scene, app: &str) -> Vec<(String, Value)> {
    scene
        .pods(app)
        .iter()
        .map(|pod| (pod.uid().into(), pod["metadata"]["ownerReferences"].clone()))
        .collect()
}

fn may(scene: &Scene, permission: &str) -> bool {
    let answer = scene
        .kubectl(&format!(
            "auth can-i {permission} --as={}",
            testbed::OUR_ACCOUNT
        ))
        .stdout;
    assert!(
        answer.starts_with("yes") || answer.starts_with("no"),
        "{permission}: {answer:?}"
    );
    answer.starts_with("yes")
}

/// The names of our registered webhooks, without their domain.
fn webhooks(scene: &Scene) -> Vec<String> {
    let configurations = [
        testbed::WEBHOOK,
        testbed::VALIDATING_WEBHOOK,
        testbed::GUARD_WEBHOOK,
    ]
    .map(|path| scene.admin.fetch(path).body);
    let all = configurations
        .iter()
        .flat_map(|configuration| configuration["webhooks"].items());
    all.map(|webhook| {
        webhook["name"]
            .text()
            .trim_end_matches(".daemonset-scale.io")
            .into()
    })
    .collect()
}

/// Makes the disruption controller compute a PDB again.
fn wake(scene: &Scene, budget: &str) {
    let patch =
        serde_json::json!({"metadata": {"annotations": {"wake": fastrand::u64(..).to_string()}}});
    scene.merge(&format!("poddisruptionbudgets/{budget}"), patch);
}

/// The controller takes PDBs in turn, and each status that it writes queues one more sync.
fn await_idle_controller(scene: &Scene) {
    for _ in 0..3 {
        let marker = format!("marker-{}", fastrand::u32(..));
        scene.budget(&marker, serde_json::json!({"minAvailable": 0}));
        scene.await_numbers(&marker, [0; 4]);
    }
}

#[track_caller]
fn assert_never_failed(states: &Recording) {
    let states = states.states();
    assert!(!states.is_empty(), "the PDB was never written");
    let failed = states.iter().find(|state| is_failed(state));
    assert_eq!(
        failed.map(|state| format!("{}: {}", state.name(), state["status"])),
        None
    );
}

fn check(scene: &Scene, flags: &str) -> Outcome {
    scene.cli(&format!("check -n {} {flags}", scene.namespace))
}

/// The codes of the findings whose subject ends so.
fn codes<'a>(report: &'a Value, subject: &str) -> Vec<&'a str> {
    let about = report["findings"]
        .items()
        .iter()
        .filter(|finding| finding["subject"].text().ends_with(subject));
    about
        .inspect(|finding| assert!(!finding["remedy"].text().is_empty()))
        .map(|finding| finding["code"].text())
        .collect()
}

fn has_mark(scene: &Scene, budget: &str) -> bool {
    scene.get(&format!("poddisruptionbudgets/{budget}"))["metadata"]["annotations"]["daemonset-scale.io/nudged-at"]
        .is_string()
}

/// The codes that the garbage collector got for this scene's "agent".
fn collector_lookups(scene: &Scene) -> Vec<i64> {
    let by_collector = scene
        .audit()
        .into_iter()
        .filter(|call| call.user.ends_with("garbage-collector"));
    by_collector
        .filter(|call| call.namespace == scene.namespace && call.name == "agent")
        .map(|call| call.code)
        .collect()
}

/// The lines of a table, with single spaces between the cells.
fn rows(table: &str) -> Vec<String> {
    table
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect()
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// The fenced code block that follows a marker comment in one of our documents.
fn snippet(document: &str, marker: &str) -> String {
    let text = std::fs::read_to_string(testbed::root().join(document)).unwrap();
    let block = text
        .split(&format!("<!-- tested: {marker} -->"))
        .nth(1)
        .and_then(|rest| rest.split("```").nth(1));
    block
        .and_then(|block| block.split_once('\n'))
        .unwrap_or_else(|| panic!("{document} has no snippet {marker}"))
        .1
        .into()
}
