//! `/livez`, `/readyz` and `/metrics`, over plain HTTP.
//!
//! Readiness does not wait for the APIService, which waits for readiness. [`super::readiness`] says when it ends.

use std::{
    convert::Infallible,
    future::{pending, ready},
};

use http::StatusCode;
use tokio::{net::TcpListener, sync::watch};

use crate::{
    metrics::METRICS,
    runtime::http::{Reply, limits, listener, reply},
};

const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve(socket: TcpListener, is_ready: watch::Receiver<bool>) -> Infallible {
    listener::accept(
        socket,
        limits::HEALTH_CONNECTIONS,
        pending(),
        |stream, slot| {
            let is_ready = is_ready.clone();
            listener::serve_connection(stream, slot, move |request| {
                ready(answer(request.uri().path(), *is_ready.borrow()))
            })
        },
    )
    .await;
    pending().await
}

fn answer(path: &str, is_ready: bool) -> Reply {
    match path {
        "/readyz" if !is_ready => reply(
            StatusCode::SERVICE_UNAVAILABLE,
            TEXT,
            "starting, shutting down, or unable to prove its cache\n",
        ),
        "/livez" | "/readyz" => reply(StatusCode::OK, TEXT, "ok\n"),
        "/metrics" => reply(StatusCode::OK, OPEN_METRICS, METRICS.render()),
        _ => reply(
            StatusCode::NOT_FOUND,
            TEXT,
            "this port serves /livez, /readyz and /metrics\n",
        ),
    }
}
