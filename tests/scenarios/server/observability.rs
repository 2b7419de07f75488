//! Metrics, alerts, the dashboard and logs.

use std::{collections::BTreeSet, fs, process::Command};

use serde_json::{Value, json};
use testbed::{Json, NAMESPACE, eventually, process::run, root, tools::Tool};

use crate::{assert_has, bare, helm_install, install::chart};

const ALERTS: &str = "manifests/chart/files/alerts.yaml";

fn read(path: &str) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

fn promtool(arguments: &[&str]) -> String {
    run(Command::new(Tool::promtool().path())
        .args(arguments)
        .current_dir(root()))
    .success()
}

fn dashboard_queries() -> Vec<String> {
    let dashboard: Value =
        serde_json::from_str(&read("manifests/chart/files/dashboard.json")).unwrap();
    dashboard["panels"]
        .items()
        .iter()
        .flat_map(|panel| panel["targets"].items())
        .map(|target| target["expr"].text().into())
        .collect()
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|word| word.starts_with("daemonset_scale_"))
        .collect()
}

#[test]
fn alerts_pass_their_unit_tests_and_have_runbook_entries() {
    assert_has(
        &promtool(&["test", "rules", "tests/alerts.yaml"]),
        "SUCCESS",
    );
    for alert in read(ALERTS)
        .lines()
        .filter_map(|line| line.trim().strip_prefix("- alert: "))
    {
        assert_has(&read("docs/runbook.md"), &format!("\n## {alert}\n"));
        assert_has(&read("tests/alerts.yaml"), &format!("alertname: {alert}"));
    }
    let rules: Vec<_> = dashboard_queries()
        .iter()
        .enumerate()
        .map(|(at, query)| json!({"record": format!("q{at}"), "expr": query}))
        .collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &file,
        json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string(),
    )
    .unwrap();
    assert_has(
        &promtool(&["check", "rules", file.path().to_str().unwrap()]),
        &format!("{} rules found", rules.len()),
    );
}

