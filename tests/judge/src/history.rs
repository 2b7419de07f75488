//! What the judge remembers.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use serde_json::Value;

use crate::json::{
    Json, annotation, daemonset_of, has_taint, is_guard_pod, is_healthy, reserved_uids,
};

pub const REMOVAL_TAINTS: [&str; 2] = ["karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler"];

#[derive(Default)]
pub struct History {
    pub now: Duration,
    /// Whether the ConfigMap was deleted while no replica may have been left to remember it.
    pub may_forget: bool,
    pub nodes: Versions,
    pub pdbs: Versions,
    pub daemonsets: Versions,
    /// The bound pods of DaemonSets, deleted ones too. All below is by uid.
    pub pods: BTreeMap<String, Pod>,
    pub lives: BTreeMap<String, Life>,
    pub asked: BTreeMap<String, Asked>,
    pub away: BTreeMap<String, Away>,
    pub reserved: BTreeSet<String>,
    /// When each node first had a guard pod, since its last drain.
    pub guarded_since: BTreeMap<String, Duration>,
    /// The pods and nodes whose disruption was held to a limit.
    pub paced: BTreeSet<String>,
}

/// By name, each with the time of its deletion once it is deleted.
pub type Objects = BTreeMap<String, (Arc<Value>, Option<Duration>)>;

/// Each state that the objects of one kind have had, and from when.
#[derive(Default)]
pub struct Versions(Vec<(Duration, Objects)>);

pub struct Pod {
    pub object: Arc<Value>,
    /// The uid of the node that it was bound to.
    pub node: String,
    pub bound_at: Duration,
    pub is_deleted: bool,
    /// From when to when it was healthy.
    pub healthy: Vec<(Duration, Duration)>,
}

/// Of one node.
pub struct Life {
    pub object: Arc<Value>,
    pub joined_at: Duration,
    /// When it was last cordoned or tainted for removal.
    pub left_service_at: Duration,
    pub deleted_at: Option<Duration>,
}

#[derive(Clone, Copy)]
pub struct Asked {
    pub at: Duration,
    pub view_from: Duration,
}

/// A node whose drain was admitted, and that is not back.
pub struct Away {
    pub since: Duration,
    pub is_drained: bool,
    /// It was deleted with no drain, so it is up in a view that still has it.
    pub is_lost: bool,
}

impl Versions {
    /// Those that were current at any time from then on, the newest first.
    pub fn since(&self, moment: Duration) -> impl Iterator<Item = &Objects> + Clone {
        let newer = self.0.iter().filter(|(from, _)| *from > moment).count();
        self.0
            .iter()
            .rev()
            .take(newer + 1)
            .map(|(_, objects)| objects)
    }

    fn get(&self, name: &str) -> Option<&Arc<Value>> {
        let (object, deleted_at) = self.0.last()?.1.get(name)?;
        deleted_at.is_none().then_some(object)
    }

    fn put(&mut self, object: &Arc<Value>, now: Duration, is_deleted: bool) {
        let is_the_same = |old: &Arc<Value>| {
            old.uid() == object.uid()
                && old["spec"] == object["spec"]
                && old["metadata"]["labels"] == object["metadata"]["labels"]
                && annotation(old, "nudged-at").is_some()
                    == annotation(object, "nudged-at").is_some()
                && [
                    "guard-drains",
                    "one-at-a-time",
                    "limit-per",
                    "min-replicas",
                    "ignore-until",
                ]
                .iter()
                .all(|name| annotation(old, name) == annotation(object, name))
        };
        if is_deleted || !self.get(object.name()).is_some_and(is_the_same) {
            let mut objects = self
                .0
                .last()
                .map(|(_, objects)| objects.clone())
                .unwrap_or_default();
            objects.insert(
                object.name().into(),
                (object.clone(), is_deleted.then_some(now)),
            );
            self.0.push((now, objects));
        }
    }
}

impl Pod {
    fn set_healthy(&mut self, is_healthy: bool, now: Duration) {
        match self
            .healthy
            .last_mut()
            .filter(|(_, until)| *until == Duration::MAX)
        {
            Some((_, until)) if !is_healthy => *until = now,
            None if is_healthy => self.healthy.push((now, Duration::MAX)),
            _ => {}
        }
    }
}

pub fn is_set_aside(node: &Value) -> bool {
    annotation(node, "ignore-until") == Some(crate::FAR_FUTURE)
}

fn is_in_service(node: &Value) -> bool {
    node["spec"]["unschedulable"] != true && !has_taint(node, &REMOVAL_TAINTS)
}

