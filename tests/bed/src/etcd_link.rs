//! A proxy between the second kube-apiserver and etcd, which makes that server lag or lose etcd.

use std::net::SocketAddr;

use anyhow::Result;
use futures::stream;
use http::Request;
use http_body_util::{BodyExt, StreamBody};
use hyper::{body::Incoming, client, server, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::{JoinHandle, JoinSet},
};

use crate::{RUNTIME, wait_for};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EtcdFault {
    None,
    /// etcd's watches deliver nothing, so kube-apiserver's cache stands still. Reads and writes work.
    Lag,
    /// Nothing is answered.
    Lost,
}

pub struct EtcdLink {
    fault: watch::Sender<EtcdFault>,
    task: JoinHandle<()>,
}

impl EtcdLink {
    pub(crate) fn start(address: SocketAddr, etcd: SocketAddr) -> Self {
        let (fault, faults) = watch::channel(EtcdFault::None);
        let socket = wait_for("a port", || RUNTIME.block_on(TcpListener::bind(address)));
        let task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = socket.accept().await {
                connections.spawn(relay(stream, etcd, faults.clone()));
                while connections.try_join_next().is_some() {}
            }
        });
        Self { fault, task }
    }

    pub fn inject(&self, fault: EtcdFault) {
        self.fault.send_replace(fault);
    }
}

impl Drop for EtcdLink {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// gRPC is HTTP/2, so a watch can be told from the other calls by its path.
async fn relay(
    caller: TcpStream,
    etcd: SocketAddr,
    faults: watch::Receiver<EtcdFault>,
) -> Result<()> {
    let etcd = TcpStream::connect(etcd).await?;
    caller.set_nodelay(true).and(etcd.set_nodelay(true))?;
    // A watch that is held must not use up the window of the other calls.
    let mut upstream = client::conn::http2::Builder::new(TokioExecutor::new());
    let (sender, connection) = upstream
        .initial_connection_window_size(1 << 30)
        .handshake(TokioIo::new(etcd))
        .await?;
    let forward = service_fn(move |request: Request<Incoming>| {
        let (mut sender, mut faults) = (sender.clone(), faults.clone());
        let is_watch = request.uri().path().ends_with("/Watch");
        let passes = move |fault: &EtcdFault| {
            *fault == EtcdFault::None || *fault == EtcdFault::Lag && !is_watch
        };
        async move {
            faults.wait_for(passes).await?;
            let response = sender.send_request(request).await?;
            anyhow::Ok(response.map(|body| {
                StreamBody::new(stream::unfold(
                    (body, faults),
                    move |(mut body, mut faults)| async move {
                        let frame = body.frame().await?;
                        faults.wait_for(passes).await.ok()?;
                        Some((frame, (body, faults)))
                    },
                ))
            }))
        }
    });
    let serve = server::conn::http2::Builder::new(TokioExecutor::new())
        .serve_connection(TokioIo::new(caller), forward);
    tokio::select! {
        served = serve => Ok(served?),
        ended = connection => Ok(ended?),
    }
}
