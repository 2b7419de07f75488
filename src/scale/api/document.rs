//! The documents that never change while we run, each with an ETag.

use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use http::{HeaderValue, StatusCode, header};
use serde::Serialize;
use serde_json::json;

use super::{
    accept::{self, DISCOVERY, Form},
    discovery, openapi,
};
use crate::{
    collections::HashMap,
    names::{API_VERSION, GROUP},
    runtime::http::{JSON, Reply, RequestInfo, StatusError, reply},
};

const AGGREGATED_TYPE: &str =
    "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

static AGGREGATED: LazyLock<Document> = LazyLock::new(|| Document::new(&discovery::aggregated()));

static BY_PATH: LazyLock<HashMap<String, Document>> = LazyLock::new(|| {
    let v3 = Document::new(&openapi::v3());
    let url = format!("/openapi/v3/apis/{API_VERSION}");
    let index = json!({"paths": {format!("apis/{API_VERSION}"): {"serverRelativeURL": format!("{url}?hash={}", v3.hash)}}});
    HashMap::from_iter([
        ("/apis".into(), Document::new(&discovery::groups())),
        (format!("/apis/{GROUP}"), Document::new(&discovery::group())),
        (
            format!("/apis/{API_VERSION}"),
            Document::new(&discovery::resources()),
        ),
        ("/openapi/v2".into(), Document::new(&openapi::v2())),
        ("/openapi/v3".into(), Document::new(&index)),
        (url, v3),
    ])
});

struct Document {
    body: Bytes,
    hash: String,
}

impl Document {
    fn new(content: &impl Serialize) -> Self {
        let body = Bytes::from(json!(content).to_string());
        let hash = digest(&SHA256, &body)
            .as_ref()
            .iter()
            .map(|byte| format!("{byte:02X}"))
            .collect();
        Self { body, hash }
    }
}

pub fn serve(path: &str, request: &RequestInfo) -> Result<Reply, StatusError> {
    let plain = BY_PATH.get(path).ok_or_else(StatusError::no_such_path)?;
    let offered: &[Form] = if path == "/apis" {
        &[Form::Plain, Form::Discovery(DISCOVERY)]
    } else {
        &[Form::Plain]
    };
    let (document, content_type) = match accept::choose(request.accept(), offered)? {
        Form::Discovery(_) => (&*AGGREGATED, AGGREGATED_TYPE),
        _ => (plain, JSON),
    };
    let etag = format!("\"{}\"", document.hash);
    let mut reply = if request
        .headers
        .get(header::IF_NONE_MATCH)
        .is_some_and(|known| *known == etag)
    {
        reply(StatusCode::NOT_MODIFIED, content_type, "")
    } else {
        reply(StatusCode::OK, content_type, document.body.clone())
    };
    reply
        .headers_mut()
        .extend(HeaderValue::try_from(etag).map(|etag| (header::ETAG, etag)));
    reply
        .headers_mut()
        .insert(header::VARY, HeaderValue::from_static("Accept"));
    Ok(reply)
}
