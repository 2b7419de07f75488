//! The places that are taken in guarded PDBs. They are all in one ConfigMap, so that a write on its version takes one.
//!
//! These types are what clusters store. Every later release must read them.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    k8s::objects::{ConfigMap, Node},
    names,
    text::object_name,
};

pub const KEY: &str = "reservations";
/// Version 1 lacks the fields that have a default.
const FORMAT_VERSION: u32 = 2;
pub const MOST_RESERVATIONS: usize = 2000;
pub const MOST_WAITS: usize = 1000;
const MOST_PODS: usize = 1000;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Reservations {
    /// The nodes whose drains were admitted, by name.
    pub nodes: BTreeMap<String, Reservation>,
    /// When each pod, by namespace and name, was let go. An entry lasts until every replica's watch has shown that.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pods: BTreeMap<String, Timestamp>,
    /// The nodes whose drains are being refused, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub waits: BTreeMap<String, Wait>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Reservation {
    pub uid: String,
    pub since: Timestamp,
    /// Each admitted eviction changes it, which cancels a release that was planned before then.
    pub admitted_at: Timestamp,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub boot_id: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deleted_at: Option<Timestamp>,
    #[serde(flatten)]
    pub place: Place,
}

/// Where a node stood when it was reserved. It stays there, whatever happens to its taints, labels or pods.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Place {
    /// For each DaemonSet that counted it, by namespace and name, how many nodes that counted.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub counts: BTreeMap<String, i64>,
    /// Those of its labels that a PDB takes its zones from.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub zones: BTreeMap<String, String>,
    /// When its zone's turn began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn_began: Option<Timestamp>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Wait {
    pub uid: String,
    pub since: Timestamp,
    pub asked_at: Timestamp,
    /// The namespace and name of the PDB that refused it.
    pub pdb: String,
    /// Whether it waits for its zone's turn.
    pub is_for_turn: bool,
    /// As in a [`Place`], when it began.
    pub counts: BTreeMap<String, i64>,
}

#[derive(Deserialize, Serialize)]
struct Stored<Content> {
    version: u32,
    #[serde(flatten)]
    content: Content,
}

impl Reservations {
    pub const NONE: &Self = &Self {
        nodes: BTreeMap::new(),
        pods: BTreeMap::new(),
        waits: BTreeMap::new(),
    };

    /// The `Err` says in words why they cannot be read.
    pub fn read(stored: &ConfigMap) -> Result<Self, String> {
        let Some(text) = stored.data.get(KEY) else {
            return Ok(Self::default());
        };
        match serde_json::from_str(text) {
            Ok(Stored {
                version: 1..=FORMAT_VERSION,
                content,
            }) => Ok(content),
            _ => Err(format!(
                "the key {KEY} of the ConfigMap {}/{} is not in format 1 or {FORMAT_VERSION}",
                stored.metadata.namespace,
                names::GUARD
            )),
        }
    }

    /// `None` when there is nothing to store.
    pub fn to_text(&self) -> Option<String> {
        if self == Self::NONE {
            return None;
        }
        serde_json::to_string(&Stored {
            version: FORMAT_VERSION,
            content: self,
        })
        .ok()
    }

    /// That of this very node, and not of an earlier one of the same name.
    pub fn of(&self, node: &Node) -> Option<&Reservation> {
        let reservation = self.nodes.get(&node.metadata.name)?;
        (reservation.uid == node.metadata.uid).then_some(reservation)
    }

    /// The `Err` says in words why it cannot.
    pub fn let_go(&mut self, namespace: &str, pod: &str, now: Timestamp) -> Result<(), String> {
        object_name(pod)?;
        if self.pods.len() >= MOST_PODS {
            return Err(format!(
                "{MOST_PODS} pods are leaving already, which is its limit"
            ));
        }
        self.pods.insert(format!("{namespace}/{pod}"), now);
        Ok(())
    }

    /// A node that is reserved already keeps its place.
    pub fn reserve(&mut self, node: &Node, mut place: Place, now: Timestamp) {
        // A replacement that has come while it waited is its replacement.
        let wait = self
            .waits
            .remove(&node.metadata.name)
            .filter(|wait| wait.uid == node.metadata.uid);
        for (daemonset, size_then) in wait.into_iter().flat_map(|wait| wait.counts) {
            place
                .counts
                .entry(daemonset)
                .and_modify(|size| *size = size_then.min(*size));
        }
        let mut since = now;
        if let Some(earlier) = self.of(node) {
            since = earlier.since;
            place.counts.extend(earlier.place.counts.clone());
            place.zones.extend(earlier.place.zones.clone());
        }
        let reservation = Reservation {
            uid: node.metadata.uid.clone(),
            since,
            admitted_at: now,
            boot_id: node.boot_id().into(),
            deleted_at: None,
            place,
        };
        self.nodes.insert(node.metadata.name.clone(), reservation);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"nodes":{"a":{"admittedAt":"2026-01-01T00:00:05Z","since":"2026-01-01T00:00:00Z","uid":"u"}},"version":1}"#;
    const VERSION_2: &str = r#"{"version":2,
        "nodes":{"a":{"uid":"u","since":"2026-01-01T00:00:00Z","admittedAt":"2026-01-01T00:00:05Z","bootId":"b",
            "deletedAt":"2026-01-01T00:00:09Z","counts":{"n/d":3},"zones":{"zone":"z"},"turnBegan":"2026-01-01T00:00:00Z"}},
        "pods":{"n/p":"2026-01-01T00:00:07Z"},
        "waits":{"b":{"uid":"v","since":"2026-01-01T00:00:01Z","askedAt":"2026-01-01T00:00:06Z","pdb":"n/d","isForTurn":true,"counts":{"n/d":3}}}}"#;

    fn written_back(text: &str) -> Result<String, String> {
        let stored = ConfigMap {
            data: [(KEY.into(), text.into())].into(),
            ..ConfigMap::default()
        };
        Ok(Reservations::read(&stored)?.to_text().unwrap())
    }

    #[test]
    fn every_stored_form_is_read_whole() {
        let migrated = r#"{"version":2,"nodes":{"a":{"uid":"u","since":"2026-01-01T00:00:00Z","admittedAt":"2026-01-01T00:00:05Z"}}}"#;
        assert_eq!(written_back(VERSION_1).unwrap(), migrated);
        assert_eq!(
            written_back(VERSION_2).unwrap(),
            VERSION_2.replace([' ', '\n'], "")
        );
        let later = written_back(&VERSION_1.replace(":1}", ":3}"));
        assert!(later.unwrap_err().contains("not in format 1 or 2"));
    }
}
