//! When this replica first saw each time that another machine has stored.
//!
//! Two clocks can be minutes apart, so a wait is measured from then. A restart makes it longer, and never shorter.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;

#[derive(Default)]
pub struct Sightings(BTreeMap<Timestamp, Timestamp>);

impl Sightings {
    pub fn get(&self, stored: Timestamp) -> Option<Timestamp> {
        self.0.get(&stored).copied()
    }

    pub fn note(&mut self, stored: impl Iterator<Item = Timestamp>, now: Timestamp) {
        for time in stored {
            self.0.entry(time).or_insert(now);
        }
    }

    /// As if they were first seen now.
    pub fn restart(&mut self, stored: impl Iterator<Item = Timestamp>, now: Timestamp) {
        self.0.extend(stored.map(|time| (time, now)));
    }

    /// Forgets all others.
    pub fn keep_only(&mut self, stored: impl Iterator<Item = Timestamp>, now: Timestamp) {
        self.0 = stored
            .map(|time| (time, self.get(time).unwrap_or(now)))
            .collect();
    }
}
