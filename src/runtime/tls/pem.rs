//! Reads PEM as people save it. No error quotes the text, since it can be a key.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::jiff::Timestamp;
use rustls::{
    RootCertStore,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};

/// A certificate with its key.
pub struct Identity {
    pub key: CertifiedKey,
    pub expires: Timestamp,
}

impl Identity {
    pub fn parse(certificate: &[u8], key: &[u8]) -> Result<Self> {
        let chain = certificates(certificate)?;
        let expires = expiry(chain.first().context("no certificate")?)?;
        let key = PrivateKeyDer::from_pem_slice(&tidy(key)?)
            .map_err(|_| anyhow!("no unencrypted PEM private key"))?;
        let key = CertifiedKey::from_der(chain, key, &provider()).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                anyhow!("the key does not belong to the certificate")
            }
            other => anyhow!("the key or the certificate is unusable: {other}"),
        })?;
        Ok(Self { key, expires })
    }
}

/// At least one.
pub fn certificates(text: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&tidy(text)?).collect();
    all.ok()
        .filter(|all| !all.is_empty())
        .context("no whole PEM certificate")
}

pub fn roots(text: &[u8]) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let (usable, _) = roots.add_parsable_certificates(certificates(text)?);
    ensure!(usable > 0, "no usable CA certificate");
    Ok(roots)
}

pub fn expiry(certificate: &CertificateDer) -> Result<Timestamp> {
    let (_, parsed) =
        x509_parser::parse_x509_certificate(certificate).context("the certificate is damaged")?;
    // 9999-12-31, which stands for "never", is a day past the end of the range.
    Ok(Timestamp::from_second(parsed.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX))
}

/// Drops byte order marks, indentation and any kind of line ending.
fn tidy(text: &[u8]) -> Result<Vec<u8>> {
    ensure!(
        !text.contains(&0),
        "the text is UTF-16 or binary; save it as PEM in UTF-8"
    );
    let text = String::from_utf8_lossy(text).replace('\u{feff}', "");
    Ok(text
        .split(['\r', '\n'])
        .map(str::trim)
        .collect::<Vec<_>>()
        .join("\n")
        .into())
}

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_from_any_editor_reads_the_same_or_says_why_not() {
        let [ours, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed([]).unwrap());
        let (certificate, key) = (ours.cert.pem(), ours.signing_key.serialize_pem());
        let saved = |text: &str| {
            format!(
                "\u{feff}{}\r\n\r\n",
                text.replace('\n', "  \r\n\r\n  ").trim_end()
            )
        };
        let identity =
            Identity::parse(saved(&certificate).as_bytes(), saved(&key).as_bytes()).unwrap();
        assert_eq!(identity.key.cert, [ours.cert.der().clone()]);

        let error = |key: &[u8]| {
            Identity::parse(certificate.as_bytes(), key)
                .err()
                .unwrap()
                .to_string()
        };
        assert!(
            error(&key.bytes().flat_map(|byte| [byte, 0]).collect::<Vec<_>>()).contains("UTF-16")
        );
        assert_eq!(
            error(other.signing_key.serialize_pem().as_bytes()),
            "the key does not belong to the certificate"
        );
        assert_eq!(
            error(&key.as_bytes()[..90]),
            "no unencrypted PEM private key"
        );
    }
}
