//! Kubeconfigs as they are found. Each names only the scene's cluster, and a stub plugin.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use k8s_openapi::ByteString;
use serde_json::{Value, json};
use testbed::{
    RUNTIME, Scene,
    objects::merged,
    process::{Outcome, run},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
};

use crate::{assert_has, shared};

fn check_with(scene: &Scene, cluster: Value, user: Value) -> Outcome {
    scene.cli(&format!(
        "check --kubeconfig {}",
        kubeconfig_with(scene, cluster, user)
    ))
}

fn kubeconfig_with(scene: &Scene, cluster: Value, user: Value) -> String {
    let mut kubeconfig: Value =
        serde_json::from_slice(&fs::read(&scene.kubeconfig).unwrap()).unwrap();
    kubeconfig["clusters"][0]["cluster"] =
        merged(kubeconfig["clusters"][0]["cluster"].take(), cluster);
    if !user.is_null() {
        kubeconfig["users"][0]["user"] = user;
    }
    scene
        .sandbox
        .write("odd.kubeconfig", kubeconfig.to_string())
}

fn plugin(scene: &Scene, name: &str, script: &str) -> Value {
    let path = scene.sandbox.write(name, script);
    json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": [path], "interactiveMode": "Never"}})
}

fn printing(token: &str) -> String {
    let credential = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": token}});
    format!("printf '%s' '{credential}'")
}

/// Sets the version field to 1. That spoils the signature, but the certificate is refused before any handshake.
fn as_version_1(pem: &str) -> String {
    let mut der = testbed::pki::certificates(pem)[0].to_vec();
    let version = der
        .windows(5)
        .position(|bytes| bytes == [0xa0, 3, 2, 1, 2])
        .unwrap();
    der[version + 4] = 0;
    format!(
        "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
        json!(ByteString(der)).as_str().unwrap()
    )
}

#[test]
fn what_cannot_be_used_is_named_and_no_secret_is_printed() {
    let scene = shared(0);
    let address = scene.admin.address;
    let leaf = ByteString(fs::read(scene.sandbox.folder.join("serving.crt")).unwrap());
    let old = scene.ca.client("old", None);
    scene
        .sandbox
        .write("v1.crt", as_version_1(&old.certificate));
    scene.sandbox.write("v1.key", &old.key);
    for (cluster, user, cause) in [
        (
            json!({"server": address.to_string()}),
            json!(null),
            "has no scheme",
        ),
        (json!({}), json!({"token": "hunter2\n"}), "line break"),
        (
            json!({}),
            plugin(&scene, "newline.sh", &printing("hunter\n2")),
            "line break",
        ),
        (
            json!({}),
            plugin(
                &scene,
                "fails.sh",
                &format!("{}; echo expired >&2; exit 3", printing("hunter2")),
            ),
            "failed (exit status: 3). expired",
        ),
        (
            json!({}),
            plugin(&scene, "chatty.sh", "echo 'token: [hunter2'"),
            "did not print an ExecCredential",
        ),
        (
            json!({}),
            json!({"client-certificate": "v1.crt", "client-key": "v1.key"}),
            "X.509 version 1, as on MicroK8s",
        ),
        (
            json!({"certificate-authority-data": leaf}),
            json!(null),
            "kubectl proxy",
        ),
        (
            json!({"certificate-authority-data": null}),
            json!(null),
            "has no certificate authority",
        ),
        (
            json!({"proxy-url": format!("socks5://{}:1", scene.ip(254))}),
            json!(null),
            "through the proxy",
        ),
    ] {
        let outcome = check_with(&scene, cluster, user);
        assert!(
            outcome.code == 2
                && outcome.stderr.lines().count() == 1
                && !outcome.stderr.contains("hunter"),
            "{outcome:?}"
        );
        assert_has(&outcome.stderr, cause);
    }
}

#[test]
fn plugins_oidc_and_merged_files_work() {
    let scene = shared(0);
    let token = scene.token("daemonset-scale", "daemonset-scale");
    let oidc = json!({"auth-provider": {"name": "oidc", "config": {"id-token": token}}});
    for user in [plugin(&scene, "good.sh", &printing(&token)), oidc] {
        assert_has(
            &check_with(&scene, json!({}), user).success(),
            "No budget selects",
        );
    }
    let context = json!({"name": "mine", "context": {"cluster": "bed", "user": "user", "namespace": scene.namespace}});
    let first = scene.sandbox.write(
        "first.kubeconfig",
        json!({"current-context": "mine", "contexts": [context]}).to_string(),
    );
    let merged = run(scene
        .command(&scene.options.binary)
        .arg("check")
        .env("KUBECONFIG", format!("{first}:{}", scene.kubeconfig)));
    assert_has(
        &merged.success(),
        &format!("in namespace {}", scene.namespace),
    );
}

