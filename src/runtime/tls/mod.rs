//! The serving certificate: kept in a Secret by us, or read from files that someone else keeps.

mod files;
mod issue;
mod keeper;
pub mod pem;
mod store;

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, UnixTime},
    server::{
        ClientHello, ResolvesServerCert,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
};
use tokio::sync::watch;
use tracing::info;

use crate::{k8s::client::Client, metrics::METRICS, tasks::Tasks};

const SHORTEST_LIFETIME: Duration = Duration::from_secs(10);
const LONGEST_LIFETIME: Duration = Duration::from_secs(100 * 365 * 86400);

#[derive(clap::Args)]
#[group(id = "tls")]
pub struct Options {
    /// Serve this PEM certificate, reloaded when it changes, in place of a self-managed one
    #[arg(long, value_name = "FILE", requires = "tls_private_key_file")]
    tls_cert_file: Option<PathBuf>,
    /// The PEM key of --tls-cert-file
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    tls_private_key_file: Option<PathBuf>,
    /// How long a self-managed certificate and its CA last; both are replaced halfway
    #[arg(long, value_name = "DURATION", default_value = "365d", value_parser = lifetime)]
    cert_lifetime: Duration,
}

fn lifetime(text: &str) -> Result<Duration, String> {
    let lifetime = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let is_sane = (SHORTEST_LIFETIME..=LONGEST_LIFETIME).contains(&lifetime);
    is_sane.then_some(lifetime).ok_or_else(|| "it must be between 10s and 100 years".into())
}

/// Where a self-managed certificate is kept and announced.
pub struct CertConfig {
    pub client: Client,
    pub namespace: String,
    pub has_api_service: bool,
    /// The names of those configurations.
    pub validating_webhooks: &'static [&'static str],
}

impl Options {
    pub fn is_self_managed(&self) -> bool {
        self.tls_cert_file.is_none()
    }

    /// Returns once there is a certificate to serve, and keeps it current from then on.
    pub async fn start(self, config: CertConfig, tasks: &mut Tasks) -> Result<ServerConfig> {
        let serving = Serving(watch::Sender::new(None));
        match self.tls_cert_file.zip(self.tls_private_key_file) {
            Some((certificate, key)) => files::start(certificate, key, serving.clone(), tasks)?,
            None => keeper::start(config, self.cert_lifetime, serving.clone(), tasks).await?,
        }
        let verifier = AnyClient(provider().signature_verification_algorithms);
        let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let mut config = builder.with_client_cert_verifier(Arc::new(verifier)).with_cert_resolver(Arc::new(serving));
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(config)
    }
}

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(crypto::aws_lc_rs::default_provider())
}

/// The certificate that new connections get.
#[derive(Clone)]
struct Serving(watch::Sender<Option<Arc<CertifiedKey>>>);

impl Serving {
    fn set(&self, identity: pem::Identity) {
        if self.0.borrow().as_ref().is_none_or(|old| old.cert != identity.key.cert) {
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

/// Asks for a certificate, and proves that the client holds its key. Whether it is the front proxy's is
/// decided for each request, because the CA can change and a certificate can expire under a live connection.
#[derive(Debug)]
struct AnyClient(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for AnyClient {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
