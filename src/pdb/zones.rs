//! A count, split by the values of one node label.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use super::count::{Cause, Count, Gap};

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Zone<'a> {
    Value(&'a str),
    /// A node without the label is a zone of its own.
    Node(&'a str),
    /// So are the nodes that a DaemonSet lacks below its floor.
    Missing,
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub up: i64,
    pub down: i64,
}

#[derive(Clone)]
pub struct Zones<'a> {
    count: &'a Count<'a>,
    pub label: &'a str,
    tallies: BTreeMap<Zone<'a>, Tally>,
    /// Those in which a replica is down.
    pub disrupted: BTreeSet<Zone<'a>>,
}

impl<'a> Zone<'a> {
    pub fn value(self) -> Option<&'a str> {
        match self {
            Self::Value(value) => Some(value),
            Self::Node(_) | Self::Missing => None,
        }
    }
}

impl Tally {
    pub fn take_down(&mut self, replicas: i64) {
        self.up -= replicas;
        self.down += replicas;
    }
}

impl<'a> Zones<'a> {
    pub fn of(count: &'a Count<'a>, label: &'a str) -> Self {
        let mut zones = Self {
            count,
            label,
            tallies: BTreeMap::new(),
            disrupted: BTreeSet::new(),
        };
        for node in count.up.iter().filter_map(|replica| replica.node()) {
            zones.tallies.entry(zones.zone_of(node)).or_default().up += 1;
        }
        for gap in &count.gaps {
            for zone in zones.zones_down_with(gap) {
                zones.tallies.entry(zone).or_default().down += 1;
            }
        }
        let disrupted = zones.tallies.iter().filter(|(_, tally)| tally.down > 0);
        zones.disrupted = disrupted.map(|(zone, _)| *zone).collect();
        zones
    }

    /// As if that many replicas on this node went down. A negative number brings them back.
    pub fn take_down(&mut self, node: &'a str, replicas: i64) {
        let zone = self.zone_of(node);
        let tally = self.tallies.entry(zone).or_default();
        tally.take_down(replicas);
        if tally.down > 0 {
            self.disrupted.insert(zone);
        } else {
            self.disrupted.remove(&zone);
        }
    }

    pub fn zone_of(&self, node: &'a str) -> Zone<'a> {
        self.current_value(node)
            .map_or(Zone::Node(node), Zone::Value)
    }

    /// A reserved node stays in its zone. If its label has changed, nobody knows which is true, so it is down in both.
    pub fn zones_down_with(&self, gap: &Gap<'a>) -> Vec<Zone<'a>> {
        if matches!(gap.cause, Cause::BelowFloor(_)) {
            return vec![Zone::Missing];
        }
        let reservation = gap.reservation();
        let recorded = reservation.and_then(|reservation| reservation.node.zones.get(self.label));
        let current = gap.node().and_then(|node| self.current_value(node));
        let mut zones = Vec::from_iter(
            recorded
                .map(String::as_str)
                .into_iter()
                .chain(current)
                .map(Zone::Value),
        );
        zones.dedup();
        if zones.is_empty() {
            zones.extend(
                reservation
                    .map(|reservation| reservation.name.as_str())
                    .or(gap.node())
                    .map(Zone::Node),
            );
        }
        zones
    }

    pub fn tally(&self, zone: Zone<'a>) -> Tally {
        self.tallies.get(&zone).copied().unwrap_or_default()
    }

    pub fn all(&self) -> impl Iterator<Item = (Zone<'a>, Tally)> {
        self.tallies.iter().map(|(zone, tally)| (*zone, *tally))
    }

    /// Whether there are nodes, and none of them has the label.
    pub fn is_label_unknown(&self) -> bool {
        let has = |kind: fn(&Zone) -> bool| self.tallies.keys().any(kind);
        has(|zone| matches!(zone, Zone::Node(_))) && !has(|zone| matches!(zone, Zone::Value(_)))
    }

    fn current_value(&self, node: &str) -> Option<&'a str> {
        self.count
            .cluster
            .node(node)?
            .metadata
            .labels
            .get(self.label)
    }
}

impl fmt::Display for Zone<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Value(value) => out.write_str(value),
            Self::Node(node) => write!(out, "{node} (no label)"),
            Self::Missing => out.write_str("that of the missing nodes"),
        }
    }
}
