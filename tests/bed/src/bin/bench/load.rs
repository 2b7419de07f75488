//! Makes requests back to back, and times them.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::join_all;
use http_body_util::{BodyExt, Full};
use serde_json::Value;
use testbed::client::Client;

use crate::figures::millis;

/// A request with a body is a POST.
pub type Call = (String, Bytes);

pub fn get(path: String) -> Call {
    (path, Bytes::new())
}

async fn timed(client: &Client, (path, body): &Call) -> f64 {
    let request = client
        .request(if body.is_empty() { "GET" } else { "POST" }, path)
        .header("accept", "application/json");
    let started = Instant::now();
    let response = client
        .send(request.body(Full::new(body.clone())).expect("a request"))
        .await
        .expect("an answer");
    assert_eq!(response.status(), 200, "{path}");
    response.into_body().collect().await.expect("a body");
    millis(started.elapsed())
}

/// One thread makes all the load, so that it takes as little as it can from the servers.
pub struct Load(tokio::runtime::Runtime);

impl Load {
    pub fn new() -> Self {
        Self(
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .expect("a runtime"),
        )
    }

    /// The latencies of one call after another to a webhook, which must answer each with a patch.
    pub fn webhook(&self, caller: Client, path: &str, review: &Value) -> Vec<f64> {
        let answers_with_a_patch =
            || caller.on_new_connection().create(path, review)["response"]["patch"].is_array();
        assert!(answers_with_a_patch(), "{path}");
        let call = (path.into(), review.to_string().into());
        let latencies = self
            .run(
                std::slice::from_ref(&caller),
                &[call],
                Duration::from_secs(5),
            )
            .remove(0);
        assert!(answers_with_a_patch(), "{path}");
        latencies
    }

    /// Each client makes the calls in turn, one at a time. Returns the latencies of each call.
    pub fn run(&self, clients: &[Client], calls: &[Call], length: Duration) -> Vec<Vec<f64>> {
        let end = Instant::now() + length;
        let each = self
            .0
            .block_on(join_all(clients.iter().map(|client| async move {
                let mut latencies = vec![Vec::new(); calls.len()];
                while latencies[0].is_empty() || Instant::now() < end {
                    for (call, latencies) in calls.iter().zip(&mut latencies) {
                        latencies.push(timed(client, call).await);
                    }
                }
                latencies
            })));
        (0..calls.len())
            .map(|at| {
                each.iter()
                    .flat_map(|latencies| latencies[at].clone())
                    .collect()
            })
            .collect()
    }
}
