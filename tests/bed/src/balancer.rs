//! What kube-proxy does for our Service: each connection to the ClusterIP goes to a ready pod.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
    task::{JoinHandle, JoinSet},
    time::timeout,
};

use crate::{RUNTIME, wait_for};

/// The silence after which a connection carries no call. HTTP/2 also ends a call with bytes from the client.
const AFTER_A_REQUEST: Duration = Duration::from_secs(2);
const AFTER_AN_ANSWER: Duration = Duration::from_millis(200);

pub struct Balancer {
    task: JoinHandle<()>,
    /// The pod behind each open connection.
    connections: Arc<Mutex<Vec<Weak<SocketAddr>>>>,
}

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
        let connections: Arc<Mutex<Vec<Weak<_>>>> = Arc::default();
        let open = connections.clone();
        let task = RUNTIME.spawn(async move {
            let mut relays = JoinSet::new();
            while let Ok((client, _)) = socket.accept().await {
                let mut backends = ready();
                backends.retain(|backend| routing.borrow().reaches(*backend));
                if let Some(backend) = fastrand::choice(backends).map(Arc::new) {
                    let mut open = open.lock().unwrap();
                    open.retain(|connection| connection.strong_count() > 0);
                    open.push(Arc::downgrade(&backend));
                    relays.spawn(relay(client, backend, routing.clone()));
                }
                while relays.try_join_next().is_some() {}
            }
        });
        Self { task, connections }
    }

    /// How many open connections lead to a pod that this routing does not reach.
    pub fn strays(&self, routing: Routing) -> usize {
        let connections = self.connections.lock().unwrap();
        let backends = connections.iter().filter_map(Weak::upgrade);
        backends.filter(|pod| !routing.reaches(**pod)).count()
    }
}

/// A connection that is routed away closes between two calls. A call that was cut would be a fault of its own: the
/// fallback, for one, fails open.
async fn relay(
    mut client: TcpStream,
    backend: Arc<SocketAddr>,
    mut routing: watch::Receiver<Routing>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(*backend).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let silence_that_ends_a_call = watch::Sender::new(AFTER_A_REQUEST);
    let mut silence = silence_that_ends_a_call.subscribe();
    let cut_off = async {
        let routed = routing.wait_for(|routing| !routing.reaches(*backend)).await;
        if routed.is_ok_and(|routing| *routing == Routing::BlackHole(*backend)) {
            return true;
        }
        loop {
            let wanted = *silence.borrow_and_update();
            if timeout(wanted, silence.changed()).await.is_err() {
                return false;
            }
        }
    };
    let note = |silence| {
        silence_that_ends_a_call.send_replace(silence);
    };
    let is_black_hole = tokio::select! {
        ended = pass_on(&mut from_client, &mut to_server, || note(AFTER_A_REQUEST)) => return ended,
        ended = pass_on(&mut from_server, &mut to_client, || note(AFTER_AN_ANSWER)) => return ended,
        is_black_hole = cut_off => is_black_hole,
    };
    if is_black_hole {
        std::future::pending().await
    }
    Ok(())
}

async fn pass_on(
    from: &mut ReadHalf<'_>,
    to: &mut WriteHalf<'_>,
    on_bytes: impl Fn(),
) -> std::io::Result<()> {
    let mut bytes = Vec::with_capacity(16 << 10);
    while from.read_buf(&mut bytes).await? > 0 {
        on_bytes();
        to.write_all(&bytes).await?;
        bytes.clear();
    }
    Ok(())
}

impl Drop for Balancer {
    fn drop(&mut self) {
        self.task.abort();
    }
}
