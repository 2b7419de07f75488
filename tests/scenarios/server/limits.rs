//! What happens past the stated limits.

use std::{io::Read, net::TcpStream, time::Duration};

use serde_json::{Value, json};
use testbed::{API, Json, RUNTIME, client::Client, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::client::TlsStream;

use crate::shared;

type Stream = TlsStream<tokio::net::TcpStream>;

fn send(client: &Client, request: &str) -> Stream {
    RUNTIME.block_on(async {
        let mut stream = client.handshake("http/1.1").await.unwrap();
        // A server that refuses early stops reading.
        let _ = stream
            .write_all(request.as_bytes())
            .await
            .and(stream.flush().await);
        stream
    })
}

/// 0 if the connection ends without an answer.
fn status(stream: &mut Stream) -> u16 {
    let mut line = [0; 12];
    let read = RUNTIME.block_on(async {
        tokio::time::timeout(Duration::from_secs(60), stream.read_exact(&mut line)).await
    });
    read.expect("an answer or an end")
        .map_or(0, |_| String::from_utf8_lossy(&line[9..]).parse().unwrap())
}

fn announcing(bytes: usize) -> String {
    format!("POST /cordon HTTP/1.1\r\nhost: x\r\ncontent-length: {bytes}\r\n\r\n")
}

#[test]
fn large_and_malformed_requests_are_refused() {
    let scene = shared(0);
    let (admin, anyone) = (
        scene.proxied_admin(&scene.leader()),
        scene.direct(&scene.leader(), None),
    );
    assert_eq!(
        status(&mut send(&anyone, &announcing(1024 * 1024 + 1))),
        413,
        "before any of the body is sent"
    );
    assert_eq!(
        anyone
            .call("POST", "/cordon", &json!("x".repeat(1024 * 1024)))
            .code,
        413
    );
    assert_eq!(
        anyone.call("POST", "/cordon", &json!({"request": 1})).body["reason"],
        "BadRequest"
    );
    assert_eq!(
        anyone
            .call("POST", "/fallback", &json!(vec![0; 60_000]))
            .code,
        413
    );
    assert_eq!(anyone.fetch("/cordon").code, 405);
    let review = anyone
        .call(
            "POST",
            "/cordon",
            &json!({"request": {"uid": "u", "object": {"spec": "x".repeat(1_000_000)}}}),
        )
        .ok();
    assert_eq!(
        review["response"],
        json!({"uid": "u", "allowed": true, "status": {}})
    );

    let padded = |bytes| {
        format!(
            "GET {API} HTTP/1.1\r\nhost: x\r\nx-remote-user: u\r\nx-padding: {}\r\n\r\n",
            "x".repeat(bytes)
        )
    };
    assert_eq!(status(&mut send(&admin, &padded(60_000))), 200);
    assert!(
        [431, 0].contains(&status(&mut send(&admin, &padded(140_000)))),
        "the refusal, or the reset that overtook it"
    );
    assert_eq!(
        admin
            .with_header("x-padding", &"x".repeat(70_000))
            .fetch(API)
            .code,
        431
    );
    let in_many_groups = (0..500).fold(admin.on_new_connection(), |client, at| {
        client.with_header("x-remote-group", &format!("group-{at}"))
    });
    assert_eq!(in_many_groups.fetch(API).code, 200);
}

#[test]
fn slow_and_silent_clients_are_dropped() {
    let scene = shared(0);
    let anyone = scene.direct(&scene.leader(), None);
    let mut no_handshake = TcpStream::connect(anyone.address).unwrap();
    let [mut no_request, mut half_a_request] = ["", "GET / HT"].map(|text| send(&anyone, text));
    let mut no_bodies: Vec<_> = (0..9)
        .map(|_| send(&anyone, &announcing(1024 * 1024)))
        .collect();

    let mut answers: Vec<_> = no_bodies.iter_mut().map(status).collect();
    answers.sort();
    assert_eq!(
        answers,
        [408, 408, 408, 408, 408, 408, 408, 408, 429],
        "all bodies share 8 MiB"
    );
    no_handshake
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    assert_eq!(no_handshake.read(&mut [0]).unwrap(), 0);
    assert_eq!(
        [status(&mut no_request), status(&mut half_a_request)],
        [0, 0]
    );
}

#[test]
fn connections_and_requests_past_the_limit_are_shed() {
    let scene = shared(0);
    let replica = scene.follower();
    let admin = scene.proxied_admin(&replica);
    admin.get(API);
    let refused = replica.metric("refused_connections_total");
    let flood: Vec<_> = (0..300)
        .map(|_| TcpStream::connect(replica.address()).unwrap())
        .collect();
    eventually("refused connections", true, || {
        replica.metric("refused_connections_total") >= refused + 44.0
    });
    assert_eq!(admin.fetch(API).code, 200, "connections that exist go on");
    assert_eq!(
        admin.on_new_connection().fetch(API).code,
        200,
        "a new one displaces an idle one"
    );
    drop(flood);

    // Live reads hang, so the requests stay in progress.
    replica.tap().inject(testbed::tap::Fault::HoldReads);
    let flood = |what: &str, clients: usize, each: usize| {
        let (clients, path): (Vec<_>, _) = (
            (0..clients).map(|_| admin.on_new_connection()).collect(),
            scene.view(what),
        );
        let calls = clients.iter().flat_map(|client| {
            (0..each).map(|_| Box::pin(client.exchange("GET", &path, "", &Value::Null)))
        });
        let (first, ..) = RUNTIME.block_on(futures::future::select_all(calls));
        assert_eq!(
            (first.code, first.body["reason"].text()),
            (429, "TooManyRequests"),
            "{what}"
        );
        assert_eq!(first.headers["retry-after"], "1");
    };
    flood("daemonsets", 1, 5);
    flood("daemonsets/agent", 3, 90);
    replica.tap().inject(testbed::tap::Fault::None);
    eventually("a read", 404, || {
        admin.fetch(&scene.view("daemonsets/agent")).code
    });
}
