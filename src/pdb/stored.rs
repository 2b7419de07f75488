//! The reservations as the ConfigMap holds them. Every later release must read each of these formats.

use std::{borrow::Cow, collections::BTreeMap};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    node_state::NodeState,
    reservations::{
        GuardedPdb, LeavingPod, NodeAtReservation, Reservation, Reservations, Sizes, Wait,
    },
};
use crate::{k8s::objects::ConfigMap, names};

pub const KEY: &str = "reservations";
const KIB: usize = 1024;
/// The most by which a node's entry grows before it ends, and a PDB's.
const ROOM_FOR_A_NODE: usize = 96;
const ROOM_FOR_A_PDB: usize = 224;

/// Why something is stored. A ConfigMap holds 1,024 KiB, and each kind leaves room for those that matter more.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Claim {
    Wait,
    Place,
    /// For a node that goes without waiting.
    WayPast,
    /// Entries change their state or end, for which each has kept room.
    Release,
}

#[derive(Deserialize)]
struct Version {
    version: u32,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Format3<'a> {
    version: u32,
    nodes: BTreeMap<String, InGroup>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    waiting: Vec<(Cause<'a>, Vec<WaitingNodes<'a>>)>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pods: BTreeMap<String, LeavingPod>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pdbs: BTreeMap<String, GuardedPdb>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    sizes: Sizes,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    groups: Vec<Group>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pools: Vec<String>,
}

#[derive(Deserialize, Serialize)]
struct InGroup {
    #[serde(flatten)]
    entry: Reservation,
    /// An index into `groups`.
    group: usize,
}

/// What nodes had in common when they were reserved.
#[derive(Clone, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
struct Group {
    /// Each has an index into `pools`.
    sizes: Vec<(usize, i64)>,
    zones: BTreeMap<String, String>,
}

/// What waits have in common. There can be thousands, and each admission's write carries them all.
#[derive(Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "camelCase")]
struct Cause<'a> {
    pdb: Cow<'a, str>,
    is_for_turn: bool,
    for_pod: Option<Cow<'a, str>>,
    is_in_service: bool,
}

/// A `since` and an `asked_at`, and the names of the nodes whose waits have both.
type WaitingNodes<'a> = ((Timestamp, Timestamp), Vec<Cow<'a, str>>);

/// Format 1 lacks the fields that have a default.
#[derive(Deserialize)]
struct Format2 {
    nodes: BTreeMap<String, ByName<Reservation>>,
    #[serde(default)]
    waits: BTreeMap<String, ByName<Wait>>,
    #[serde(default)]
    pods: BTreeMap<String, Timestamp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ByName<Entry> {
    #[serde(flatten)]
    entry: Entry,
    uid: String,
    deleted_at: Option<Timestamp>,
    #[serde(default)]
    counts: BTreeMap<String, i64>,
    #[serde(default)]
    zones: BTreeMap<String, String>,
}

/// Gives each distinct value an index.
struct Table<T>(BTreeMap<T, usize>);

/// Otherwise the ConfigMap is as the install has made it.
pub fn is_in(config_map: &ConfigMap) -> bool {
    config_map.data.contains_key(KEY)
}

impl Reservations {
    /// The `Err` says in words why they cannot be read.
    pub fn read(stored: &ConfigMap) -> Result<Self, String> {
        let Some(text) = stored.data.get(KEY) else {
            return Ok(Self::default());
        };
        let read = match serde_json::from_str(text) {
            Ok(Version { version: 1 | 2 }) => serde_json::from_str(text).ok().map(Format2::open),
            Ok(Version { version: 3 }) => serde_json::from_str(text).ok().and_then(Format3::open),
            _ => None,
        };
        read.ok_or_else(|| {
            format!(
                "the key {KEY} of the ConfigMap {}/{} is not in format 1, 2 or 3",
                stored.metadata.namespace,
                names::GUARD
            )
        })
    }

