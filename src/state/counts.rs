//! The last count of each DaemonSet. Counting walks all its pods and all nodes, and is asked for at every sync.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
};

use crate::model::Meta;

/// By DaemonSet uid. It is cleared whenever a pod or a node changes in a way that counts.
#[derive(Default)]
pub struct Counts(Mutex<HashMap<String, Count>>);

struct Count {
    version: String,
    /// They end with no event.
    departures: usize,
    replicas: i32,
}

impl Counts {
    pub fn get_or_count(&self, daemonset: &Meta, departures: usize, count: impl FnOnce() -> i32) -> i32 {
        let mut counts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match counts.get(&daemonset.uid) {
            Some(last) if last.version == daemonset.resource_version && last.departures == departures => last.replicas,
            _ => {
                let replicas = count();
                counts.insert(
                    daemonset.uid.clone(),
                    Count { version: daemonset.resource_version.clone(), departures, replicas },
                );
                replicas
            }
        }
    }

    pub fn remove(&mut self, daemonset_uid: &str) {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner).remove(daemonset_uid);
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }
}
