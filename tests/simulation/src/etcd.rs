//! The stored objects, with their versions and the changes that watches read.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use judge::json::Json;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Pod,
    Node,
    PodDisruptionBudget,
    DaemonSet,
    ConfigMap,
    Lease,
    Registration,
    GuardWebhooks,
}

pub const KINDS: usize = 8;

impl Kind {
    pub fn of_resource(plural: &str) -> Option<Self> {
        Some(match plural {
            "pods" => Self::Pod,
            "nodes" => Self::Node,
            "poddisruptionbudgets" => Self::PodDisruptionBudget,
            "daemonsets" => Self::DaemonSet,
            "configmaps" => Self::ConfigMap,
            "leases" => Self::Lease,
            "apiservices" | "mutatingwebhookconfigurations" => Self::Registration,
            "validatingwebhookconfigurations" => Self::GuardWebhooks,
            _ => return None,
        })
    }
}

pub struct Change {
    pub revision: u64,
    pub object: Arc<Value>,
    pub is_deletion: bool,
    line: OnceLock<Bytes>,
}

/// For each kind, by name. No two objects of one kind share a name, whatever their namespaces.
pub type Objects = [BTreeMap<String, Arc<Value>>; KINDS];

#[derive(Default)]
pub struct Etcd {
    pub revision: u64,
    pub objects: Objects,
    pub changes: [Vec<Change>; KINDS],
    /// A watch from before this revision gets a 410.
    pub compacted: u64,
}

impl Change {
    pub fn line(&self) -> Bytes {
        let event = if self.is_deletion {
            "DELETED"
        } else {
            "MODIFIED"
        };
        let encode = || {
            let mut line = format!(r#"{{"type":"{event}","object":"#).into_bytes();
            serde_json::to_writer(&mut line, &*self.object).expect("JSON");
            line.extend(b"}\n");
            line.into()
        };
        self.line.get_or_init(encode).clone()
    }
}

impl Etcd {
    pub fn get(&self, kind: Kind, name: &str) -> Option<Arc<Value>> {
        self.objects[kind as usize].get(name).cloned()
    }

    pub fn all(&self, kind: Kind) -> Vec<Arc<Value>> {
        self.objects[kind as usize].values().cloned().collect()
    }

    /// As a cache has them that has stopped at this revision.
    pub fn all_at(&self, kind: Kind, revision: u64) -> Vec<Arc<Value>> {
        let mut last = BTreeMap::new();
        for change in self.changes[kind as usize]
            .iter()
            .filter(|change| change.revision <= revision)
        {
            last.insert(change.object.name(), change);
        }
        last.values()
            .filter(|change| !change.is_deletion)
            .map(|change| change.object.clone())
            .collect()
    }

    pub fn write(&mut self, kind: Kind, mut object: Value, is_deletion: bool) -> Arc<Value> {
        self.revision += 1;
        object["metadata"]["resourceVersion"] = self.revision.to_string().into();
        let object = Arc::new(object);
        if is_deletion {
            self.objects[kind as usize].remove(object.name());
        } else {
            self.objects[kind as usize].insert(object.name().into(), object.clone());
        }
        let change = Change {
            revision: self.revision,
            object: object.clone(),
            is_deletion,
            line: OnceLock::new(),
        };
        self.changes[kind as usize].push(change);
        object
    }

    /// The revisions after the backup's are used again.
    pub fn restore(&mut self, revision: u64, objects: Objects) {
        (self.revision, self.compacted, self.objects) = (revision, revision, objects);
        for changes in &mut self.changes {
            changes.retain(|change| change.revision <= revision);
        }
    }
}