/// An HTTP proxy that leads to the scene's cluster alone. Returns its URL, and how many tunnels it has opened.
fn proxy(scene: &Scene) -> (String, Arc<AtomicUsize>) {
    let socket = RUNTIME
        .block_on(TcpListener::bind((scene.ip(127), 0)))
        .unwrap();
    let (url, cluster, tunnels) = (
        format!("http://{}", socket.local_addr().unwrap()),
        scene.admin.address,
        Arc::<AtomicUsize>::default(),
    );
    let counter = tunnels.clone();
    RUNTIME.spawn(async move {
        while let Ok((mut client, _)) = socket.accept().await {
            counter.fetch_add(1, Relaxed);
            tokio::spawn(async move {
                let mut head = Vec::new();
                while !head.ends_with(b"\r\n\r\n") {
                    head.push(client.read_u8().await?);
                }
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                copy_bidirectional(&mut client, &mut TcpStream::connect(cluster).await?).await
            });
        }
    });
    (url, tunnels)
}

#[test]
fn it_takes_a_proxy_unless_no_proxy_names_the_server() {
    let scene = shared(0);
    let (url, tunnels) = proxy(&scene);
    let host = scene.admin.address.ip().to_string();
    let check = |stated: Option<&String>, https_proxy: &str, no_proxy: &str| {
        let kubeconfig = kubeconfig_with(&scene, json!({"proxy-url": stated}), Value::Null);
        let variables = [
            ("KUBECONFIG", &*kubeconfig),
            ("HTTPS_PROXY", https_proxy),
            ("NO_PROXY", no_proxy),
        ];
        run(scene
            .command(&scene.options.binary)
            .arg("check")
            .envs(variables))
    };
    for (stated, https_proxy, no_proxy, is_used) in [
        (None, &*url, "example.com", true),
        (None, &url, &host, false),
        (None, "", "example.com,,", false),
        (Some(&url), "", "", true),
        (Some(&url), "", &host, false),
    ] {
        let before = tunnels.load(Relaxed);
        check(stated, https_proxy, no_proxy).success();
        assert_eq!(
            tunnels.load(Relaxed) > before,
            is_used,
            "{stated:?} {https_proxy} {no_proxy}"
        );
    }
    crate::assert_has(
        &check(None, &url, "example.com,,").failure(),
        "NO_PROXY has an entry that cannot be read",
    );
}

#[test]
fn a_kuberc_file_can_forbid_exec_plugins() {
    let scene = shared(0);
    let ran = scene.sandbox.folder.join("ran");
    let script = format!(
        "touch {}; {}",
        ran.display(),
        printing(&scene.token("daemonset-scale", "daemonset-scale"))
    );
    let kubeconfig = kubeconfig_with(&scene, json!({}), plugin(&scene, "counted.sh", &script));
    let allowlist = |command| format!("Allowlist\r\ncredentialPluginAllowlist: [{command}]");
    for (policy, is_allowed) in [
        ("DenyAll".into(), false),
        (allowlist("{name: other}"), false),
        ("Allowlist".into(), false),
        ("denyall".into(), false),
        ("[".into(), false),
        (allowlist("{name: other}, {command: sh}"), true),
        ("AllowAll".into(), true),
    ] {
        let text = format!(
            "\u{feff}apiVersion: kubectl.config.k8s.io/v1beta1\r\nkind: Preference\r\ncredentialPluginPolicy: {policy}\r\n"
        );
        let home = scene
            .sandbox
            .write("home/.kube/kuberc", text)
            .replace("/.kube/kuberc", "");
        let outcome = run(scene
            .command(&scene.options.binary)
            .arg("check")
            .env("HOME", home)
            .env("KUBECONFIG", &kubeconfig));
        assert_eq!(
            (outcome.code == 0, fs::remove_file(&ran).is_ok()),
            (is_allowed, is_allowed),
            "{policy}: {outcome:?}"
        );
        assert!(
            is_allowed || outcome.stderr.contains("does not allow the exec plugin sh"),
            "{outcome:?}"
        );
    }
}
