//! Which certificates belong to the front proxy, and which of its headers name the user.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, bail};
use http::HeaderMap;
use percent_encoding::percent_decode_str;
use rustls::{
    pki_types::{CertificateDer, UnixTime},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};

use super::User;
use crate::{
    k8s::objects::ConfigMap,
    runtime::tls::pem::{self, provider},
};

pub const CONFIG_MAP_NAMESPACE: &str = "kube-system";
pub const CONFIG_MAP: &str = "extension-apiserver-authentication";

pub struct Trust {
    verifier: Arc<dyn ClientCertVerifier>,
    /// Empty admits every name.
    allowed_names: Vec<String>,
    username_headers: Vec<String>,
    uid_headers: Vec<String>,
    group_headers: Vec<String>,
    extra_prefixes: Vec<String>,
}

impl Trust {
    pub fn parse(settings: &ConfigMap) -> Result<Self> {
        let setting = |key: &str| {
            settings
                .data
                .get(&format!("requestheader-{key}"))
                .filter(|text| !text.is_empty())
        };
        let list = |key: &str| {
            let parsed = setting(key).map_or(Ok(None), |text| {
                serde_json::from_str::<Option<Vec<String>>>(text)
            });
            parsed
                .map(Option::unwrap_or_default)
                .with_context(|| format!("requestheader-{key} is not a JSON list"))
        };
        let ca = setting("client-ca-file").context(
            "it has no requestheader-client-ca-file; turn on the aggregation layer with kube-apiserver's \
             --requestheader-* and --proxy-client-* flags",
        )?;
        let roots = pem::roots(ca.as_bytes()).context("requestheader-client-ca-file")?;
        Ok(Self {
            verifier: WebPkiClientVerifier::builder_with_provider(roots.into(), provider())
                .build()?,
            allowed_names: list("allowed-names")?,
            username_headers: list("username-headers")?,
            uid_headers: list("uid-headers")?,
            group_headers: list("group-headers")?,
            extra_prefixes: list("extra-headers-prefix")?
                .iter()
                .map(|prefix| prefix.to_lowercase())
                .collect(),
        })
    }

    pub fn verify(&self, chain: &[CertificateDer]) -> Result<()> {
        let (leaf, intermediates) = chain.split_first().context("no client certificate")?;
        self.verifier
            .verify_client_cert(leaf, intermediates, UnixTime::now())?;
        let (_, leaf) = x509_parser::parse_x509_certificate(leaf)?;
        // Of several, Go takes the last.
        let name = leaf
            .subject()
            .iter_common_name()
            .last()
            .and_then(|name| name.as_str().ok())
            .unwrap_or_default();
        if !self.allowed_names.is_empty()
            && !self.allowed_names.iter().any(|allowed| allowed == name)
        {
            bail!("the name {name:?} is not in requestheader-allowed-names");
        }
        Ok(())
    }

    pub fn user(&self, headers: &HeaderMap) -> Option<User> {
        let text =
            |value: &http::HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let first = |names: &[String]| {
            names
                .iter()
                .filter_map(|name| headers.get(name))
                .find(|value| !value.is_empty())
                .map(text)
        };
        let groups = self
            .group_headers
            .iter()
            .flat_map(|name| headers.get_all(name))
            .filter(|group| !group.is_empty());
        let mut user = User {
            name: first(&self.username_headers)?,
            uid: first(&self.uid_headers).unwrap_or_default(),
            groups: groups.map(text).collect(),
            extra: BTreeMap::new(),
        };
        for (name, value) in headers {
            for key in self
                .extra_prefixes
                .iter()
                .filter_map(|prefix| name.as_str().strip_prefix(prefix))
            {
                user.extra
                    .entry(percent_decode_str(key).decode_utf8_lossy().into_owned())
                    .or_default()
                    .push(text(value));
            }
        }
        const AUTHENTICATED: &str = "system:authenticated";
        if user.name != "system:anonymous"
            && !user.is_in(AUTHENTICATED)
            && !user.is_in("system:unauthenticated")
        {
            user.groups.push(AUTHENTICATED.into());
        }
        Some(user)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn user(headers: &[(&str, &str)]) -> Option<serde_json::Value> {
        let data = json!({
            "requestheader-client-ca-file": rcgen::generate_simple_self_signed([]).unwrap().cert.pem(),
            "requestheader-username-headers": r#"["X-First", "X-Remote-User"]"#,
            "requestheader-group-headers": r#"["X-Remote-Group"]"#,
            "requestheader-extra-headers-prefix": r#"["X-Remote-Extra-"]"#,
        });
        let trust = Trust::parse(&from_value(json!({"data": data})).unwrap()).unwrap();
        let headers = headers
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .collect();
        trust
            .user(&headers)
            .map(|user| json!({"user": user.name, "uid": user.uid, "groups": user.groups, "extra": user.extra}))
    }

    #[test]
    fn headers_are_read_as_the_go_library_reads_them() {
        let headers = [
            ("X-First", ""),
            ("X-Remote-User", "u"),
            ("X-Remote-Uid", "not configured"),
            ("X-Remote-Group", "a,b"),
            ("X-Remote-Group", ""),
            ("X-Remote-Extra-Example.com%2FKey", "%41"),
        ];
        let extra = json!({"example.com/key": ["%41"]});
        let expected = json!({"user": "u", "uid": "", "groups": ["a,b", "system:authenticated"], "extra": extra});
        assert_eq!(user(&headers), Some(expected));
        assert_eq!(
            user(&[("X-Remote-User", "system:anonymous")]).unwrap()["groups"],
            json!([])
        );
        assert_eq!(user(&[("X-Remote-Group", "system:masters")]), None);
    }
}
