//! `check -f`, with no cluster.

use std::process::Command;

use serde_json::{Value, json};
use testbed::{
    objects::{budget, merged, template, workload},
    process::{Outcome, run, run_with_input},
    root,
};

use crate::{assert_has, codes, options, rows};

fn command(arguments: &str) -> Command {
    let mut command = Command::new(options().binary);
    command
        .arg("check")
        .args(arguments.split_whitespace())
        .current_dir(root())
        .env_clear();
    command
}

fn check_input(input: &str, flags: &str) -> Outcome {
    run_with_input(&mut command(&format!("-f - {flags}")), input)
}

fn typed(kind: &str, object: Value) -> Value {
    let api_version = match kind {
        "PodDisruptionBudget" => "policy/v1",
        "CronJob" => "batch/v1",
        _ => "apps/v1",
    };
    merged(object, json!({"apiVersion": api_version, "kind": kind}))
}

#[test]
fn it_says_which_pdbs_need_us_and_what_is_wrong_with_them() {
    let both = |other| json!({"maxUnavailable": 1, "selector": {"matchExpressions": [{"key": "app", "operator": "In", "values": other}]}});
    let traps = [
        ("fine", json!({"maxUnavailable": "10%"}), ""),
        ("counted", json!({"minAvailable": 1}), ""),
        ("blocked", json!({"minAvailable": "100%"}), "NeverAllows"),
        ("open", json!({"maxUnavailable": "100%"}), "ProtectsNothing"),
        ("mixed", both(["mixed", "web"]), "MixedOwners"),
        ("batch", both(["batch", "nightly"]), "OwnerWithoutScale"),
        ("out", json!({"maxUnavailable": 1}), ""),
    ];
    let mut items = vec![
        typed("Deployment", workload("web")),
        typed(
            "CronJob",
            json!({"metadata": {"name": "nightly"}, "spec": {"jobTemplate": {"spec": {"template": template("nightly")}}}}),
        ),
        typed(
            "PodDisruptionBudget",
            budget("unrelated", json!({"maxUnavailable": 1})),
        ),
    ];
    for (name, spec, _) in &traps {
        let annotations = json!({"daemonset-scale.io/link": (*name == "out").then_some("false")});
        items.push(typed(
            "DaemonSet",
            merged(
                workload(name),
                json!({"metadata": {"annotations": annotations}}),
            ),
        ));
        items.push(typed("PodDisruptionBudget", budget(name, spec.clone())));
    }
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
    let outcome = check_input(&list, "-o json");
    let report = outcome.json();
    for (name, _, found) in traps.iter() {
        assert_eq!(codes(&report, &format!("/{name}")).join(" "), *found);
    }
    let left_out = ["", " --ignore-left-out"]
        .map(|more| check_input(&list, &format!("--exclude-namespaces=default{more}")).code);
    assert_eq!((outcome.code, left_out), (0, [1, 0]));
    assert_eq!(
        rows(&check_input(&list, "-n x fine counted").success())[..3],
        [
            "NAMESPACE NAME DAEMONSETS LIMIT NEEDS-DAEMONSET-SCALE DRAINS-WAIT",
            "x fine fine maxUnavailable=10% yes no",
            "x counted counted minAvailable=1 no no"
        ]
    );
}

#[test]
fn a_file_as_people_save_it_gives_the_same_result() {
    let clean = std::fs::read_to_string(root().join("tests/fixtures/cases/quota.yaml")).unwrap();
    let expected = run(&mut command("-f tests/fixtures/cases/quota.yaml")).success();
    assert_has(&expected, "maxUnavailable=1");
    let ports = "apiVersion: v1\nkind: ConfigMap\ndata:\n  8080: on\n";
    for saved in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        format!("---\n# Source: empty.yaml\n---\n\n{clean}---\n{ports}---\n"),
        clean.replace(
            "  name: agent\n",
            "  name: agent\n  labels:\n  annotations: {a: b, a: c}\n",
        ),
    ] {
        assert_eq!(check_input(&saved, "").success(), expected, "{saved}");
    }
    let utf16 = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &utf16,
        format!("\u{feff}{clean}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>(),
    )
    .unwrap();
    assert_eq!(run(command("-f").arg(utf16.path())).success(), expected);
}

