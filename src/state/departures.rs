//! The nodes whose linked pods have only just gone. `--count-misscheduled` counts them a little longer.
//!
//! The disruption controller reads its own cache of pods first, and our scale afterwards. A pod that it still found
//! healthy, and that we no longer counted, would add one eviction to its PDB.

use std::collections::HashMap;

use k8s_openapi::jiff::Timestamp;

use crate::timings::CONTROLLER_LAG;

/// Until when each node counts, by DaemonSet uid and then by the node's name.
#[derive(Default)]
pub struct Departures(HashMap<String, HashMap<String, Timestamp>>);

impl Departures {
    pub fn note(&mut self, daemonset_uid: &str, node: &str, now: Timestamp) {
        let until = now.checked_add(CONTROLLER_LAG).unwrap_or(now);
        self.0.entry(daemonset_uid.into()).or_default().insert(node.into(), until);
    }

    pub fn expire(&mut self, now: Timestamp) {
        self.0.retain(|_, nodes| {
            nodes.retain(|_, until| *until > now);
            !nodes.is_empty()
        });
    }

    /// The nodes that still count, and until when.
    pub fn of(&self, daemonset_uid: &str, now: Timestamp) -> impl Iterator<Item = (&str, Timestamp)> {
        let nodes = self.0.get(daemonset_uid).into_iter().flatten();
        nodes.map(|(node, until)| (node.as_str(), *until)).filter(move |(_, until)| *until > now)
    }
}

#[test]
fn a_node_counts_for_its_own_daemonset_until_the_controller_has_caught_up() {
    let start = Timestamp::UNIX_EPOCH;
    let end = start + CONTROLLER_LAG;
    let mut departures = Departures::default();
    departures.note("agent", "node", start);
    departures.expire(start);
    assert_eq!(Vec::from_iter(departures.of("agent", start)), [("node", end)]);
    assert_eq!((departures.of("other", start).count(), departures.of("agent", end).count()), (0, 0));
    departures.expire(end);
    assert!(departures.0.is_empty());
}
