//! Replays what happened in etcd's order, and counts the nodes that were down. This shares no code with the product.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use testbed::{Json, objects::is_healthy};

#[derive(Clone, Debug)]
pub enum Fact {
    /// A node, and its zone.
    Joined(String, &'static str),
    /// With whether its pod had been unready for so long that it may go past the limit.
    Drained(String, bool),
    Back(String),
    /// Its replacement has joined.
    Replaced(String),
    /// A new state of one of the DaemonSet's pods.
    Pod(Value),
}

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub most_down: usize,
    pub is_one_zone_at_a_time: bool,
}

#[derive(Debug, Default)]
pub struct State {
    pub zones: BTreeMap<String, &'static str>,
    pub drained: BTreeSet<String>,
    /// Their nodes, by uid.
    healthy_pods: BTreeMap<String, String>,
}

impl State {
    pub fn down(&self) -> BTreeSet<String> {
        let is_up = |node: &String| {
            !self.drained.contains(node)
                && self.healthy_pods.values().any(|with_pod| with_pod == node)
        };
        self.zones
            .keys()
            .filter(|node| !is_up(node))
            .cloned()
            .collect()
    }

    pub fn is_within(&self, limit: Limit, down: &BTreeSet<String>) -> bool {
        let zones = BTreeSet::from_iter(down.iter().map(|node| self.zones[node]));
        down.len() <= limit.most_down && (zones.len() <= 1 || !limit.is_one_zone_at_a_time)
    }

    /// Returns whether this took a node down on purpose, in a way that must keep to the limit.
    fn apply(&mut self, fact: Fact) -> bool {
        match fact {
            Fact::Joined(node, zone) => {
                self.zones.insert(node, zone);
            }
            Fact::Drained(node, is_long_broken) => {
                return self.drained.insert(node) && !is_long_broken;
            }
            Fact::Back(node) => {
                self.drained.remove(&node);
            }
            Fact::Replaced(node) => {
                self.drained.remove(&node);
                self.zones.remove(&node);
            }
            Fact::Pod(pod) if is_healthy(&pod) => {
                self.healthy_pods
                    .insert(pod.uid().into(), pod["spec"]["nodeName"].text().into());
            }
            Fact::Pod(pod) => {
                let before = self.down();
                self.healthy_pods.remove(pod.uid());
                return !pod["metadata"]["deletionTimestamp"].is_null() && self.down() != before;
            }
        }
        false
    }
}

/// Takes each fact with etcd's revision. It fails at the first disruption that went over the limit.
pub fn replay(mut facts: Vec<(u64, Fact)>, limit: Limit) -> State {
    facts.sort_by_key(|(revision, fact)| (*revision, !matches!(fact, Fact::Pod(_))));
    let mut state = State::default();
    for (revision, fact) in facts {
        if state.apply(fact) {
            let down = state.down();
            assert!(
                state.is_within(limit, &down),
                "at revision {revision}, {down:?} were down: {state:?}"
            );
        }
    }
    state
}

pub fn revision_of(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"]
        .text()
        .parse()
        .unwrap()
}
