//! The TLS port: the webhooks, and the API behind its tower layers.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http::{HeaderValue, Request, StatusCode, Version, header, request::Parts};
use hyper::body::Incoming;
use tokio::{net::TcpListener, sync::watch, time::timeout};
use tokio_rustls::TlsAcceptor;
use tower::{
    BoxError, ServiceBuilder, ServiceExt, load_shed::error::Overloaded, util::BoxCloneSyncService,
};
use tracing::debug;

use super::replica::Replica;
use crate::{
    metrics::METRICS,
    names,
    runtime::http::{Reply, RequestInfo, StatusError, limits, listener},
    scale::{
        api::Api,
        auth::{Authorizer, FrontProxy, Peer, User},
    },
};

pub struct Router {
    api: BoxCloneSyncService<(Arc<Peer>, Parts), Reply, BoxError>,
    replica: Arc<Replica>,
    /// `None` in the webhook-only install, which serves no API.
    front_proxy: Option<FrontProxy>,
    is_ready: watch::Receiver<bool>,
}

impl Router {
    pub fn new(
        replica: Arc<Replica>,
        front_proxy: Option<FrontProxy>,
        is_ready: watch::Receiver<bool>,
    ) -> Self {
        let authorizer = Arc::new(Authorizer::new(replica.client.clone()));
        let api = Arc::new(Api::new(replica.client.clone(), replica.state.clone()));
        let authenticator = front_proxy.clone();
        let authenticate = move |(peer, head): (Arc<Peer>, Parts)| {
            let user = authenticator
                .as_ref()
                .ok_or_else(StatusError::no_such_path)?
                .authenticate(&peer, &head.headers)?;
            Ok::<_, StatusError>((
                user,
                RequestInfo::parse(&head.method, &head.uri, head.headers)?,
            ))
        };
        let authorize = move |(user, request): (User, RequestInfo)| {
            let authorizer = authorizer.clone();
            async move {
                authorizer
                    .authorize(&user, &request)
                    .await
                    .map(|()| request)
            }
        };
        // Strangers are turned away before the limit, so they cannot use it up.
        let layers = ServiceBuilder::new()
            .filter(authenticate)
            .load_shed()
            .concurrency_limit(limits::REQUESTS)
            .filter_async(authorize)
            .service_fn(move |request| api.clone().answer(request));
        Self {
            api: BoxCloneSyncService::new(layers),
            replica,
            front_proxy,
            is_ready,
        }
    }

    pub async fn serve(
        self,
        socket: TcpListener,
        tls: Arc<rustls::ServerConfig>,
        stop: impl Future<Output = ()>,
    ) {
        let router = Arc::new(self);
        let acceptor = TlsAcceptor::from(tls);
        listener::accept(socket, limits::CONNECTIONS, stop, |stream, slot| {
            let router = router.clone();
            let handshake = timeout(limits::HANDSHAKE_TIME, acceptor.accept(stream));
            async move {
                match handshake.await.unwrap_or_else(|late| Err(late.into())) {
                    Ok(stream) => {
                        let peer = Arc::new(Peer::new(stream.get_ref().1.peer_certificates()));
                        if router
                            .front_proxy
                            .as_ref()
                            .is_some_and(|proxy| proxy.trusts(&peer))
                        {
                            slot.protect();
                        }
                        listener::serve_connection(stream, slot, |request| {
                            router.clone().answer(peer.clone(), request)
                        })
                        .await;
                    }
                    Err(error) => debug!(%error, "a TLS handshake failed"),
                }
            }
        })
        .await;
    }

    async fn answer(self: Arc<Self>, peer: Arc<Peer>, request: Request<Incoming>) -> Reply {
        let started = Instant::now();
        let version = request.version();
        let route = route_label(request.uri().path());
        // Boxing keeps this future as small as a scale read needs it.
        let outcome = match route {
            "cordon" | "eviction" | "fallback" | "guard" | "owners" | "rollout" => {
                Box::pin(self.replica.review(route, request)).await
            }
            "scale" => self
                .call_api(peer, request, limits::SCALE_TIME)
                .await
                .map_err(StatusError::for_the_controller),
            _ => self.call_api(peer, request, limits::REQUEST_TIME).await,
        };
        let mut reply = outcome.unwrap_or_else(|error| {
            debug!(
                route,
                code = error.code().as_u16(),
                detail = error.to_string(),
                "refused a request"
            );
            error.into_reply()
        });
        // HTTP/1.1 has no GOAWAY. Moving a busy client off now keeps it from sending into a closing connection.
        // A drain ends at a timeout, which it would get from an idle connection to a replica whose node has since died.
        if version == Version::HTTP_11 && (!*self.is_ready.borrow() || route == "guard") {
            reply
                .headers_mut()
                .insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        METRICS.answered(route, reply.status().as_u16(), started.elapsed());
        reply
    }

    async fn call_api(
        &self,
        peer: Arc<Peer>,
        request: Request<Incoming>,
        limit: Duration,
    ) -> Result<Reply, StatusError> {
        match timeout(
            limit,
            self.api.clone().oneshot((peer, request.into_parts().0)),
        )
        .await
        {
            Ok(answer) => answer.map_err(status_error),
            Err(_) => Err(StatusError::new(
                StatusCode::GATEWAY_TIMEOUT,
                "the request took too long",
            )),
        }
    }
}

fn status_error(error: BoxError) -> StatusError {
    match error.downcast::<StatusError>() {
        Ok(error) => *error,
        Err(error) if error.is::<Overloaded>() => StatusError::too_many_requests(),
        Err(error) => StatusError::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
    }
}

/// Also for metrics, so it comes from a fixed set whatever the path is.
fn route_label(path: &str) -> &'static str {
    let segments: Vec<&str> = path.trim_matches('/').splitn(9, '/').collect();
    match segments.as_slice() {
        ["apis", _, _, "namespaces", _, names::RESOURCE, _, "scale"] => "scale",
        ["apis", _, _, "namespaces", _, names::RESOURCE, _] => "parent",
        ["apis", _, _, "namespaces", _, names::RESOURCE] | ["apis", _, _, names::RESOURCE] => {
            "list"
        }
        ["apis"] | ["apis", _] | ["apis", _, _] => "discovery",
        ["cordon"] => "cordon",
        ["eviction"] => "eviction",
        ["fallback"] => "fallback",
        ["guard"] => "guard",
        ["owners"] => "owners",
        ["rollout"] => "rollout",
        ["openapi", ..] => "openapi",
        _ => "other",
    }
}
