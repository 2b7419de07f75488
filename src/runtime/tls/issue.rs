//! Issues a CA and one serving certificate. The CA's key is thrown away, so nothing else can ever be signed by it.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};
use time::OffsetDateTime;

use crate::names;

/// Allows for a kube-apiserver whose clock is behind ours.
const BACKDATE: Duration = Duration::from_secs(3600);

/// In PEM.
pub struct Issued {
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

/// kube-apiserver keeps only 25 idle connections to a webhook, so each call past those costs both sides a handshake.
/// With rcgen's default, P-384, that takes several times as long.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}

pub fn issue(host: &str, now: Timestamp, lifetime: Duration) -> Result<Issued> {
    let start = OffsetDateTime::from_unix_timestamp(now.as_second())?;
    let parameters = |name: String, hosts: &[String]| {
        let mut parameters = CertificateParams::new(hosts)?;
        parameters.distinguished_name.push(DnType::CommonName, name);
        (parameters.not_before, parameters.not_after) = (start - BACKDATE, start + lifetime);
        anyhow::Ok(parameters)
    };
    let mut ca = parameters(format!("{} CA {}", names::APP, now.as_nanosecond()), &[])?;
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let ca = CertifiedIssuer::self_signed(ca, new_key()?)?;

    let mut leaf = parameters(names::APP.into(), &[host.into()])?;
    leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let key = new_key()?;
    Ok(Issued {
        ca: ca.pem(),
        certificate: leaf.signed_by(&key, &ca)?.pem(),
        key: key.serialize_pem(),
    })
}