    /// The `Err` says in words that they do not fit.
    pub fn to_text(&self, claim: Claim) -> Result<String, String> {
        let text = serde_json::to_string(&Format3::of(self)).map_err(|error| error.to_string())?;
        let limit = match claim {
            Claim::Wait => 700 * KIB,
            Claim::Place => 900 * KIB,
            Claim::WayPast => 1000 * KIB,
            Claim::Release => usize::MAX,
        };
        if text.len() + ROOM_FOR_A_NODE * self.nodes.len() + ROOM_FOR_A_PDB * self.pdbs.len()
            <= limit
        {
            Ok(text)
        } else if claim != Claim::Wait && !self.waits.is_empty() {
            Self {
                waits: BTreeMap::new(),
                ..self.clone()
            }
            .to_text(claim)
        } else {
            Err(format!(
                "its ConfigMap is full: {} nodes are reserved, and {} pods are leaving",
                self.nodes.len(),
                self.pods.len()
            ))
        }
    }
}

impl<T: Ord> Table<T> {
    fn index_of(&mut self, value: T) -> usize {
        let next = self.0.len();
        *self.0.entry(value).or_insert(next)
    }

    fn into_values(self) -> impl Iterator<Item = T> {
        BTreeMap::from_iter(self.0.into_iter().map(|(value, index)| (index, value))).into_values()
    }
}

impl<'a> Format3<'a> {
    fn of(reservations: &'a Reservations) -> Self {
        let (mut groups, mut pools) = (Table(BTreeMap::new()), Table(BTreeMap::new()));
        let mut group_of = |node: &NodeAtReservation| {
            let sizes = node
                .sizes
                .iter()
                .map(|(pool, size)| (pools.index_of(pool.clone()), *size));
            groups.index_of(Group {
                sizes: sizes.collect(),
                zones: node.zones.clone(),
            })
        };
        let nodes = reservations.nodes.iter().map(|(uid, entry)| {
            (
                uid.clone(),
                InGroup {
                    group: group_of(&entry.node),
                    entry: entry.clone(),
                },
            )
        });
        let nodes = nodes.collect();
        let mut waiting = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for (node, wait) in &reservations.waits {
            let cause = Cause {
                pdb: (&wait.pdb).into(),
                is_for_turn: wait.is_for_turn,
                for_pod: wait.for_pod.as_ref().map(Cow::from),
                is_in_service: wait.is_in_service,
            };
            let by_time = waiting.entry(cause).or_default();
            by_time
                .entry((wait.since, wait.asked_at))
                .or_default()
                .push(node.into());
        }
        Self {
            version: 3,
            nodes,
            waiting: waiting
                .into_iter()
                .map(|(cause, by_time)| (cause, Vec::from_iter(by_time)))
                .collect(),
            sizes: reservations.sizes.clone(),
            pods: reservations.pods.clone(),
            pdbs: reservations.pdbs.clone(),
            groups: groups.into_values().collect(),
            pools: pools.into_values().collect(),
        }
    }

