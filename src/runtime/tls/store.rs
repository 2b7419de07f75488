//! What the certificate Secret holds, and how it moves on. Nothing here does I/O.
//!
//! Halfway through a certificate's life, its successor is staged and its CA joins the bundle. The successor
//! is served only when kube-apiserver has had that bundle for a while, so no request fails.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::{ByteString, jiff::Timestamp};
use rustls::{
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::UnixTime,
};
use serde::{Deserialize, Serialize};

use super::{
    issue::issue,
    pem::{self, Identity},
};

/// The Secret's `data`. Every later release must read it. `None` serializes as null, which a merge patch removes.
#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
pub struct Store {
    #[serde(rename = "ca.crt")]
    bundle: Option<ByteString>,
    #[serde(rename = "tls.crt")]
    certificate: Option<ByteString>,
    #[serde(rename = "tls.key")]
    key: Option<ByteString>,
    #[serde(rename = "next.crt")]
    next_certificate: Option<ByteString>,
    #[serde(rename = "next.key")]
    next_key: Option<ByteString>,
}

pub struct Policy {
    pub host: String,
    pub lifetime: Duration,
}

impl Store {
    pub fn bundle(&self) -> &[u8] {
        bytes(&self.bundle)
    }

    /// The certificate to serve, if it is whole, unexpired, and good for our name under the bundle.
    pub fn current(&self, policy: &Policy, now: Timestamp) -> Option<Identity> {
        verified(&self.certificate, &self.key, self.bundle(), policy, now)
    }

    pub fn has_successor(&self) -> bool {
        self.next_certificate.is_some()
    }

    /// What the Secret should hold now. `is_settled` says that kube-apiserver has had this bundle for a while.
    pub fn advance(&self, policy: &Policy, now: Timestamp, is_settled: bool) -> Result<Self> {
        let current = self.current(policy, now);
        let next = verified(
            &self.next_certificate,
            &self.next_key,
            self.bundle(),
            policy,
            now,
        );
        let text = |pem: String| Some(ByteString(pem.into()));
        Ok(match (current, next) {
            (current, Some(_)) if current.is_none() || is_settled => {
                // The old CA stays in the bundle, for replicas that have yet to switch.
                let Self {
                    bundle,
                    next_certificate: certificate,
                    next_key: key,
                    ..
                } = self.clone();
                Self {
                    bundle,
                    certificate,
                    key,
                    ..Self::default()
                }
            }
            (None, _) => {
                let new = issue(&policy.host, now, policy.lifetime)?;
                Self {
                    bundle: text(new.ca),
                    certificate: text(new.certificate),
                    key: text(new.key),
                    ..Self::default()
                }
            }
            (Some(current), None) if policy.time_to_renewal(&current, now).is_zero() => {
                let new = issue(&policy.host, now, policy.lifetime)?;
                let bundle = String::from_utf8_lossy(self.bundle());
                let signed_current = |ca: &&str| {
                    verified(&self.certificate, &self.key, ca.as_bytes(), policy, now).is_some()
                };
                let kept = bundle
                    .split_inclusive("-----END CERTIFICATE-----")
                    .find(signed_current)
                    .unwrap_or(&bundle);
                let bundle = text(format!("{}\n{}", kept.trim(), new.ca));
                Self {
                    bundle,
                    next_certificate: text(new.certificate),
                    next_key: text(new.key),
                    ..self.clone()
                }
            }
            _ => self.clone(),
        })
    }
}

impl Policy {
    pub fn time_to_renewal(&self, current: &Identity, now: Timestamp) -> Duration {
        Duration::try_from(current.expires.duration_since(now))
            .unwrap_or_default()
            .saturating_sub(self.lifetime / 2)
    }

    /// How long kube-apiserver gets to take up a new bundle.
    pub fn settling_time(&self) -> Duration {
        (self.lifetime / 8).min(Duration::from_secs(60))
    }
}

fn bytes(field: &Option<ByteString>) -> &[u8] {
    field.as_ref().map_or(&[], |field| &field.0)
}

fn verified(
    certificate: &Option<ByteString>,
    key: &Option<ByteString>,
    bundle: &[u8],
    policy: &Policy,
    now: Timestamp,
) -> Option<Identity> {
    let identity = Identity::parse(bytes(certificate), bytes(key)).ok()?;
    let verifier = WebPkiServerVerifier::builder_with_provider(
        pem::roots(bundle).ok()?.into(),
        super::provider(),
    )
    .build()
    .ok()?;
    let (leaf, intermediates) = identity.key.cert.split_first()?;
    let now = UnixTime::since_unix_epoch(now.as_duration().try_into().ok()?);
    verifier
        .verify_server_cert(
            leaf,
            intermediates,
            &policy.host.as_str().try_into().ok()?,
            &[],
            now,
        )
        .ok()?;
    Some(identity)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(86400);

    fn policy() -> Policy {
        Policy {
            host: "daemonset-scale.example.svc".into(),
            lifetime: 10 * DAY,
        }
    }

    #[test]
    fn the_old_bundle_trusts_each_new_certificate_and_the_new_bundle_the_old_one() {
        let (policy, start) = (policy(), Timestamp::now());
        let mut store = Store::default().advance(&policy, start, false).unwrap();
        let mut switches = 0;
        for day in 1..=30 {
            let now = start + day * DAY;
            let unsettled = store.advance(&policy, now, false).unwrap();
            assert!(unsettled.certificate == store.certificate, "day {day}");
            let newer = store.advance(&policy, now, true).unwrap();
            for (serving, trusting) in [(&newer, &store), (&store, &newer)] {
                assert!(
                    verified(
                        &serving.certificate,
                        &serving.key,
                        trusting.bundle(),
                        &policy,
                        now
                    )
                    .is_some(),
                    "day {day}"
                );
            }
            assert!(pem::certificates(newer.bundle()).unwrap().len() <= 2);
            switches += usize::from(newer.certificate != store.certificate);
            store = newer;
        }
        assert_eq!(switches, 5);
    }

    #[test]
    fn any_damage_is_repaired() {
        let (policy, now) = (policy(), Timestamp::now());
        let [good, other] =
            [(); 2].map(|()| Store::default().advance(&policy, now, false).unwrap());
        let elsewhere = Policy {
            host: "elsewhere".into(),
            ..self::policy()
        };
        for damaged in [
            Store {
                key: other.key.clone(),
                ..good.clone()
            },
            Store {
                bundle: other.bundle.clone(),
                ..good.clone()
            },
            Store {
                certificate: Some(ByteString(b"junk".into())),
                ..good.clone()
            },
            Store::default().advance(&elsewhere, now, false).unwrap(),
            Store::default()
                .advance(&policy, now - 11 * DAY, false)
                .unwrap(),
        ] {
            assert!(damaged.current(&policy, now).is_none());
            assert!(
                damaged
                    .advance(&policy, now, false)
                    .unwrap()
                    .current(&policy, now)
                    .is_some()
            );
        }
    }

    /// This is what clusters store. Every later release must read it.
    #[test]
    fn the_stored_form() {
        let stored = serde_json::to_value(Store::default()).unwrap();
        let keys: Vec<_> = stored.as_object().unwrap().keys().collect();
        assert_eq!(
            keys,
            ["ca.crt", "next.crt", "next.key", "tls.crt", "tls.key"]
        );
    }
}
