//! Metrics, alerts, the dashboard and logs.

use std::{collections::BTreeSet, fs, process::Command};

use serde_json::{Value, json};
use testbed::{Json, NAMESPACE, eventually, process::run, root, tools::Tool};

use crate::{assert_has, bare, helm_install};

const ALERTS: &str = "manifests/chart/files/alerts.yaml";

fn read(path: &str) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

fn promtool(arguments: &[&str]) -> String {
    run(Command::new(Tool::promtool().path()).args(arguments).current_dir(root())).success()
}

fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(&read("manifests/chart/files/dashboard.json")).unwrap();
    dashboard["panels"]
        .items()
        .iter()
        .flat_map(|panel| panel["targets"].items())
        .map(|it| it["expr"].text().into())
        .collect()
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|word| word.starts_with("daemonset_scale_"))
        .collect()
}

#[test]
fn alerts_pass_their_unit_tests_and_have_runbook_entries() {
    assert_has(&promtool(&["test", "rules", "tests/alerts.yaml"]), "SUCCESS");
    for alert in read(ALERTS).lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert_has(&read("docs/runbook.md"), &format!("\n## {alert}\n"));
        assert_has(&read("tests/alerts.yaml"), &format!("alertname: {alert}"));
    }
    let rules: Vec<_> = dashboard_queries()
        .iter()
        .enumerate()
        .map(|(at, query)| json!({"record": format!("q{at}"), "expr": query}))
        .collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string()).unwrap();
    assert_has(&promtool(&["check", "rules", file.path().to_str().unwrap()]), &format!("{} rules found", rules.len()));
}

#[test]
fn metrics_are_bounded_and_logs_hold_no_secret() {
    let scene = bare(3);
    helm_install(&scene, NAMESPACE, "--set log.format=json,log.level=debug");
    scene.budgeted_agent(3);
    let (leader, follower) = (scene.leader(), scene.follower());
    eventually("linked pods", 3.0, || leader.metric("linked_pods"));
    assert_eq!(
        [follower.metric("linked_pods"), follower.metric("leader "), follower.metric("candidate")],
        [0.0, 0.0, 1.0]
    );
    let client = scene.proxied_admin(&leader).with_header("authorization", "Bearer hunter2");
    for path in
        [scene.view("daemonsets/odd-name%0Aforged"), scene.view("daemonsets/odd-name/scale"), "/odd-name".into()]
    {
        assert_eq!(client.fetch(&path).code, 404);
    }
    let metrics = leader.metrics();
    assert!(!metrics.contains("odd-name") && !metrics.contains(&scene.namespace));
    assert_eq!(leader.metric(r#"requests_total{route="other",code="404"}"#), 1.0);
    let samples: String = metrics.lines().filter(|line| !line.starts_with('#')).flat_map(|line| [line, "\n"]).collect();
    let (queries, manual) = (dashboard_queries().join("\n") + &read(ALERTS), read("docs/configuration.md"));
    assert_eq!(metric_names(&queries).difference(&metric_names(&samples)).collect::<Vec<_>>(), Vec::<&&str>::new());
    for family in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE daemonset_scale_")?.split(' ').next()) {
        assert_has(&manual, &format!("`{family}"));
    }

    let log = scene.log(leader.name());
    assert!(
        log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok_and(|it| it["level"].is_string())),
        "{log}"
    );
    assert_has(&log, "refused a request");
    // How a ServiceAccount token, a PEM file and a PEM file in base64 begin.
    assert!(["hunter2", "eyJ", "BEGIN", "LS0tLS1"].iter().all(|secret| !log.contains(secret)), "{log}");
}
