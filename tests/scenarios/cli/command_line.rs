//! Mistakes at the command line, and the process's own life.

use std::process::Command;

use serde_json::json;
use testbed::{
    NAMESPACE,
    client::plain_get,
    eventually,
    process::{Outcome, Process, run},
    wait_for,
};

use crate::{assert_has, bare, options};

#[track_caller]
fn assert_one_line(outcome: Outcome, part: &str) {
    assert_eq!(
        (outcome.code, outcome.stderr.lines().count()),
        (2, 1),
        "{outcome:?}"
    );
    assert_has(&outcome.stderr, part);
}

#[test]
fn a_mistake_gets_one_line_that_names_it() {
    let folder = tempfile::tempdir().unwrap();
    let file =
        |name: &str, content: &str| std::fs::write(folder.path().join(name), content).unwrap();
    file("broken", "users:\n- name: u\n  user: {token: [hunter2\n");
    file("empty", "");
    let cluster = json!({"name": "c", "cluster": {"server": "http://127.0.0.1:1"}});
    let context = json!({"name": "c", "context": {"cluster": "c"}});
    file(
        "dead",
        &json!({"clusters": [cluster], "contexts": [context], "current-context": "c"}).to_string(),
    );
    for (arguments, cause) in [
        (
            "serve --link sometimes",
            "possible values: all, opt-in, off",
        ),
        ("serve --listen nowhere", "--listen"),
        ("serve --gaurd-drains", "--guard-drains"),
        ("serve --count-misscheduled", "'--count-misscheduled'"),
        ("serve --fallback=all", "'--fallback'"),
        ("serve --api-service=false --link=all", "leave --link out"),
        ("serve --tls-cert-file a", "--tls-private-key-file"),
        ("serve --cert-lifetime 1s", "between 10s and 100 years"),
        ("serve --unlink-cordoned", "'--unlink-cordoned'"),
        ("serve --exclude-namespaces a,B", "lower-case letters"),
        ("explain", "<NAME>"),
        ("explain deploy/web", "give ds/NAME, pdb/NAME or node/NAME"),
        (
            "check --kubeconfig dead --as-group g",
            "--as-group needs --as",
        ),
        ("explain ../secrets", "lower-case letters"),
        ("check", "pass --kubeconfig"),
        ("check --kubeconfig absent", "absent: No such file"),
        (
            "check --kubeconfig broken",
            "not valid kubeconfig YAML at line",
        ),
        ("check --kubeconfig empty", "no current context"),
        (
            "unlink --kubeconfig dead --context other",
            "no context \"other\"",
        ),
        (
            "unlink --kubeconfig dead",
            "cannot reach the cluster at http://127.0.0.1:1",
        ),
    ] {
        let outcome = run(Command::new(options().binary)
            .args(arguments.split(' '))
            .current_dir(&folder)
            .env_clear()
            .env("HOME", folder.path()));
        assert!(!outcome.stderr.contains("hunter2"));
        assert_one_line(outcome, cause);
    }
}

#[test]
fn completions_cover_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert_has(
            &run(Command::new(options().binary).args(["completions", shell])).success(),
            "guard-drains",
        );
    }
}

#[test]
fn serve_needs_no_flag_but_its_rights_and_ends_cleanly() {
    let scene = bare(0);
    let (api, health) = (
        (scene.ip(253), 10250),
        std::net::SocketAddr::from((scene.ip(253), 8080)),
    );
    let serve = format!(
        "serve --listen {}:{} --health-listen {health}",
        api.0, api.1
    );
    let nobody = scene.kubeconfig_as("default", "default");
    assert_one_line(
        scene.cli(&format!("{serve} --kubeconfig {nobody}")),
        "this account may not get/list/watch daemonsets, ",
    );

    scene.begin_outage();
    scene.kubectl("apply -k manifests").success();
    let saved = std::fs::read_to_string(scene.kubeconfig_as(NAMESPACE, "daemonset-scale")).unwrap();
    let kubeconfig = scene.sandbox.write(
        "windows.kubeconfig",
        format!("\u{feff}\r\n{}\r\n\r\n", saved.replace('\n', "\r\n")),
    );
    assert_one_line(
        scene.cli(&format!(
            "{serve} --kubeconfig {kubeconfig} --namespace other"
        )),
        "in namespace other",
    );
    let revoking = json!([{"op": "test", "path": "/rules/1/resources/1", "value": "poddisruptionbudgets/status"}, {"op": "remove", "path": "/rules/1/resources/1"}]);
    scene
        .admin
        .patch(
            "/apis/rbac.authorization.k8s.io/v1/clusterroles/daemonset-scale:link",
            testbed::client::JSON_PATCH,
            &revoking,
        )
        .ok();
    eventually("the right", false, || {
        crate::may(&scene, "patch pdb --subresource=status")
    });
    assert_one_line(
        scene.cli(&format!("{serve} --kubeconfig {kubeconfig}")),
        "may not patch poddisruptionbudgets/status;",
    );
    scene.kubectl("apply -k manifests").success();
    eventually("the right", true, || {
        crate::may(&scene, "patch pdb --subresource=status")
    });
    let absent = format!(
        "{serve} --kubeconfig {kubeconfig} --tls-cert-file absent.crt --tls-private-key-file absent.key"
    );
    assert_one_line(scene.cli(&absent), "cannot read absent.crt");

    let mut command = scene.command(options().binary);
    let mut server = Process::spawn(
        command
            .args(serve.split(' '))
            .args(["--kubeconfig", &kubeconfig, "--shutdown-delay=3s"]),
        &scene.log_path("alone"),
    );
    let probes = || ["/livez", "/readyz"].map(|path| plain_get(health, path).map(|(code, _)| code));
    eventually("the probes", [Some(200); 2], probes);
    assert_one_line(scene.cli(&serve), "choose another --listen");
    let lease = "/apis/coordination.k8s.io/v1/namespaces/daemonset-scale/leases/daemonset-scale";
    let is_held = |lease: serde_json::Value| lease["spec"]["holderIdentity"].is_string();
    // We make the Lease ourselves, and can be ready before that.
    eventually("the Lease is held", true, || {
        is_held(scene.admin.fetch(lease).body)
    });
    server.signal("TERM");
    eventually("the probes", [Some(200), Some(503)], probes);
    assert_eq!(
        wait_for("the end", || server.exit_code().ok_or("running")),
        0
    );
    assert!(!is_held(scene.admin.get(lease)), "the Lease is handed over");
}
