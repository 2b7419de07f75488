//! An HTTP/2 client that shows exactly what a server said, and never retries.

use std::{
    io::{Read, Write},
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tokio::{net::TcpStream, task::JoinHandle};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{Json, RUNTIME, pki};

pub const MERGE: &str = "application/merge-patch+json";
pub const JSON_PATCH: &str = "application/json-patch+json";
pub const STRATEGIC: &str = "application/strategic-merge-patch+json";
const TIMEOUT: Duration = Duration::from_secs(70);

/// Clones share one connection.
#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    host: String,
    tls: rustls::ClientConfig,
    headers: Vec<(String, String)>,
    connection: Arc<tokio::sync::Mutex<Option<http2::SendRequest<Full<Bytes>>>>>,
}

/// The code is 0 if no answer came. A body that is not JSON is a string.
#[derive(Debug)]
pub struct Answer {
    pub code: u16,
    pub headers: HeaderMap,
    pub body: Value,
}

impl Answer {
    #[track_caller]
    pub fn ok(self) -> Value {
        assert!(
            (200..300).contains(&self.code),
            "HTTP {}: {}",
            self.code,
            self.body
        );
        self.body
    }

    pub fn message(&self) -> &str {
        self.body["message"].text()
    }
}

impl Client {
    pub fn new(
        address: SocketAddr,
        host: &str,
        ca: &str,
        credential: Option<&pki::Credential>,
    ) -> Self {
        let tls = pki::client_config(ca, credential);
        Self {
            address,
            host: host.into(),
            tls,
            headers: Vec::new(),
            connection: Arc::default(),
        }
    }

    pub fn with_header(&self, name: &str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.push((name.into(), value.into()));
        client
    }

    pub fn on_new_connection(&self) -> Self {
        Self {
            connection: Arc::default(),
            ..self.clone()
        }
    }

    pub async fn handshake(&self, protocol: &str) -> Result<TlsStream<TcpStream>> {
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        let mut tls = self.tls.clone();
        tls.alpn_protocols = vec![protocol.into()];
        Ok(TlsConnector::from(Arc::new(tls))
            .connect(self.host.clone().try_into()?, stream)
            .await?)
    }

    pub fn request(&self, method: &str, path: &str) -> http::request::Builder {
        let request = Request::builder()
            .method(method)
            .uri(format!("https://{}{path}", self.host));
        self.headers.iter().fold(request, |request, (name, value)| {
            request.header(name, value)
        })
    }

    pub async fn send(&self, request: Request<Full<Bytes>>) -> Result<Response<Incoming>> {
        let mut connection = self.connection.lock().await;
        if connection
            .as_ref()
            .is_none_or(http2::SendRequest::is_closed)
        {
            let (sender, driver) = http2::handshake(
                TokioExecutor::new(),
                TokioIo::new(self.handshake("h2").await?),
            )
            .await?;
            tokio::spawn(driver);
            *connection = Some(sender);
        }
        let mut sender = connection.clone().context("no connection")?;
        drop(connection);
        Ok(sender.send_request(request).await?)
    }