#[test]
fn bad_input_is_refused_by_its_cause() {
    let pdb = |spec| typed("PodDisruptionBudget", budget("a", spec)).to_string();
    for (input, cause) in [
        (String::new(), "it has no object"),
        (
            "kind: Secret\nstringData: {key: [hunter2\n".into(),
            "not valid YAML or JSON",
        ),
        (
            "Error: chart not found".into(),
            "document 1: it is no Kubernetes object",
        ),
        ("[".repeat(100_000), "not valid YAML or JSON"),
        (
            typed("Daemonset", workload("a")).to_string(),
            "spelled DaemonSet",
        ),
        (
            typed("ＤａｅｍｏｎＳｅｔ", workload("a")).to_string(),
            "a kind has only ASCII letters",
        ),
        (typed("DaemonSet", workload("")).to_string(), "has no name"),
        (
            pdb(json!({"maxUnavailable": "1"})),
            "neither an unquoted count nor a percentage",
        ),
        (
            pdb(json!({"maxUnavailable": 1, "minAvailable": 1})),
            "sets both",
        ),
    ] {
        let outcome = check_input(&input, "");
        assert!(
            outcome.code == 2 && !outcome.stderr.contains("hunter2"),
            "{outcome:?}"
        );
        assert_has(&outcome.stderr, cause);
    }
}

#[test]
fn folders_comments_and_commit_hashes_are_read() {
    for arguments in [
        "-R -f tests/fixtures/files/folder",
        "-f tests/fixtures/files/folder/base",
        "-f tests/fixtures/files/commit-hash.yaml",
        "-f tests/fixtures/files/long-comment.yaml",
    ] {
        let text = run(&mut command(&format!("{arguments} --fail-on warning"))).success();
        assert_eq!(
            rows(&text)[1],
            "default agent agent maxUnavailable=1 yes no",
            "{arguments}"
        );
    }
    assert_has(
        &run(&mut command("-f tests/fixtures/files/folder")).failure(),
        "-R looks in its subfolders",
    );
}

#[test]
fn no_unsafe_manifest_passes_and_a_known_finding_can_be_accepted() {
    for (file, code, words) in [
        ("kustomization", "", "run kubectl kustomize"),
        (
            "removed-version",
            "",
            "PodDisruptionBudget agent is not valid: its apiVersion is \"policy/v1beta1\"",
        ),
        (
            "selector-misindented",
            "",
            "PodDisruptionBudget agent is not valid: spec.matchLabels is no field",
        ),
        (
            "rollout-wider-than-pdb",
            "RolloutWiderThanBudget",
            "where this PDB allows 1",
        ),
        (
            "selector-typo",
            "ProtectsNothing",
            "The pods of DaemonSet agent have app=agent",
        ),
        ("surge-with-host-port", "SurgeCannotSchedule", "maxSurge"),
        (
            "tolerates-everything",
            "PacesNothing",
            "daemonset-scale.io/guard-drains",
        ),
    ] {
        let check = |flags: &str| {
            run(&mut command(&format!(
                "-f tests/fixtures/files/unsafe/{file}.yaml --fail-on warning {flags}"
            )))
        };
        let outcome = check("");
        if code.is_empty() {
            assert_eq!(outcome.code, 2);
            for part in [file, words].iter() {
                assert_has(&outcome.stderr, part);
            }
        } else {
            assert_has(&outcome.stdout, words);
            assert_eq!(
                (outcome.code, codes(&check("-o json").json(), "/agent")),
                (1, vec![code])
            );
            assert_eq!(
                [
                    check(&format!("--ignore Stale,{code}")).code,
                    check("--ignore Stale").code
                ],
                [0, 1]
            );
        }
    }
    assert_has(
        &check_input("", "--ignore NeverAlows").failure(),
        "the nearest is NeverAllows",
    );
}
