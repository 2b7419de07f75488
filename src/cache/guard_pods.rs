//! The guard pods that exist. There is one for each node, so little is kept of it.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::{
    collections::HashMap,
    k8s::{
        client::watcher::Event,
        objects::{Nodes, Pod, Resource},
    },
    names,
};

/// The longest name of a pod.
const NAME_LENGTH: usize = 253;
const SPARE_SUFFIX: &str = ".spare";
/// For a drain that has listed a pod on the wrong node to get round to evicting it.
const MEMORY_OF_A_STRAY: SignedDuration = SignedDuration::from_mins(1);

/// Each has one name on each node, so no node gets more than these two.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Slot {
    Main,
    /// It holds the node while the main pod cannot.
    Spare,
}

impl Slot {
    pub const BOTH: [Self; 2] = [Self::Main, Self::Spare];

    pub fn pod_name(self, node: &str) -> String {
        let suffix = if self == Self::Spare {
            SPARE_SUFFIX
        } else {
            ""
        };
        let name = format!("{}-{node}{suffix}", names::GUARD);
        if name.len() <= NAME_LENGTH {
            return name;
        }
        let start: String = name.chars().take(NAME_LENGTH - 17).collect();
        let digest = aws_lc_rs::digest::digest(
            &aws_lc_rs::digest::SHA256,
            format!("{node}{suffix}").as_bytes(),
        );
        let end: String = digest
            .as_ref()
            .iter()
            .take(8)
            .map(|byte| format!("{byte:02x}"))
            .collect();
        format!("{}-{end}", start.trim_end_matches('.'))
    }
}

/// The node that a guard pod of this name is for, whether or not that pod exists.
pub fn node_named_by<'a>(pod: &'a str, nodes: &'a Nodes) -> Option<&'a str> {
    let rest = pod.strip_prefix(names::GUARD)?.strip_prefix('-')?;
    if nodes.contains_key(rest) {
        return Some(rest);
    }
    let may_be_shortened = pod.len() >= NAME_LENGTH - 1;
    if may_be_shortened {
        let is_its = |node: &&String| Slot::BOTH.iter().any(|slot| slot.pod_name(node) == pod);
        if let Some(node) = nodes.keys().find(is_its) {
            return Some(node);
        }
    }
    Some(rest.strip_suffix(SPARE_SUFFIX).unwrap_or(rest))
}

#[derive(Clone, Debug)]
pub struct GuardPod {
    pub uid: Box<str>,
    pub phase: Phase,
    /// Whether a kubelet has written its status.
    pub is_reported: bool,
    /// By our own clock.
    pub first_seen: Timestamp,
    /// When its node had settled, if it was made to prove that node back.
    pub settled_at: Option<Timestamp>,
    /// Of the template that it was made from.
    pub generation: Option<i64>,
    pub has_daemonset_owner: bool,
    pub node_uid: Option<Box<str>>,
    /// The uid of the ConfigMap that held the reservations when it was made.
    pub config_map: Option<Box<str>>,
    /// Whether it stays Pending if its kubelet has no room for it.
    pub holds_removal: bool,
    /// Whether it tells autoscalers to leave its node alone.
    pub has_hints: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// It has been made, and not yet aimed at its node.
    Gated,
    Unbound,
    /// The scheduler has found no room for it on its node.
    Unplaced,
    /// The scheduler has put it on another node.
    Stray,
    Starting,
    Running,
    /// It takes nothing from its node. Drains still evict it, but autoscalers ignore it.
    Finished,
}

impl GuardPod {
    /// With its node and slot, if this pod in our own namespace is a guard pod.
    fn of(pod: &Pod, now: Timestamp) -> Option<(&str, Slot, Self)> {
        let Pod { metadata, spec, .. } = pod;
        let node = metadata
            .annotations
            .node
            .as_deref()
            .or(spec.node_name.as_deref())?;
        let slot = Slot::BOTH
            .into_iter()
            .find(|slot| slot.pod_name(node) == pod.name())?;
        let phase = match spec.node_name.as_deref() {
            None if spec.is_gated() => Phase::Gated,
            None if pod.is_unschedulable() => Phase::Unplaced,
            None => Phase::Unbound,
            Some(bound) if bound != node => Phase::Stray,
            Some(_) if pod.is_finished() => Phase::Finished,
            Some(_) if pod.is_pending() => Phase::Starting,
            Some(_) => Phase::Running,
        };
        let mut owners = metadata.owner_references.iter();
        let guard_pod = Self {
            uid: metadata.uid.as_str().into(),
            phase,
            is_reported: phase == Phase::Running || pod.start_time().is_some(),
            first_seen: now,
            settled_at: metadata
                .annotations
                .settled_at
                .as_deref()
                .and_then(|time| time.parse().ok()),
            generation: metadata
                .labels
                .get(names::GENERATION_LABEL)
                .and_then(|text| text.parse().ok()),
            has_daemonset_owner: owners.any(|owner| Resource::DAEMONSETS.is_kind_of(owner)),
            node_uid: metadata.annotations.node_uid.clone(),
            config_map: metadata.annotations.config_map.clone(),
            holds_removal: metadata.labels.get(names::HOLDS_REMOVAL_LABEL).is_some(),
            has_hints: metadata.annotations.do_not_disrupt.is_some(),
        };
        Some((node, slot, guard_pod))
    }

    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Starting | Phase::Running)
    }

    pub fn holds_its_node(&self) -> bool {
        self.is_live() || self.phase == Phase::Finished
    }
}

