//! Behaviour, proved on a real control plane with the shipped manifests. Run it with `scripts/test`.

mod api;
mod auth;
mod bed;
mod budget;
mod certificates;
mod chart;
mod check;
mod command_line;
mod conformance;
mod drain;
mod explain;
mod faults;
mod fence;
mod karpenter;
mod limits;
mod link;
mod linker;
mod observability;
mod openapi;
mod soak;
mod traffic;
mod uninstall;
mod watches;

use serde_json::Value;
use testbed::{Json, Lease, Options, Scene};

fn options() -> Options {
    Options::new(env!("CARGO_BIN_EXE_daemonset-scale"))
}

/// The default install, on a cluster that later scenarios use again.
fn shared(nodes: usize) -> Scene {
    Scene::new(Lease::pooled(options()), nodes)
}

/// The default install, on a cluster that this scenario may damage.
fn own(nodes: usize) -> Scene {
    Scene::new(Lease::pooled(options()).for_good(), nodes)
}

/// A cluster without us.
fn bare(nodes: usize) -> Scene {
    Scene::new(Lease::bare(options()), nodes)
}

/// Installs the chart, or upgrades it, with helm's own arguments.
fn helm_install(scene: &Scene, namespace: &str, arguments: &str) {
    let install =
        format!("upgrade --install daemonset-scale manifests/chart --create-namespace -n {namespace} {arguments}");
    scene.helm(&install).success();
    scene.await_install();
    scene.refresh_discovery();
}

/// Each pod's uid and owner references.
fn owners(scene: &Scene, app: &str) -> Vec<(String, Value)> {
    scene.pods(app).iter().map(|pod| (pod.uid().into(), pod["metadata"]["ownerReferences"].clone())).collect()
}

fn has_mark(scene: &Scene, budget: &str) -> bool {
    scene.get(&format!("poddisruptionbudgets/{budget}"))["metadata"]["annotations"]["daemonset-scale.io/nudged-at"]
        .is_string()
}

/// The codes that the garbage collector got for this scene's "agent". A shared cluster's log has earlier scenes too.
fn collector_lookups(scene: &Scene) -> Vec<i64> {
    let by_collector = scene.audit().into_iter().filter(|it| it.user.ends_with("garbage-collector"));
    by_collector.filter(|it| it.namespace == scene.namespace && it.name == "agent").map(|it| it.code).collect()
}

/// The lines of a table, with single spaces between the cells.
fn rows(table: &str) -> Vec<String> {
    table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// The fenced code block that follows a marker comment in one of our documents.
fn snippet(document: &str, marker: &str) -> String {
    let text = std::fs::read_to_string(testbed::root().join(document)).unwrap();
    let block = text.split(&format!("<!-- tested: {marker} -->")).nth(1).and_then(|rest| rest.split("```").nth(1));
    block
        .and_then(|block| block.split_once('\n'))
        .unwrap_or_else(|| panic!("{document} has no snippet {marker}"))
        .1
        .into()
}
