//! What kube-proxy does for our Service: each connection to the ClusterIP goes to a ready pod.

use std::net::SocketAddr;

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::{JoinHandle, JoinSet},
};

use crate::{RUNTIME, wait_for};

pub struct Balancer(JoinHandle<()>);

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Routing {
    #[default]
    Any,
    /// Connections to other pods are closed.
    Only(SocketAddr),
    /// Connections to this pod stay open and carry nothing, and it gets no new ones.
    BlackHole(SocketAddr),
}

impl Routing {
    fn reaches(self, backend: SocketAddr) -> bool {
        match self {
            Self::Any => true,
            Self::Only(pod) => pod == backend,
            Self::BlackHole(pod) => pod != backend,
        }
    }
}

impl Balancer {
    pub fn start(
        address: SocketAddr,
        routing: watch::Receiver<Routing>,
        ready: impl Fn() -> Vec<SocketAddr> + Send + 'static,
    ) -> Self {
        let socket = wait_for("the ClusterIP", || {
            RUNTIME.block_on(TcpListener::bind(address))
        });
        Self(RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = socket.accept().await {
                let mut backends = ready();
                backends.retain(|backend| routing.borrow().reaches(*backend));
                if let Some(backend) = fastrand::choice(backends) {
                    connections.spawn(relay(client, backend, routing.clone()));
                }
                while connections.try_join_next().is_some() {}
            }
        }))
    }
}

async fn relay(
    mut client: TcpStream,
    backend: SocketAddr,
    mut routing: watch::Receiver<Routing>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(backend).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let cut_off = async {
        routing
            .wait_for(|routing| !routing.reaches(backend))
            .await
            .map_or(Routing::Any, |routing| *routing)
    };
    let routing = tokio::select! {
        copied = copy_bidirectional(&mut client, &mut server) => return copied.map(drop),
        routing = cut_off => routing,
    };
    if routing == Routing::BlackHole(backend) {
        std::future::pending().await
    }
    Ok(())
}

impl Drop for Balancer {
    fn drop(&mut self) {
        self.0.abort();
    }
}
