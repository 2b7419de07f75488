//! Accepts connections and speaks HTTP on them, within the limits.

use std::{convert::Infallible, pin::pin, time::Duration};

use hyper::{Request, body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::yield_now,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{debug, warn};

use super::{Reply, Slot, connections::Connections, limits};
use crate::metrics::METRICS;

/// Hands each connection to `handle` until `stop`, and then waits for them to finish.
pub async fn accept<Handled: Future<Output = ()> + Send + 'static>(
    socket: TcpListener,
    most: usize,
    stop: impl Future<Output = ()>,
    handle: impl Fn(TcpStream, Slot) -> Handled,
) {
    let mut connections = Connections::default();
    let closing = watch::Sender::new(());
    let mut stop = pin!(stop);
    loop {
        let accepted = tokio::select! {
            biased;
            () = &mut stop => break,
            accepted = socket.accept() => accepted,
        };
        let stream = match accepted {
            Ok((stream, _)) => stream,
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        if connections.is_full(most) {
            METRICS.refused_connections.inc();
            // A connection that was just accepted gets to send its request before a flood can displace it.
            yield_now().await;
            if !connections.displace_one() {
                continue;
            }
        }
        // Without this, a small answer can wait for the peer's delayed acknowledgement.
        let _ = stream.set_nodelay(true);
        let slot = Slot::new(closing.subscribe());
        connections.add(
            tokio::spawn(Box::pin(handle(stream, slot.clone()))).abort_handle(),
            &slot,
        );
    }
    drop(socket);
    closing.send_replace(());
    if timeout(limits::DRAIN_TIME, closing.closed()).await.is_err() {
        warn!("some requests did not finish in time");
    }
}

/// Serves HTTP/1.1 or HTTP/2 until the peer leaves, idles too long, or we close.
pub async fn serve_connection<Answer: Future<Output = Reply> + Send + 'static>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    slot: Slot,
    answer: impl Fn(Request<Incoming>) -> Answer,
) {
    let accepted_at = slot.last_active();
    let service = service_fn(|request| {
        let in_progress = slot.begin_request();
        let reply = answer(request);
        async move {
            let reply = reply.await;
            drop(in_progress);
            Ok::<_, Infallible>(reply)
        }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .header_read_timeout(None)
        .max_buf_size(limits::HEADER_BYTES as usize)
        .max_headers(limits::HEADERS);
    builder
        .http2()
        .max_header_list_size(limits::HEADER_BYTES)
        .initial_connection_window_size(limits::HEADER_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    let idle = async {
        sleep(limits::FIRST_REQUEST_TIME).await;
        while slot.last_active() != accepted_at
            && slot.last_active() + limits::IDLE_TIME > Instant::now()
        {
            sleep_until(slot.last_active() + limits::IDLE_TIME).await;
        }
    };
    let mut closing = slot.closing.clone();
    let grace = tokio::select! {
        outcome = &mut connection => return outcome.unwrap_or_else(|error| debug!(%error, "a connection failed")),
        _ = closing.changed() => limits::DRAIN_TIME,
        () = idle => Duration::from_secs(1),
    };
    connection.as_mut().graceful_shutdown();
    let _ = timeout(grace, connection).await;
}
