//! Lists. A page is parsed item by item as it arrives, so a list takes the memory of its largest object.

use std::time::Duration;

use http_body_util::BodyExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::core::{Request, params::ListParams};
use serde::Deserialize;

use super::{
    error::ApiError,
    request::{Client, parse, requests},
};
use crate::k8s::objects::{Kind, Resource};

/// A filtered page can make kube-apiserver read a whole collection from etcd.
const LIST_TIMEOUT: Duration = Duration::from_secs(60);
/// As in client-go.
const PAGE_SIZE: u32 = 500;

/// Which objects of a resource to list or watch. The default is all of them.
#[derive(Clone, Default)]
pub struct Query {
    pub namespace: Option<String>,
    pub params: ListParams,
}

impl Query {
    pub fn within(namespace: Option<&str>) -> Self {
        Self {
            namespace: namespace.map(Into::into),
            params: ListParams::default(),
        }
    }

    /// One object. RBAC reads the name from this selector, so `resourceNames` can grant the list and the watch.
    pub fn named(namespace: Option<&str>, name: &str) -> Self {
        Self::within(namespace).fields(&format!("metadata.name={name}"))
    }

    /// From kube-apiserver's cache, which is indexed by node and does not depend on our own watch. Read it as one page.
    pub fn pods_on(node: &str) -> Self {
        Self {
            namespace: None,
            params: ListParams::default()
                .fields(&format!("spec.nodeName={node}"))
                .match_any(),
        }
    }

    pub fn fields(self, selector: &str) -> Self {
        Self {
            params: self.params.fields(selector),
            ..self
        }
    }

    pub fn labels(self, selector: &str) -> Self {
        Self {
            params: self.params.labels(selector),
            ..self
        }
    }
}

#[derive(Deserialize)]
struct Envelope {
    metadata: ListMeta,
}

impl Client {
    /// One request, with the query's own limit if it has one.
    pub async fn page<T: Kind>(
        &self,
        query: &Query,
        visit: impl FnMut(T),
    ) -> Result<ListMeta, ApiError> {
        self.page_of(T::RESOURCE, query, visit).await
    }

    async fn page_of<T: Kind>(
        &self,
        resource: Resource,
        query: &Query,
        mut visit: impl FnMut(T),
    ) -> Result<ListMeta, ApiError> {
        let build = if T::METADATA_ONLY {
            Request::list_metadata
        } else {
            Request::list
        };
        let request = build(
            &requests(resource, query.namespace.as_deref()),
            &query.params,
        );
        let read = async {
            let mut body = self.send(request).await?;
            let mut splitter = Splitter::default();
            while let Some(frame) = body.frame().await {
                let data = frame
                    .map_err(ApiError::other)?
                    .into_data()
                    .unwrap_or_default();
                splitter.feed(&data, |item| parse(item).map(&mut visit))?;
            }
            Ok(parse::<Envelope>(&splitter.envelope)?.metadata)
        };
        self.within(LIST_TIMEOUT, read).await
    }

    /// Hands over a collection page by page, up to the query's limit, and returns the last page's metadata.
    pub async fn for_each<T: Kind>(
        &self,
        query: &Query,
        visit: impl FnMut(T),
    ) -> Result<ListMeta, ApiError> {
        self.for_each_of(T::RESOURCE, query, visit).await
    }

    /// For a type that several resources can be read as.
    pub async fn for_each_of<T: Kind>(
        &self,
        resource: Resource,
        query: &Query,
        mut visit: impl FnMut(T),
    ) -> Result<ListMeta, ApiError> {
        let mut left = query.params.limit.unwrap_or(u32::MAX);
        let mut query = query.clone();
        let mut tries = 0;
        loop {
            query.params.limit = Some(left.min(PAGE_SIZE));
            let count = |item| {
                left = left.saturating_sub(1);
                visit(item);
            };
            match self.page_of(resource, &query, count).await {
                Err(error) => error.wait_if_throttled(&mut tries).await?,
                Ok(page) if left == 0 || page.continue_.as_deref().is_none_or(str::is_empty) => {
                    return Ok(page);
                }
                Ok(page) => {
                    query.params.continue_token = page.continue_;
                    tries = 0;
                }
            }
        }
    }

    pub async fn list<T: Kind>(
        &self,
        query: &Query,
        keep: impl Fn(&T) -> bool,
    ) -> Result<Vec<T>, ApiError> {
        let mut kept = Vec::new();
        self.for_each(query, |item| {
            if keep(&item) {
                kept.push(item);
            }
        })
        .await?;
        Ok(kept)
    }
}

/// Cuts the items out of a list's JSON. They are the members of its only top-level array.
#[derive(Default)]
struct Splitter {
    /// The list, with that array empty.
    envelope: Vec<u8>,
    item: Vec<u8>,
    depth: usize,
    in_items: bool,
    in_string: bool,
    is_escaped: bool,
}

impl Splitter {
    fn feed<E>(
        &mut self,
        data: &[u8],
        mut emit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut item_start = 0;
        for (at, &byte) in data.iter().enumerate() {
            if !self.in_items {
                self.envelope.push(byte);
            }
            if self.in_string {
                self.in_string = self.is_escaped || byte != b'"';
                self.is_escaped = !self.is_escaped && byte == b'\\';
                continue;
            }
            match byte {
                b'"' => self.in_string = true,
                b'{' | b'[' => {
                    self.depth += 1;
                    match self.depth {
                        2 => self.in_items = byte == b'[',
                        3 => item_start = at,
                        _ => {}
                    }
                }
                b'}' | b']' => {
                    self.depth = self.depth.saturating_sub(1);
                    if self.in_items && self.depth == 2 {
                        self.item
                            .extend_from_slice(data.get(item_start..=at).unwrap_or_default());
                        emit(&self.item)?;
                        self.item.clear();
                    } else if self.in_items && self.depth == 1 {
                        self.in_items = false;
                        self.envelope.push(byte);
                    }
                }
                _ => {}
            }
        }
        if self.in_items && self.depth > 2 {
            self.item
                .extend_from_slice(data.get(item_start..).unwrap_or_default());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_slice, json};

    use super::*;
    use crate::text::tests::jumbles;

    #[test]
    fn items_come_out_whole_wherever_the_frames_end() {
        let mut rng = fastrand::Rng::with_seed(4);
        let texts: Vec<String> = jumbles(&["\"", "\\", "{", "}", "[", "]", ","])
            .take(900)
            .collect();
        for texts in texts.chunks(3) {
            let items = vec![json!({"a": [texts[0], {&texts[1]: []}]}); rng.usize(..4)];
            let list = |items: &[Value]| json!({"apiVersion": texts[2], "items": items, "metadata": {"a": [{}]}});
            let mut splitter = Splitter::default();
            let mut seen = Vec::<Value>::new();
            for frame in format!("{:#}", list(&items))
                .as_bytes()
                .chunks(rng.usize(1..40))
            {
                splitter
                    .feed(frame, |item| from_slice(item).map(|item| seen.push(item)))
                    .unwrap();
            }
            assert_eq!(
                (seen, from_slice::<Value>(&splitter.envelope).unwrap()),
                (items, list(&[]))
            );
        }
    }
}