#[derive(Default)]
pub struct GuardPods {
    main: HashMap<Box<str>, GuardPod>,
    spare: HashMap<Box<str>, GuardPod>,
    /// By the pod's name, when the last one that was on another node was deleted.
    deleted_strays: HashMap<String, Timestamp>,
}

impl GuardPods {
    pub fn get(&self, node: &str, slot: Slot) -> Option<&GuardPod> {
        match slot {
            Slot::Main => self.main.get(node),
            Slot::Spare => self.spare.get(node),
        }
    }

    /// The name of a pod that holds the node.
    pub fn holder(&self, node: &str) -> Option<String> {
        let holds = |slot: &Slot| self.get(node, *slot).is_some_and(GuardPod::holds_its_node);
        Some(Slot::BOTH.into_iter().find(holds)?.pod_name(node))
    }

    pub fn on(&self, node: &str) -> impl Iterator<Item = &GuardPod> {
        Slot::BOTH
            .into_iter()
            .filter_map(move |slot| self.get(node, slot))
    }

    pub fn all(&self) -> impl Iterator<Item = (&str, Slot, &GuardPod)> {
        let main = self
            .main
            .iter()
            .map(|(node, pod)| (&**node, Slot::Main, pod));
        main.chain(
            self.spare
                .iter()
                .map(|(node, pod)| (&**node, Slot::Spare, pod)),
        )
    }

    pub fn hold(&self, node: &str) -> bool {
        self.on(node).any(GuardPod::holds_its_node)
    }

    pub fn has_live_one(&self, node: &str) -> bool {
        self.on(node).any(GuardPod::is_live)
    }

    /// Whether a drain of another node may have listed a pod of this name.
    pub fn has_strayed(&self, node: &str, pod: &str, now: Timestamp) -> bool {
        let is_stray = |slot: Slot| {
            self.get(node, slot)
                .is_some_and(|found| found.phase == Phase::Stray)
                && slot.pod_name(node) == pod
        };
        let deleted = self.deleted_strays.get(pod);
        Slot::BOTH.into_iter().any(is_stray)
            || deleted.is_some_and(|at| now.duration_since(*at) < MEMORY_OF_A_STRAY)
    }

    /// Returns whether anything has changed.
    pub fn apply(&mut self, event: &Event<Pod>, own_namespace: &str, now: Timestamp) -> bool {
        match event {
            Event::Init => (self.main, self.spare) = Default::default(),
            Event::Apply(pod) | Event::Delete(pod) if pod.metadata.namespace == own_namespace => {
                let Some((node, slot, mut pod)) = GuardPod::of(pod, now) else {
                    return false;
                };
                let pods = match slot {
                    Slot::Main => &mut self.main,
                    Slot::Spare => &mut self.spare,
                };
                if let Some(earlier) = pods.remove(node).filter(|earlier| earlier.uid == pod.uid) {
                    pod.first_seen = earlier.first_seen;
                }
                if matches!(event, Event::Apply(_)) {
                    pods.insert(node.into(), pod);
                } else if pod.phase == Phase::Stray {
                    self.deleted_strays
                        .retain(|_, at| now.duration_since(*at) < MEMORY_OF_A_STRAY);
                    self.deleted_strays.insert(slot.pod_name(node), now);
                }
                return true;
            }
            _ => {}
        }
        false
    }
}

#[test]
fn every_node_gets_distinct_valid_pod_names_that_lead_back_to_it() {
    let long = |last: &str| format!("{}{last}", "x.".repeat(126));
    let nodes = Nodes::from(
        ["a".into(), "a.b".into(), long("a"), long("b")].map(|name| (name, Default::default())),
    );
    for node in nodes.keys() {
        for name in Slot::BOTH.map(|slot| slot.pod_name(node)) {
            assert!(name.len() <= NAME_LENGTH && !name.contains(".-"));
            assert_eq!(node_named_by(&name, &nodes), Some(node.as_str()));
        }
    }
}
