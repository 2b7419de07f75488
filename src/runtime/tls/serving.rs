//! The certificate that new connections get.

use std::{fmt, sync::Arc};

use rustls::{
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio::sync::watch;
use tracing::info;

use super::pem;
use crate::metrics::METRICS;

#[derive(Clone, Default)]
pub struct Serving(watch::Sender<Option<Arc<CertifiedKey>>>);

impl Serving {
    pub fn set(&self, identity: pem::Identity) {
        if self
            .0
            .borrow()
            .as_ref()
            .is_none_or(|old| old.cert != identity.key.cert)
        {
            info!(expires = %identity.expires, "serving a certificate");
            METRICS.certificate_expiry.set(identity.expires.as_second());
            self.0.send_replace(Some(Arc::new(identity.key)));
        }
    }
}

impl fmt::Debug for Serving {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("Serving")
    }
}

impl ResolvesServerCert for Serving {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        self.0.borrow().clone()
    }
}
