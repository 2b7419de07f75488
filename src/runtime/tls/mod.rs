//! The serving certificate: kept in a Secret by us, or read from files that someone else keeps.

mod files;
mod issue;
mod keeper;
pub mod pem;
mod serving;
mod store;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};

use self::{pem::provider, serving::Serving};
use crate::{k8s::client::Client, pdb::install::Install, tasks::Tasks};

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
    is_sane
        .then_some(lifetime)
        .ok_or_else(|| "it must be between 10s and 100 years".into())
}

impl Options {
    pub fn is_self_managed(&self) -> bool {
        self.tls_cert_file.is_none()
    }

    /// Returns once there is a certificate to serve, and keeps it current from then on.
    pub async fn start(
        self,
        client: &Client,
        install: &Install,
        tasks: &mut Tasks,
    ) -> Result<ServerConfig> {
        let serving = Serving::default();
        match self.tls_cert_file.zip(self.tls_private_key_file) {
            Some((certificate, key)) => files::start(certificate, key, serving.clone(), tasks)?,
            None => {
                keeper::start(client, install, self.cert_lifetime, serving.clone(), tasks).await?
            }
        }
        let verifier = AnyClient(provider().signature_verification_algorithms);
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        let mut config = builder
            .with_client_cert_verifier(Arc::new(verifier))
            .with_cert_resolver(Arc::new(serving));
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(config)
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
