//! A proxy between one of our pods and kube-apiserver, where faults of the network are injected.

use std::{
    convert::Infallible,
    future::pending,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use bytes::Bytes;
use futures::stream;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{
    net::TcpListener,
    sync::watch,
    task::{JoinHandle, JoinSet},
};
use tokio_rustls::TlsAcceptor;

use crate::{RUNTIME, client::Client, pki::Credential};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// Watches are broken off, and new ones refused.
    CutWatches,
    /// Watches stay open and deliver nothing, for good.
    StallWatches,
    /// Each watch is broken off after this many seconds, as by a proxy with a short timeout.
    CutWatchesAfter(u64),
    /// Watches with this in their path deliver nothing until the fault ends.
    LagWatches(&'static str),
    /// The same, and the fault ends at the first live read with this in its path.
    LagWatchesUntilRead(&'static str),
    /// Watches with this in their path deliver one event, pause, and end on time without the rest.
    TruncateWatches(&'static str),
    /// That many requests with this in their path get 503. Watches pass.
    Fail(&'static str, usize),
    /// Patches with this in their path wait until the fault ends.
    DelayPatches(&'static str),
    /// Every request but a watch waits until the fault ends.
    HoldRequests,
    /// Watches are broken off, and new ones ask for a version so old that a restarted kube-apiserver answers 410.
    ExpireWatches,
    /// Requests with this in their path get the bare 404 of a proxy that has lost its backend.
    BareNotFound(&'static str),
    /// That many pod patches pass, and all later ones hang.
    HoldPatchesAfter(usize),
    /// Reads other than watches wait until the fault ends.
    HoldReads,
    /// The same, for those with this in their path.
    HoldReadsOf(&'static str),
    /// Pod patches get 429 with a Retry-After of two seconds.
    Throttle,
}

pub struct Tap {
    pub address: SocketAddr,
    state: Arc<State>,
    task: JoinHandle<()>,
}

struct State {
    upstream: Client,
    fault: watch::Sender<Fault>,
    throttled: Mutex<Vec<Instant>>,
    /// How many requests the present fault has met.
    met: AtomicUsize,
    watches: AtomicUsize,
    held: AtomicUsize,
}

type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

impl Tap {
    pub(crate) fn start(address: SocketAddr, credential: &Credential, upstream: Client) -> Self {
        let state = Arc::new(State {
            upstream,
            fault: watch::Sender::new(Fault::None),
            throttled: Mutex::default(),
            met: 0.into(),
            watches: 0.into(),
            held: 0.into(),
        });
        let shared = state.clone();
        let task = serve(address, credential, move |request| {
            shared.clone().forward(request)
        });
        Self {
            address,
            state,
            task,
        }
    }

    pub fn inject(&self, fault: Fault) {
        self.state.met.store(0, Ordering::Relaxed);
        self.state.held.store(0, Ordering::Relaxed);

        self.state.fault.send_replace(fault);
    }

    pub(crate) fn forget(&self) {
        self.state.watches.store(0, Ordering::Relaxed);
        self.state.throttled.lock().unwrap().clear();
    }

    /// How many requests the present fault has made wait.
    pub fn held(&self) -> usize {
        self.state.held.load(Ordering::Relaxed)
    }

    /// How many watches the pod has opened.
    pub fn watches(&self) -> usize {
        self.state.watches.load(Ordering::Relaxed)
    }

    /// When each 429 was sent.
    pub fn throttled(&self) -> Vec<Instant> {
        self.state.throttled.lock().unwrap().clone()
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Serves HTTPS until the task is aborted. An `Err` from `answer` breaks the connection off.
pub fn serve<Answer: Future<Output = Result<Response<Body>>> + Send + 'static>(
    address: SocketAddr,
    credential: &Credential,
    answer: impl Fn(Request<Incoming>) -> Answer + Clone + Send + Sync + 'static,
) -> JoinHandle<()> {
    let acceptor = TlsAcceptor::from(credential.server_config());
    let socket = crate::wait_for("a port", || RUNTIME.block_on(TcpListener::bind(address)));
    RUNTIME.spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((stream, _)) = socket.accept().await {
            let (acceptor, answer) = (acceptor.clone(), answer.clone());
            connections.spawn(async move {
                stream.set_nodelay(true)?;
                let stream = TokioIo::new(acceptor.accept(stream).await?);
                let served = auto::Builder::new(TokioExecutor::new())
                    .serve_connection(stream, service_fn(answer))
                    .await;
                served.map_err(|error| anyhow!(error))
            });
            while connections.try_join_next().is_some() {}
        }
    })
}

pub fn whole(body: impl Into<Bytes>) -> Body {
    Full::new(body.into())
        .map_err(|never: Infallible| match never {})
        .boxed_unsync()
}

fn first_line(body: Incoming) -> Body {
    let mut is_over = false;
    let cut = move |frame: Frame<Bytes>| {
        frame.map_data(|mut data| {
            let end = if is_over {
                Some(0)
            } else {
                data.iter().position(|byte| *byte == b'\n').map(|at| at + 1)
            };
            is_over = end.is_some();
            data.truncate(end.unwrap_or(usize::MAX));
            data
        })
    };
    body.map_frame(cut).map_err(Into::into).boxed_unsync()
}

impl State {
    async fn forward(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let (mut path, body) = (head.uri.to_string(), body.collect().await?.to_bytes());
        let (is_watch, fault) = (path.contains("watch=true"), *self.fault.borrow());
        let is_pod_patch = head.method == "PATCH" && path.contains("/pods/");
        self.watches.fetch_add(is_watch.into(), Ordering::Relaxed);
        match fault {
            Fault::LagWatchesUntilRead(part) if !is_watch && path.contains(&format!("{part}/")) => {
                self.fault.send_replace(Fault::None);
            }
            Fault::Fail(part, most)
                if !is_watch
                    && path.contains(part)
                    && self.met.fetch_add(1, Ordering::Relaxed) < most =>
            {
                return Ok(Response::builder().status(503).body(whole("no backend"))?);
            }
            Fault::CutWatches if is_watch => bail!("cut"),
            Fault::ExpireWatches if is_watch => {
                path = path.replace("resourceVersion=", "resourceVersion=1&was=")
            }
            Fault::HoldReads if head.method == "GET" && !is_watch => self.hold(fault).await?,
            Fault::HoldReadsOf(part)
                if head.method == "GET" && !is_watch && path.contains(part) =>
            {
                self.hold(fault).await?
            }
            Fault::HoldRequests if !is_watch => self.hold(fault).await?,
            Fault::DelayPatches(part) if head.method == "PATCH" && path.contains(part) => {
                self.hold(fault).await?
            }
            Fault::BareNotFound(part) if path.contains(part) => {
                return Ok(Response::builder()
                    .status(404)
                    .body(whole("404 page not found"))?);
            }
            Fault::HoldPatchesAfter(most)
                if is_pod_patch && self.met.fetch_add(1, Ordering::Relaxed) >= most =>
            {
                pending().await
            }
            Fault::Throttle if is_pod_patch => {
                self.throttled.lock().unwrap().push(Instant::now());
                return Ok(Response::builder()
                    .status(429)
                    .header("retry-after", "2")
                    .body(whole("slow down"))?);
            }
            _ => {}
        }
        let headers = head.headers.iter().filter(|(name, _)| *name != "host");
        let request = headers.fold(
            self.upstream.request(head.method.as_str(), &path),
            |request, (name, value)| request.header(name, value),
        );
        let response = self.upstream.send(request.body(Full::new(body))?).await?;
        Ok(response.map(|body| match fault {
            _ if !is_watch => body.map_err(Into::into).boxed_unsync(),
            Fault::TruncateWatches(part) if path.contains(part) => first_line(body),
            _ => self.meddle(body, fault, path),
        }))
    }

    async fn hold(&self, fault: Fault) -> Result<()> {
        self.held.fetch_add(1, Ordering::Relaxed);
        Ok(self
            .fault
            .subscribe()
            .wait_for(|now| *now != fault)
            .await
            .map(drop)?)
    }

    fn meddle(&self, body: Incoming, begun_under: Fault, path: String) -> Body {
        let begun = Instant::now();
        let frames = stream::unfold(
            (body, self.fault.subscribe(), path),
            move |(mut body, mut faults, path)| async move {
                let frame = loop {
                    let fault = *faults.borrow_and_update();
                    let next_frame = async {
                        match fault {
                            Fault::CutWatches => {}
                            Fault::ExpireWatches if begun_under != Fault::ExpireWatches => {}
                            Fault::LagWatches(part) | Fault::LagWatchesUntilRead(part)
                                if path.contains(part) =>
                            {
                                pending().await
                            }
                            Fault::CutWatchesAfter(seconds) => {
                                let end = begun + Duration::from_secs(seconds);
                                if let Ok(frame) =
                                    tokio::time::timeout_at(end.into(), body.frame()).await
                                {
                                    return frame.map(|frame| Ok(frame?));
                                }
                            }
                            _ => return body.frame().await.map(|frame| Ok(frame?)),
                        }
                        Some(Err(anyhow!("cut")))
                    };
                    if fault == Fault::StallWatches {
                        pending::<()>().await;
                    }
                    tokio::select! {
                        biased;
                        Ok(()) = faults.changed() => {}
                        frame = next_frame => break frame?,
                    }
                };
                Some((frame, (body, faults, path)))
            },
        );
        StreamBody::new(frames).boxed_unsync()
    }
}
