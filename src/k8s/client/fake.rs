//! A scripted kube-apiserver, for unit tests on a paused clock.

use std::{convert::Infallible, future::ready, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use serde_json::Value;

use super::Client;

pub struct Answer {
    code: u16,
    /// A wait in milliseconds, and the line that follows it.
    lines: Vec<(u64, Option<Value>)>,
}

impl Answer {
    pub fn json(code: u16, body: Value) -> Self {
        Self {
            code,
            lines: vec![(0, Some(body))],
        }
    }

    pub fn stream(lines: impl IntoIterator<Item = (u64, Option<Value>)>) -> Self {
        Self {
            code: 200,
            lines: lines.into_iter().collect(),
        }
    }
}

/// The request's body is null if it has none.
pub fn client(mut answer: impl FnMut(Request<Value>) -> Answer + Send + 'static) -> Client {
    let service = tower::service_fn(move |request: Request<kube::client::Body>| {
        let request = request.map(|body| {
            let bytes = futures::FutureExt::now_or_never(body.collect())
                .unwrap()
                .unwrap()
                .to_bytes();
            serde_json::from_slice(&bytes).unwrap_or_default()
        });
        let Answer { code, lines } = answer(request);
        let frames = stream::iter(lines).filter_map(|(wait, line)| async move {
            if wait > 0 {
                tokio::time::sleep(Duration::from_millis(wait)).await;
            }
            line.map(|line| Ok::<_, Infallible>(Frame::data(Bytes::from(format!("{line}\n")))))
        });
        ready(
            Response::builder()
                .status(code)
                .body(StreamBody::new(frames)),
        )
    });
    Client::new(kube::Client::new(service, "default"), None)
}
