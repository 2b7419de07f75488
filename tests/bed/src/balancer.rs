//! What kube-proxy does for our Service: each connection to the ClusterIP goes to a ready pod.

use std::net::SocketAddr;

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::{JoinHandle, JoinSet},
};

use crate::{RUNTIME, wait_for};

pub struct Balancer(JoinHandle<()>);

impl Balancer {
    pub fn start(address: SocketAddr, ready: impl Fn() -> Vec<SocketAddr> + Send + 'static) -> Self {
        let socket = wait_for("the ClusterIP", || RUNTIME.block_on(TcpListener::bind(address)));
        Self(RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = socket.accept().await {
                if let Some(backend) = fastrand::choice(ready()) {
                    connections.spawn(async move {
                        let mut server = TcpStream::connect(backend).await?;
                        client.set_nodelay(true).and(server.set_nodelay(true))?;
                        copy_bidirectional(&mut client, &mut server).await
                    });
                }
                while connections.try_join_next().is_some() {}
            }
        }))
    }
}

impl Drop for Balancer {
    fn drop(&mut self) {
        self.0.abort();
    }
}
