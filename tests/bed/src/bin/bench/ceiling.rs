//! The fastest that any aggregated API can be: a process that checks nothing and returns a constant.

use std::{env, fs, io, net::SocketAddr};

use bytes::Bytes;
use k8s_openapi::ByteString;
use serde_json::{Value, json};
use testbed::{RUNTIME, Scene, eventually, pki::Credential, process::Process, tap};

const ROOT: &str = "/apis/ceiling.example.com/v1";
pub const PATH: &str = "/apis/ceiling.example.com/v1/namespaces/bench/constants/agent/scale";

pub fn start(scene: &Scene, body: &Value) -> Process {
    let (ip, Credential { certificate, key }) =
        (scene.ip(251), scene.ca.server(&["ceiling.bench.svc"]));
    for (name, content) in [
        ("ceiling.crt", certificate),
        ("ceiling.key", key),
        ("ceiling.json", body.to_string()),
    ] {
        scene.sandbox.write(name, content);
    }
    let mut command = scene.command(env::current_exe().expect("our own path"));
    command
        .arg(format!("--ceiling={ip}:10250"))
        .env("TOKIO_WORKER_THREADS", "1")
        .current_dir(&scene.sandbox.folder);
    let process = Process::spawn(&mut command, &scene.log_path("ceiling"));
    scene.create(
        "services",
        &json!({"metadata": {"name": "ceiling"}, "spec": {"type": "ExternalName", "externalName": ip}}),
    );
    let spec = json!({
        "group": "ceiling.example.com", "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100,
        "service": {"namespace": "bench", "name": "ceiling", "port": 10250}, "caBundle": ByteString(scene.ca.pem().into()),
    });
    let registration = json!({"metadata": {"name": "v1.ceiling.example.com"}, "spec": spec});
    scene
        .admin
        .create("/apis/apiregistration.k8s.io/v1/apiservices", &registration);
    eventually("the ceiling", 200, || scene.admin.fetch(PATH).code);
    process
}

pub fn serve(address: SocketAddr) -> io::Result<()> {
    let credential = Credential {
        certificate: fs::read_to_string("ceiling.crt")?,
        key: fs::read_to_string("ceiling.key")?,
    };
    let constant = Bytes::from(fs::read("ceiling.json")?);
    let server = tap::serve(address, &credential, move |request| {
        let (code, body) = match request.uri().path() {
            PATH => (200, constant.clone()),
            ROOT => {
                (200, r#"{"apiVersion":"v1","kind":"APIResourceList","groupVersion":"ceiling.example.com/v1"}"#.into())
            }
            _ => (404, Bytes::new()),
        };
        let response = http::Response::builder()
            .status(code)
            .header("content-type", "application/json")
            .body(tap::whole(body));
        std::future::ready(response.map_err(Into::into))
    });
    Ok(RUNTIME.block_on(server)?)
}
