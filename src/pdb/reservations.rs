//! The nodes whose drains were admitted. They are all in one ConfigMap, so that a write on its version takes one.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    k8s::objects::{ConfigMap, Node},
    names,
};

pub const KEY: &str = "reservations";
const FORMAT_VERSION: u32 = 1;
/// That many always fit into a ConfigMap.
pub const MOST_RESERVATIONS: usize = 2000;

/// By node name.
pub type Reservations = BTreeMap<String, Reservation>;

/// This is what clusters store. Every later release must read it.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Reservation {
    pub uid: String,
    pub since: Timestamp,
    /// Each admitted eviction changes it, so that a release that was planned before then conflicts.
    pub admitted_at: Timestamp,
}

#[derive(Deserialize, Serialize)]
struct Stored<Nodes> {
    version: u32,
    nodes: Nodes,
}

/// The `Err` says in words why they cannot be read.
pub fn read(stored: &ConfigMap) -> Result<Reservations, String> {
    let Some(text) = stored.data.get(KEY) else {
        return Ok(Reservations::new());
    };
    match serde_json::from_str(text) {
        Ok(Stored {
            version: FORMAT_VERSION,
            nodes,
        }) => Ok(nodes),
        _ => Err(format!(
            "the key {KEY} of the ConfigMap {}/{} is not in format {FORMAT_VERSION}",
            stored.metadata.namespace,
            names::GUARD
        )),
    }
}

/// `None` when there is nothing to store.
pub fn write(nodes: &Reservations) -> Option<String> {
    (!nodes.is_empty()).then(|| {
        serde_json::json!(Stored {
            version: FORMAT_VERSION,
            nodes
        })
        .to_string()
    })
}

pub fn reserve(reservations: &mut Reservations, node: &Node, now: Timestamp) {
    let earlier = reservations
        .get(&node.metadata.name)
        .filter(|earlier| earlier.uid == node.metadata.uid);
    let since = earlier.map_or(now, |earlier| earlier.since);
    reservations.insert(
        node.metadata.name.clone(),
        Reservation {
            uid: node.metadata.uid.clone(),
            since,
            admitted_at: now,
        },
    );
}

#[test]
fn the_stored_form() {
    let text = r#"{"nodes":{"a":{"admittedAt":"2026-01-01T00:00:05Z","since":"2026-01-01T00:00:00Z","uid":"u"}},"version":1}"#;
    let stored = |text: &str| ConfigMap {
        data: [(KEY.into(), text.into())].into(),
        ..ConfigMap::default()
    };
    assert_eq!(write(&read(&stored(text)).unwrap()).as_deref(), Some(text));
    assert!(
        read(&stored(&text.replace(":1}", ":2}")))
            .unwrap_err()
            .contains("not in format 1")
    );
}
