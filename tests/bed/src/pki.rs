//! Certificates for the control plane, and TLS settings that use them.

use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair,
};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use time::{Duration, OffsetDateTime};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// In PEM.
#[derive(Clone)]
pub struct Credential {
    pub certificate: String,
    pub key: String,
}

fn parameters(name: &str, hosts: &[&str], hours_left: i64) -> CertificateParams {
    let mut parameters =
        CertificateParams::new(hosts.iter().map(ToString::to_string).collect::<Vec<_>>())
            .expect("hosts");
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.not_before = OffsetDateTime::now_utc() - Duration::DAY;
    parameters.not_after = OffsetDateTime::now_utc() + Duration::hours(hours_left);
    parameters
}

const YEAR: i64 = 365 * 24;

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut parameters = parameters(name, &[], YEAR);
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(parameters, new_key()).expect("a CA"))
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn server(&self, hosts: &[&str]) -> Credential {
        self.sign(&parameters("server", hosts, YEAR))
    }

    pub fn client(&self, name: &str, group: Option<&str>) -> Credential {
        let mut parameters = parameters(name, &[], YEAR);
        group.into_iter().for_each(|group| {
            parameters
                .distinguished_name
                .push(DnType::OrganizationName, group)
        });
        self.sign(&parameters)
    }

    pub fn expired_client(&self, name: &str) -> Credential {
        self.sign(&parameters(name, &[], -1))
    }

    fn sign(&self, parameters: &CertificateParams) -> Credential {
        let key = new_key();
        Credential {
            certificate: parameters
                .signed_by(&key, &self.0)
                .expect("a certificate")
                .pem(),
            key: key.serialize_pem(),
        }
    }
}

impl Credential {
    fn parse(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        (
            certificates(&self.certificate),
            PrivateKeyDer::from_pem_slice(self.key.as_bytes()).expect("a key"),
        )
    }

    pub fn server_config(&self) -> Arc<ServerConfig> {
        let (chain, key) = self.parse();
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("TLS");
        let mut config = builder
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .expect("a matching key");
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Arc::new(config)
    }
}

pub fn certificates(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes())
        .flatten()
        .collect()
}

pub fn client_config(ca: &str, credential: Option<&Credential>) -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(ca));
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("TLS");
    let builder = builder.with_root_certificates(roots);
    match credential.map(Credential::parse) {
        Some((chain, key)) => builder
            .with_client_auth_cert(chain, key)
            .expect("a matching key"),
        None => builder.with_no_client_auth(),
    }
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// kube-apiserver verifies a client's certificate at each request, and rcgen's default curve makes that ten times slower.
pub fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).expect("a key")
}
