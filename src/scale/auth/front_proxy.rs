//! Authentication. Identity headers count only on a connection that the front proxy made.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use http::{HeaderMap, StatusCode};
use rustls::pki_types::CertificateDer;
use tokio::sync::watch;
use tracing::{debug, warn};

use super::{CONFIG_MAP, CONFIG_MAP_NAMESPACE, User, trust::Trust};
use crate::{
    cache::Cache,
    k8s::{
        client::{Client, Query},
        objects::ConfigMap,
    },
    runtime::http::StatusError,
    tasks::Tasks,
};

/// How long one check of a connection's certificate stands. A changed CA or an expiry bites after this.
const RECHECK: Duration = Duration::from_secs(1);

/// The other end of a connection.
pub struct Peer {
    chain: Vec<CertificateDer<'static>>,
    last_check: Mutex<Option<(Instant, bool)>>,
}

impl Peer {
    pub fn new(chain: Option<&[CertificateDer<'static>]>) -> Self {
        Self {
            chain: chain.unwrap_or_default().to_vec(),
            last_check: Mutex::default(),
        }
    }

    fn is_trusted_by(&self, trust: &Trust) -> bool {
        let mut last_check = self
            .last_check
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        last_check.take_if(|(at, _)| at.elapsed() >= RECHECK);
        let check = || {
            trust
                .verify(&self.chain)
                .inspect_err(|error| debug!(?error, "not the front proxy"))
                .is_ok()
        };
        last_check
            .get_or_insert_with(|| (Instant::now(), check()))
            .1
    }
}

#[derive(Clone)]
pub struct FrontProxy(watch::Receiver<Arc<Trust>>);

impl FrontProxy {
    pub async fn start(client: &Client, tasks: &mut Tasks) -> Result<Self> {
        let read = async {
            let settings = client.get(Some(CONFIG_MAP_NAMESPACE), CONFIG_MAP).await?;
            Trust::parse(
                &settings.context("it does not exist; kube-apiserver writes it as it starts")?,
            )
        };
        let first = read.await.with_context(|| {
            format!("cannot use the ConfigMap {CONFIG_MAP_NAMESPACE}/{CONFIG_MAP}")
        })?;
        let (trust, receiver) = watch::channel(Arc::new(first));
        let mut settings = Cache::<ConfigMap>::start(
            client,
            Query::named(Some(CONFIG_MAP_NAMESPACE), CONFIG_MAP),
            tasks,
        );
        tasks.spawn("reloading of the front proxy's CA", async move {
            loop {
                settings.changed().await;
                match settings
                    .fresh()
                    .and_then(|settings| settings.all().next().map(Trust::parse))
                {
                    Some(Ok(newer)) => drop(trust.send_replace(Arc::new(newer))),
                    Some(Err(error)) => {
                        warn!(
                            error = format!("{error:#}"),
                            "{CONFIG_MAP} is unusable; keeping the last one"
                        )
                    }
                    None => {}
                }
            }
        });
        Ok(Self(receiver))
    }

    pub fn trusts(&self, peer: &Peer) -> bool {
        peer.is_trusted_by(&self.0.borrow())
    }

    pub fn authenticate(&self, peer: &Peer, headers: &HeaderMap) -> Result<User, StatusError> {
        let trust = self.0.borrow();
        peer.is_trusted_by(&trust)
            .then(|| trust.user(headers))
            .flatten()
            .ok_or_else(|| StatusError::new(StatusCode::UNAUTHORIZED, "Unauthorized"))
    }
}