#[test]
fn with_a_cluster_label_a_healthy_cluster_hides_no_broken_one() {
    let values = "{clusterLabel: site, dashboard: {enabled: true}, prometheusRule: {enabled: true, runbookUrl: 'https://example.com/runbook'}}";
    let all = chart::objects(&chart::template(values).success());
    let rules = &all["PrometheusRule/daemonset-scale"]["spec"];
    let dashboard: Value = serde_json::from_str(
        all["ConfigMap/daemonset-scale-dashboard"]["data"]["daemonset-scale.json"].text(),
    )
    .unwrap();

    // Each gauge stays at a bad value on "broken" and a good one elsewhere. "gone" stops reporting.
    let mut series = vec![
        json!({"series": r#"daemonset_scale_build_info{site="gone"}"#, "values": "1x10 stale"}),
    ];
    for (name, labels, good, bad) in [
        ("build_info", "", "1x99", "1x99"),
        ("leader", "", "1x99", "0x99"),
        ("budgets_out_of_sync", "", "0x99", "1x99"),
        ("budgets_closed", "", "0x99", "1x99"),
        (
            "closed_budget_info",
            r#"pdb_namespace="a",pdb="b","#,
            "_x99",
            "1x99",
        ),
        (
            "fallback_declined_total",
            r#"reason="behind","#,
            "0x99",
            "0+1x99",
        ),
        ("fallback_completed_total", "", "0x99", "0x99"),
        ("pending_pods", "", "0x99", "1x99"),
        ("link_failures_total", "", "0x99", "0+1x99"),
        ("cache_confirmed_timestamp_seconds", "", "0+60x99", "1x99"),
        (
            "requests_total",
            r#"route="scale",code="200","#,
            "0+10000x99",
            "0+1x99",
        ),
        (
            "requests_total",
            r#"route="scale",code="503","#,
            "0x99",
            "0+1x99",
        ),
        (
            "certificate_expiry_timestamp_seconds",
            "",
            "9999999x99",
            "9999x99",
        ),
        ("oldest_reservation_timestamp_seconds", "", "0x99", "1x99"),
        ("unguarded_nodes", "", "0x99", "1x99"),
        (
            "last_progress_timestamp_seconds",
            r#"pdb_namespace="a",pdb="b","#,
            "0+60x99",
            "1x99",
        ),
    ] {
        for (site, values) in [("healthy", good), ("broken", bad)] {
            series
                .push(json!({"series": format!("daemonset_scale_{name}{{{labels}site={site:?}}}"), "values": values}));
        }
    }

    let mut expectations = Vec::new();
    for rule in rules["groups"][0]["rules"].items() {
        let alert = rule["alert"].text();
        assert_eq!(
            rule["annotations"]["runbook_url"],
            format!("https://example.com/runbook#{}", alert.to_lowercase())
        );
        let site = if alert == "DaemonSetScaleDown" {
            "gone"
        } else {
            "broken"
        };
        let firing =
            format!(r#"count by (site) (ALERTS{{alertname="{alert}", alertstate="firing"}})"#);
        expectations.push(json!({"expr": firing, "eval_time": "90m", "exp_samples": [{"labels": format!("{{site={site:?}}}"), "value": 1}]}));
    }
    for target in dashboard["panels"]
        .items()
        .iter()
        .flat_map(|panel| panel["targets"].items())
    {
        assert!(
            target["expr"].text().contains(" by (site")
                && target["legendFormat"].text().starts_with("{{site}} "),
            "{target}"
        );
        let unlabelled = format!(
            r#"({}) unless on (site) group by (site) (daemonset_scale_build_info)"#,
            target["expr"].text()
        );
        expectations.push(json!({"expr": unlabelled, "eval_time": "90m", "exp_samples": []}));
    }

    let folder = tempfile::tempdir().unwrap();
    let test = json!({"rule_files": ["rules.json"], "tests": [{"interval": "1m", "input_series": series, "promql_expr_test": expectations}]});
    fs::write(folder.path().join("rules.json"), rules.to_string()).unwrap();
    fs::write(folder.path().join("test.json"), test.to_string()).unwrap();
    assert_has(
        &promtool(&[
            "test",
            "rules",
            folder.path().join("test.json").to_str().unwrap(),
        ]),
        "SUCCESS",
    );
}

#[test]
fn metrics_are_bounded_and_logs_hold_no_secret() {
    let scene = bare(3);
    helm_install(&scene, NAMESPACE, "--set log.format=json,log.level=debug");
    scene.budgeted_agent(3);
    let (leader, follower) = (scene.leader(), scene.follower());
    eventually("linked pods", 3.0, || leader.metric("linked_pods"));
    assert_eq!(
        [follower.metric("linked_pods"), follower.metric("leader ")],
        [0.0, 0.0]
    );
    let client = scene
        .proxied_admin(&leader)
        .with_header("authorization", "Bearer hunter2");
    for path in [
        scene.view("daemonsets/odd-name%0Aforged"),
        scene.view("daemonsets/odd-name/scale"),
        "/odd-name".into(),
    ] {
        assert_eq!(client.fetch(&path).code, 404);
    }
    // The only names are those of PDBs that are in the way. One that never allows anything is not closed.
    scene.daemonset("blocked", 3, json!({}));
    scene.budget("blocked", json!({"maxUnavailable": 0}));
    scene.await_numbers("blocked", [3, 3, 3, 0]);
    scene.set_ready(&scene.pods("agent")[0], false);
    let series = format!(
        r#"closed_budget_info{{pdb_namespace="{}",pdb="agent"}}"#,
        scene.namespace
    );
    eventually("the closed PDBs", (1.0, Some(1.0)), || {
        (leader.metric("budgets_closed"), leader.try_metric(&series))
    });
    let metrics = leader.metrics();
    assert!(!metrics.contains("odd-name") && metrics.matches(&scene.namespace).count() == 1);
    assert_eq!(
        leader.metric(r#"requests_total{route="other",code="404"}"#),
        1.0
    );
    scene.merge("poddisruptionbudgets/blocked", testbed::guard::annotated());
    scene.await_guard_pods(3);
    eventually("a PDB that holds a drain", true, || {
        scene.ask_to_drain("worker-2");
        leader
            .try_metric("last_progress_timestamp_seconds")
            .is_some()
    });
    let metrics = leader.metrics();
    let samples: String = metrics
        .lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(|line| [line, "\n"])
        .collect();
    let (queries, manual) = (
        dashboard_queries().join("\n") + &read(ALERTS),
        read("docs/configuration.md"),
    );
    assert_eq!(
        metric_names(&queries)
            .difference(&metric_names(&samples))
            .collect::<Vec<_>>(),
        Vec::<&&str>::new()
    );
    for family in metrics.lines().filter_map(|line| {
        line.strip_prefix("# TYPE daemonset_scale_")?
            .split(' ')
            .next()
    }) {
        assert_has(&manual, &format!("`{family}"));
    }

    let log = scene.log(leader.name());
    assert!(
        log.lines().all(|line| serde_json::from_str::<Value>(line)
            .is_ok_and(|entry| entry["level"].is_string())),
        "{log}"
    );
    assert_has(&log, "refused a request");
    // How a ServiceAccount token, a PEM file and a PEM file in base64 begin.
    assert!(
        ["hunter2", "eyJ", "BEGIN", "LS0tLS1"]
            .iter()
            .all(|secret| !log.contains(secret)),
        "{log}"
    );
}