    /// `None` if an index leads nowhere.
    fn open(self) -> Option<Reservations> {
        let node_in = |group: usize| {
            let Group { sizes, zones } = self.groups.get(group)?;
            let sizes = sizes
                .iter()
                .map(|(pool, size)| Some((self.pools.get(*pool)?.clone(), *size)));
            Some(NodeAtReservation {
                sizes: sizes.collect::<Option<_>>()?,
                zones: zones.clone(),
            })
        };
        let mut opened = Reservations {
            pods: self.pods,
            pdbs: self.pdbs,
            sizes: self.sizes,
            ..Reservations::default()
        };
        for (uid, InGroup { entry, group }) in self.nodes {
            opened.nodes.insert(
                uid,
                Reservation {
                    node: node_in(group)?,
                    ..entry
                },
            );
        }
        for (cause, by_time) in self.waiting {
            for ((since, asked_at), nodes) in by_time {
                let wait = Wait {
                    since,
                    asked_at,
                    pdb: cause.pdb.to_string(),
                    is_for_turn: cause.is_for_turn,
                    for_pod: cause.for_pod.as_deref().map(String::from),
                    is_in_service: cause.is_in_service,
                };
                opened
                    .waits
                    .extend(nodes.into_iter().map(|node| (node.into(), wait.clone())));
            }
        }
        Some(opened)
    }
}

impl Format2 {
    fn open(self) -> Reservations {
        let mut opened = Reservations::default();
        for (
            name,
            ByName {
                entry,
                uid,
                deleted_at,
                counts: sizes,
                zones,
            },
        ) in self.nodes
        {
            let state = deleted_at.map_or(NodeState::Leaving, |since| {
                NodeState::AwaitingReplacement { since }
            });
            opened.nodes.insert(
                uid,
                Reservation {
                    name,
                    state,
                    node: NodeAtReservation { sizes, zones },
                    ..entry
                },
            );
        }
        for (name, ByName { entry, counts, .. }) in self.waits {
            opened.waits.insert(name, entry);
            for (pool, size_then) in counts {
                let size = opened.sizes.entry(pool).or_insert(size_then);
                *size = size_then.min(*size);
            }
        }
        opened
            .pods
            .extend(self.pods.into_iter().map(|(pod, since)| {
                (
                    pod,
                    LeavingPod {
                        uid: String::new(),
                        since,
                    },
                )
            }));
        opened
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn read(text: &str) -> Result<Reservations, String> {
        Reservations::read(&ConfigMap {
            data: [(KEY.into(), text.into())].into(),
            ..ConfigMap::default()
        })
    }

    fn written_back(stored: &Value) -> Value {
        let text = read(&stored.to_string()).unwrap().to_text(Claim::Place);
        serde_json::from_str(&text.unwrap()).unwrap()
    }

    fn at(second: u8) -> String {
        format!("2026-01-01T00:00:0{second}Z")
    }

    fn migrated_from_format_2() -> Value {
        json!({
            "version": 3,
            "nodes": {"u": {
                "name": "a", "since": at(0), "admittedAt": at(5), "bootId": "b", "turnBegan": at(2), "group": 0,
                "state": {"awaitingReplacement": {"since": at(9)}},
            }},
            "waiting": [[
                {"pdb": "n/d", "isForTurn": true, "forPod": null, "isInService": false},
                [[[at(1), at(6)], ["b"]]],
            ]],
            "pods": {"n/p": {"uid": "", "since": at(7)}},
            "groups": [{"sizes": [[0, 3]], "zones": {"zone": "z"}}],
            "pools": ["n/d"],
            "sizes": {"n/d": 4},
        })
    }

    #[test]
    fn format_1_opens_whole() {
        let stored = json!({"version": 1, "nodes": {"a": {"uid": "u", "since": at(0), "admittedAt": at(5)}}});
        let node = json!({"name": "a", "since": at(0), "admittedAt": at(5), "group": 0});
        assert_eq!(
            written_back(&stored),
            json!({"version": 3, "nodes": {"u": node}, "groups": [{"sizes": [], "zones": {}}]})
        );
    }

    #[test]
    fn format_2_opens_whole() {
        let stored = json!({
            "version": 2,
            "nodes": {"a": {
                "uid": "u", "since": at(0), "admittedAt": at(5), "bootId": "b", "deletedAt": at(9), "counts": {"n/d": 3},
                "zones": {"zone": "z"}, "turnBegan": at(2),
            }},
            "pods": {"n/p": at(7)},
            "waits": {"b": {"uid": "v", "since": at(1), "askedAt": at(6), "pdb": "n/d", "isForTurn": true, "counts": {"n/d": 4}}},
        });
        assert_eq!(written_back(&stored), migrated_from_format_2());
    }

    #[test]
    fn format_3_opens_whole_and_nothing_else_does() {
        let mut stored = migrated_from_format_2();
        stored["pdbs"] = json!({"n/d": {"daemonSets": ["d"], "missingSince": at(8)}});
        for state in [
            json!({"returning": {"since": at(3), "hasRebooted": true}}),
            json!({"settled": {"since": at(4)}}),
        ] {
            stored["nodes"]["u"]["state"] = state;
            assert_eq!(written_back(&stored), stored);
        }
        for (field, value) in [
            ("version", json!(4)),
            ("groups", json!([])),
            ("pools", json!([])),
            ("nodes", json!(7)),
        ] {
            let mut broken = stored.clone();
            broken[field] = value;
            assert!(
                read(&broken.to_string())
                    .unwrap_err()
                    .contains("not in format 1, 2 or 3"),
                "{field}"
            );
        }
    }

    #[test]
    fn the_waits_of_five_thousand_nodes_fit_and_open_whole() {
        let now: Timestamp = "2026-01-01T00:00:00.123456789Z".parse().unwrap();
        let mut stored = Reservations::default();
        for number in 0..5000 {
            let wait = Wait {
                since: now,
                asked_at: now + std::time::Duration::from_nanos(number),
                pdb: format!("kube-system/agent-{}", number % 3),
                is_for_turn: number % 2 == 0,
                for_pod: (number % 500 == 0).then(|| format!("n/{number}")),
                is_in_service: number % 5 == 0,
            };
            stored.waits.insert(
                format!("ip-10-0-{number}.eu-central-1.compute.internal"),
                wait,
            );
        }
        assert!(read(&stored.to_text(Claim::Wait).unwrap()).unwrap() == stored);
    }

    #[test]
    fn waits_that_were_recorded_together_take_little_more_room_than_their_names() {
        let wait = json!({"since": at(1), "askedAt": at(6), "pdb": "n/d", "isForTurn": false});
        let wait: Wait = from_value(wait).unwrap();
        let stored = Reservations {
            waits: (1000..3000)
                .map(|number| (format!("node-{number}"), wait.clone()))
                .collect(),
            ..Reservations::default()
        };
        let text = stored.to_text(Claim::Wait).unwrap();
        assert!(
            text.len() < 2000 * r#""node-1000","#.len() + 200,
            "{}",
            text.len()
        );
        assert!(read(&text).unwrap() == stored);
    }

    #[test]
    fn long_names_take_room_once_and_the_way_past_and_every_release_fit_when_it_is_full() {
        let now: Timestamp = "2026-01-01T00:00:00.123456789Z".parse().unwrap();
        let reserve = |stored: &mut Reservations, number: usize| {
            let metadata = json!({"name": format!("ip-10-0-{number}.eu-central-1.compute.internal"), "uid": format!("{number:036}")});
            let node = from_value(
                json!({"metadata": metadata, "status": {"nodeInfo": {"bootID": "b".repeat(36)}}}),
            )
            .unwrap();
            let sizes = (0..40)
                .map(|daemonset| (format!("{:063}/{daemonset:0200}", 0), 5000))
                .collect();
            let zones = [("topology.kubernetes.io/zone".into(), "eu-central-1a".into())].into();
            stored.reserve(&node, NodeAtReservation { sizes, zones }, Some(now), now);
        };
        let mut stored = Reservations::default();
        let mut fill = |claim| {
            loop {
                let mut more = stored.clone();
                (0..125).for_each(|_| {
                    let number = more.nodes.len();
                    reserve(&mut more, number);
                });
                if more.to_text(claim).is_err() {
                    return stored.nodes.len();
                }
                stored = more;
            }
        };
        let (places, with_ways_past) = (fill(Claim::Place), fill(Claim::WayPast));
        assert!(
            places > 2000 && with_ways_past >= places + 200,
            "{places}, {with_ways_past}"
        );

        for reservation in stored.nodes.values_mut() {
            reservation.state = NodeState::Returning {
                since: now,
                has_rebooted: false,
            };
        }
        assert!(stored.to_text(Claim::Release).unwrap().len() <= 1024 * KIB);
    }
}