    pub async fn exchange(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: &Value,
    ) -> Answer {
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let answer = async {
            let request = self
                .request(method, path)
                .header("content-type", content_type)
                .body(body.into())?;
            let (head, body) = self.send(request).await?.into_parts();
            let bytes = body.collect().await?.to_bytes();
            let body = serde_json::from_slice(&bytes)
                .unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into());
            anyhow::Ok(Answer {
                code: head.status.as_u16(),
                headers: head.headers,
                body,
            })
        };
        let answer = tokio::time::timeout(TIMEOUT, answer)
            .await
            .unwrap_or_else(|late| Err(late.into()));
        answer.unwrap_or_else(|error| Answer {
            code: 0,
            headers: HeaderMap::new(),
            body: format!("{error:#}").into(),
        })
    }

    pub fn call(&self, method: &str, path: &str, body: &Value) -> Answer {
        RUNTIME.block_on(self.exchange(method, path, "application/json", body))
    }

    pub fn patch(&self, path: &str, kind: &str, patch: &Value) -> Answer {
        RUNTIME.block_on(self.exchange("PATCH", path, kind, patch))
    }

    pub fn fetch(&self, path: &str) -> Answer {
        self.call("GET", path, &Value::Null)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.fetch(path).ok()
    }

    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        self.get(path)["items"].items().to_vec()
    }

    #[track_caller]
    pub fn create(&self, path: &str, object: &Value) -> Value {
        self.call("POST", path, object).ok()
    }

    #[track_caller]
    pub fn merge(&self, path: &str, patch: &Value) -> Value {
        self.patch(path, MERGE, patch).ok()
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.call("DELETE", path, &Value::Null).ok();
    }

    /// Hands over each event after `version`, until the watch ends.
    pub async fn watch(
        &self,
        path: &str,
        version: &mut String,
        mut handle: impl FnMut(&str, Value),
    ) -> Result<()> {
        let path = format!("{path}?watch=true&allowWatchBookmarks=true&resourceVersion={version}");
        let response = self
            .send(self.request("GET", &path).body(Full::default())?)
            .await?;
        ensure!(response.status() == 200, "HTTP {}", response.status());
        let (mut body, mut line) = (response.into_body(), Vec::new());
        while let Some(frame) = body.frame().await {
            for piece in frame?
                .into_data()
                .unwrap_or_default()
                .split_inclusive(|byte| *byte == b'\n')
            {
                line.extend_from_slice(piece);
                if piece.ends_with(b"\n") {
                    let mut event: Value = serde_json::from_slice(&std::mem::take(&mut line))?;
                    let object = event["object"].take();
                    ensure!(event["type"] != "ERROR", "{}", object["message"]);
                    *version = object["metadata"]["resourceVersion"].text().into();
                    if event["type"] != "BOOKMARK" {
                        handle(event["type"].text(), object);
                    }
                }
            }
        }
        Ok(())
    }

    /// Keeps every state that the objects of a collection pass through from now on.
    pub fn record(&self, path: &str) -> Recording {
        let (start, states) = (
            version_of(&self.get(path)),
            Arc::<Mutex<Vec<Change>>>::default(),
        );
        let (client, watched, kept, mut version) = (
            self.clone(),
            path.to_owned(),
            states.clone(),
            start.to_string(),
        );
        let task = RUNTIME.spawn(async move {
            while client
                .watch(&watched, &mut version, |event, state| {
                    let change = Change {
                        state,
                        is_deletion: event == "DELETED",
                        seen: Instant::now(),
                    };
                    kept.lock().unwrap().push(change)
                })
                .await
                .is_ok()
            {}
        });
        Recording {
            client: self.clone(),
            path: path.into(),
            start,
            states,
            task,
        }
    }
}

pub fn version_of(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"]
        .text()
        .parse()
        .expect("etcd's revision")
}

#[derive(Clone)]
pub struct Change {
    pub state: Value,
    pub is_deletion: bool,
    pub seen: Instant,
}

pub struct Recording {
    client: Client,
    path: String,
    start: u64,
    states: Arc<Mutex<Vec<Change>>>,
    task: JoinHandle<()>,
}

impl Recording {
    pub fn states(&self) -> Vec<Value> {
        self.changes()
            .into_iter()
            .map(|change| change.state)
            .collect()
    }

    /// Up to now. A watch can trail a read, so this first waits for the newest state that a read shows.
    pub fn changes(&self) -> Vec<Change> {
        let newest = self
            .client
            .list(&self.path)
            .iter()
            .map(version_of)
            .max()
            .unwrap_or_default();
        crate::wait_for(&format!("the recording to reach version {newest}"), || {
            assert!(!self.task.is_finished(), "the recording broke off");
            let states = self.states.lock().unwrap();
            let reached = states
                .last()
                .map_or(self.start, |change| version_of(&change.state));
            if reached >= newest {
                Ok(states.clone())
            } else {
                Err(reached)
            }
        })
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// A GET without TLS, as a probe or a scrape makes it. `None` without an answer in time.
pub fn plain_get(address: SocketAddr, path: &str) -> Option<(u16, String)> {
    plain_get_within(address, path, Duration::from_secs(3))
}

pub fn plain_get_within(address: SocketAddr, path: &str, limit: Duration) -> Option<(u16, String)> {
    let mut stream = std::net::TcpStream::connect_timeout(&address, limit).ok()?;
    stream.set_read_timeout(Some(limit)).ok()?;
    stream
        .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
        .ok()?;
    let mut response = String::new();
    stream.read_to_string(&mut response).ok()?;
    Some((
        response.split(' ').nth(1)?.parse().ok()?,
        response.split_once("\r\n\r\n")?.1.into(),
    ))
}
