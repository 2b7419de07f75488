//! Evictions that a PDB's `disruptedPods` has listed, and whose pods our own watch has not yet seen go.
//!
//! The disruption controller, or another replica, drops an entry as soon as it sees the pod go. A replica whose pod
//! watch lags would then find a healthy pod and no entry, and would allow one eviction too many.

use k8s_openapi::jiff::Timestamp;

use crate::{
    collections::HashMap,
    k8s::objects::{Meta, Pdb},
    pdb::numbers::DELETION_TIMEOUT,
};

/// By namespace, and then by the pod's name.
#[derive(Default)]
pub struct Evictions(HashMap<String, HashMap<String, Timestamp>>);

impl Evictions {
    pub fn note(&mut self, old: Option<&Pdb>, new: &Pdb, now: Timestamp) {
        for (pod, time) in &new.status.disrupted_pods {
            if old.and_then(|old| old.status.disrupted_pods.get(pod)) != Some(time) {
                let pods = self.0.entry(new.metadata.namespace.clone()).or_default();
                // A time far in the future must not keep the entry for ever.
                pods.insert(
                    pod.clone(),
                    time.0.min(now.checked_add(DELETION_TIMEOUT).unwrap_or(now)),
                );
            }
        }
    }

    /// A StatefulSet reuses names, and a lagging watch can show the deletion of an earlier pod of this name.
    pub fn note_deleted(&mut self, pod: &Meta) {
        let Some(pods) = self.0.get_mut(&pod.namespace) else {
            return;
        };
        let deleted = pod
            .deletion_timestamp
            .as_ref()
            .map_or(Timestamp::MAX, |time| time.0);
        if pods
            .get(&pod.name)
            .is_some_and(|evicted| *evicted <= deleted)
        {
            pods.remove(&pod.name);
        }
    }

    pub fn expire(&mut self, now: Timestamp) {
        self.0.retain(|_, pods| {
            pods.retain(|_, evicted| now.duration_since(*evicted) < DELETION_TIMEOUT);
            !pods.is_empty()
        });
    }

    pub fn within(&self, namespace: &str) -> Option<&HashMap<String, Timestamp>> {
        self.0.get(namespace)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_eviction_is_remembered_until_that_very_pod_is_seen_to_go() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let listing: Pdb =
            from_value(json!({"status": {"disruptedPods": {"a": Time(at(50))}}})).unwrap();
        let deleted = |second| {
            from_value(json!({"name": "a", "deletionTimestamp": Time(at(second))})).unwrap()
        };
        let mut evictions = Evictions::default();
        evictions.note(None, &listing, at(50));
        evictions.note(Some(&listing), &Pdb::default(), at(51));
        evictions.note_deleted(&deleted(40));
        assert_eq!(evictions.within("").unwrap().get("a"), Some(&at(50)));
        evictions.note_deleted(&deleted(50));
        evictions.note(Some(&listing), &listing, at(52));
        assert_eq!(evictions.within("").unwrap().get("a"), None);

        evictions.note(None, &listing, at(50));
        evictions.expire(at(170));
        assert!(evictions.0.is_empty());
    }
}