impl History {
    pub fn store(&mut self, object: &Arc<Value>) {
        let now = self.now;
        match object["kind"].text() {
            "Pod" => self.store_pod(object),
            "PodDisruptionBudget" => self.pdbs.put(object, now, false),
            "DaemonSet" => self.daemonsets.put(object, now, false),
            "Node" => {
                self.nodes.put(object, now, false);
                let life = self
                    .lives
                    .entry(object.uid().into())
                    .or_insert_with(|| Life {
                        object: object.clone(),
                        joined_at: now,
                        left_service_at: now,
                        deleted_at: None,
                    });
                if is_in_service(&life.object) && !is_in_service(object) {
                    life.left_service_at = now;
                }
                (life.object, life.deleted_at) = (object.clone(), None);
            }
            _ => {}
        }
    }

    fn store_pod(&mut self, object: &Arc<Value>) {
        let node = self
            .nodes
            .get(object["spec"]["nodeName"].text())
            .map(|node| node.uid());
        if is_guard_pod(object) {
            let is_at_home = annotation(object, "node") == object["spec"]["nodeName"].as_str();
            if let Some(node) = node.filter(|_| is_at_home) {
                self.guarded_since.entry(node.into()).or_insert(self.now);
            }
            return;
        }
        if let Some(node) = node.filter(|_| daemonset_of(object).is_some()) {
            self.pods.entry(object.uid().into()).or_insert_with(|| Pod {
                object: object.clone(),
                node: node.into(),
                bound_at: self.now,
                is_deleted: false,
                healthy: Vec::new(),
            });
        }
        if let Some(pod) = self.pods.get_mut(object.uid()) {
            pod.set_healthy(is_healthy(object), self.now);
        }
    }

    pub fn delete(&mut self, object: &Arc<Value>) {
        let now = self.now;
        match object["kind"].text() {
            "PodDisruptionBudget" => self.pdbs.put(object, now, true),
            "DaemonSet" => self.daemonsets.put(object, now, true),
            "Node" => {
                self.nodes.put(object, now, true);
                self.lives
                    .entry(object.uid().into())
                    .and_modify(|life| life.deleted_at = Some(now));
            }
            _ => {
                if let Some(pod) = self.pods.get_mut(object.uid()) {
                    pod.set_healthy(false, now);
                    pod.is_deleted = true;
                }
            }
        }
    }

    /// Whether a guard pod was there for its drain to find.
    pub fn was_guarded(&self, node: &str) -> bool {
        self.guarded_since
            .get(node)
            .zip(self.lives.get(node))
            .is_some_and(|(since, life)| *since < life.left_service_at)
    }

    pub fn leave(&mut self, node: &str) -> &mut Away {
        self.away.entry(node.into()).or_insert(Away {
            since: self.now,
            is_drained: false,
            is_lost: false,
        })
    }

    pub fn lose(&mut self, node: &str) {
        let Some(life) = self.lives.get_mut(node) else {
            return;
        };
        if is_in_service(&life.object) {
            life.left_service_at = self.now;
        }
        if self.guarded_since.contains_key(node) {
            let is_lost = !self.away.contains_key(node);
            let away = self.leave(node);
            (away.is_drained, away.is_lost) = (true, is_lost);
        }
    }

    /// Nothing but a reservation shows that a node is away once it is in service again, or deleted.
    pub fn forget_what_left_no_trace(&mut self, listed: &BTreeSet<String>) {
        self.away.retain(|uid, _| {
            let shows = |life: &Life| life.deleted_at.is_none() && !is_in_service(&life.object);
            listed.contains(uid) || self.lives.get(uid).is_some_and(shows)
        });
    }

    /// The cluster has forgotten what came after the backup, so the judge does too.
    pub fn restore(&mut self, backup_time: Duration, objects: &[Arc<Value>]) {
        let earlier = std::mem::take(self);
        self.away = earlier.away;
        self.away.retain(|_, away| away.since < backup_time);
        let (nodes, others): (Vec<_>, Vec<_>) =
            objects.iter().partition(|object| object["kind"] == "Node");
        for object in nodes.into_iter().chain(others) {
            self.store(object);
            if object["kind"] == "ConfigMap" {
                self.reserved.extend(reserved_uids(object));
            }
        }
        for (uid, life) in &mut self.lives {
            life.joined_at = earlier
                .lives
                .get(uid)
                .map_or(life.joined_at, |life| life.joined_at);
        }
        (self.now, self.may_forget) = (earlier.now, earlier.may_forget);
    }

    pub fn name_of<'a>(&'a self, uid: &'a str) -> &'a str {
        match (self.lives.get(uid), self.pods.get(uid)) {
            (Some(life), _) => life.object.name(),
            (_, Some(pod)) => pod.object.name(),
            _ => uid,
        }
    }
}
