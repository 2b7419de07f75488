//! Makes the one count from what a PDB covers.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{
    count::{Cause, Count, Gap, Purpose, Replica},
    coverage::{Coverage, Uncounted, Workloads},
    guard_settings, placement,
    pod_group::PodGroup,
    reservations::Reservations,
    scale,
};
use crate::{
    collections::{HashMap, HashSet},
    k8s::objects::{DaemonSet, Node, Nodes, Taint},
};

/// How much a pod does for its node. The best one stands for the node.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Standing {
    Unscheduled,
    Terminating,
    Unhealthy,
    /// Until then.
    Warming(Timestamp),
    Healthy,
}

struct Counter<'a> {
    count: Count<'a>,
    nodes: Option<&'a Nodes>,
    /// The pods that have taken a place beside the reservations.
    let_go: HashSet<&'a str>,
    purpose: Purpose,
    now: Timestamp,
}

impl<'a> Coverage<'a> {
    /// With the reservations that the cluster has.
    pub fn count(
        &self,
        workloads: &Workloads,
        purpose: Purpose,
        now: Timestamp,
    ) -> Result<Count<'a>, Uncounted> {
        self.count_with(self.cluster.reservations(), workloads, purpose, now)
    }

    pub fn count_with(
        &self,
        reservations: &'a Reservations,
        workloads: &Workloads,
        purpose: Purpose,
        now: Timestamp,
    ) -> Result<Count<'a>, Uncounted> {
        let count = Count::of(self, reservations, purpose, now)?;
        Ok(count.with_other_replicas(self.other_replicas(workloads)?))
    }

    /// The same for a decision, but with the other workloads' replicas as the PDB's status has them. So it needs no read.
    pub fn estimate(&self, reservations: &'a Reservations, now: Timestamp) -> Option<Count<'a>> {
        let count = Count::of(self, reservations, Purpose::Decision, now).ok()?;
        let in_status = (self.pdb.status.expected_pods - count.daemonset_nodes()).max(0);
        let other_replicas = self
            .other_replicas(&Workloads::default())
            .unwrap_or(in_status);
        Some(count.with_other_replicas(other_replicas))
    }
}

impl<'a> Count<'a> {
    /// It expects only the DaemonSets' replicas, until [`Self::with_other_replicas`] adds the rest.
    pub fn of(
        coverage: &Coverage<'a>,
        reservations: &'a Reservations,
        purpose: Purpose,
        now: Timestamp,
    ) -> Result<Self, Uncounted> {
        let is_guarded = coverage.is_guarded();
        let reservations = if is_guarded {
            reservations
        } else {
            Reservations::NONE
        };
        let mut counter = Counter {
            count: Self {
                cluster: coverage.cluster,
                pdb: coverage.pdb,
                is_guarded,
                reservations,
                expected: 0,
                other_replicas: 0,
                sizes: Vec::new(),
                up: Vec::new(),
                left_behind: 0,
                gaps: Vec::new(),
                second_pods: Vec::new(),
                evicted: coverage.evicted(now),
                improves_at: None,
            },
            nodes: coverage.cluster.nodes(),
            let_go: match purpose {
                Purpose::Decision => let_go(coverage, reservations),
                Purpose::Status => HashSet::default(),
            },
            purpose,
            now,
        };
        for pods in &coverage.daemonsets {
            let daemonset = pods
                .daemonset
                .ok_or_else(|| Uncounted::UnknownDaemonSet(pods.owner.clone()))?;
            counter.add_daemonset(daemonset, &pods.groups);
        }
        for replica in replicas(&coverage.other_groups()) {
            counter.add_replica(None, replica);
        }
        Ok(counter.count)
    }
}

fn let_go<'a>(coverage: &Coverage, reservations: &'a Reservations) -> HashSet<&'a str> {
    let mut names = HashSet::default();
    for (key, at) in &reservations.pods {
        // An entry says nothing about a later pod of the same name.
        if let Some((namespace, name)) = key.split_once('/')
            && namespace == coverage.pdb.metadata.namespace
            && coverage.pod(name).is_some_and(|pod| pod.created <= *at)
        {
            names.insert(name);
        }
    }
    names
}

fn replicas<'a>(groups: &[&'a PodGroup]) -> impl Iterator<Item = Replica<'a>> {
    groups.iter().flat_map(|group| {
        group
            .pods()
            .iter()
            .map(|(name, pod)| Replica { name, pod, group })
    })
}

impl<'a> Counter<'a> {
    fn add_daemonset(&mut self, daemonset: &'a DaemonSet, groups: &[&'a PodGroup]) {
        let expected_before = self.count.expected;
        let mut best_pods = self.best_pod_by_node(daemonset, groups);
        // The DaemonSet's status drops a node only at its next pod event.
        let mut lingering_in_status = 0;

        for (name, node) in self.nodes.into_iter().flatten() {
            let best = best_pods.remove(name.as_str());
            let has_bound_pod = best.is_some_and(|replica| replica.pod.is_bound);
            if !has_bound_pod && !self.counts_without_a_pod(daemonset, node) {
                lingering_in_status += i64::from(best.is_some());
                continue;
            }
            self.count.expected += 1;
            match best {
                Some(replica) => self.add_replica(Some(daemonset), replica),
                None if self.is_reserved(name) => {
                    self.add_gap(Some(daemonset), Cause::Reserved(name))
                }
                None => self.add_gap(Some(daemonset), Cause::NoPod(name)),
            }
        }

        let mut down_with_deleted_nodes = Vec::new();
        for replica in best_pods.into_values() {
            if self.nodes.is_none() {
                self.count.expected += 1;
                self.add_replica(Some(daemonset), replica);
                continue;
            }
            lingering_in_status += 1;
            match self.standing(Some(daemonset), replica) {
                Standing::Healthy | Standing::Warming(_) => self.count.left_behind += 1,
                Standing::Unscheduled => {}
                // The guard knows by its reservations whether a deleted node still takes a place.
                _ if self.count.is_guarded => {}
                _ => down_with_deleted_nodes.push(replica),
            }
        }

        let present = self.count.expected - expected_before;
        let nodes = present + self.add_unreplaced_nodes(daemonset, present);
        self.count.sizes.push((daemonset, nodes));
        if self.count.pdb.needs_scale() {
            self.add_rest_of_scale(daemonset, nodes, lingering_in_status);
        }
        for replica in down_with_deleted_nodes {
            self.count.expected += 1;
            self.add_gap(Some(daemonset), Cause::Unhealthy(replica));
        }
    }

    /// Returns how many reserved nodes are deleted and keep their place. A new node replaces the oldest.
    fn add_unreplaced_nodes(&mut self, daemonset: &'a DaemonSet, present: i64) -> i64 {
        let Some(nodes) = self.nodes else { return 0 };
        let key = daemonset.metadata.key();
        let timeout = guard_settings::replacement_timeout(self.count.pdb);
        let mut deleted = Vec::from_iter(self.count.reservations.nodes.iter().filter(
            |(name, reservation)| {
                nodes
                    .get(*name)
                    .is_none_or(|node| node.metadata.uid != reservation.uid)
            },
        ));
        deleted.sort_by_key(|(_, reservation)| std::cmp::Reverse(reservation.since));

        let mut kept = 0;
        for (name, reservation) in deleted {
            let size_then = reservation.place.counts.get(&key).copied().unwrap_or(0);
            let given_up_at = after(reservation.deleted_at.unwrap_or(self.now), timeout);
            if present + kept < size_then && self.now < given_up_at {
                kept += 1;
                self.count.expected += 1;
                self.add_gap(Some(daemonset), Cause::Replacing(name));
                self.improves_at(given_up_at);
            }
        }
        kept
    }

    fn add_rest_of_scale(
        &mut self,
        daemonset: &'a DaemonSet,
        nodes: i64,
        lingering_in_status: i64,
    ) {
        // Without the nodes, only the status tells how many of these pods are on nodes that are not wanted.
        let misscheduled = match self.nodes {
            Some(_) => 0,
            None => daemonset.status.number_misscheduled,
        };
        let in_status = i64::from(scale::desired(daemonset)) + i64::from(misscheduled);
        let unseen = (in_status - lingering_in_status - nodes).max(0);
        let below_floor = i64::from(scale::floor(daemonset).unwrap_or(0)) - nodes - unseen;
        for (lacking, cause) in [
            (unseen, Cause::Unseen(unseen)),
            (below_floor, Cause::BelowFloor(below_floor)),
        ] {
            if lacking > 0 {
                self.count.expected += lacking;
                self.add_gap(Some(daemonset), cause);
            }
        }
    }

    fn best_pod_by_node(
        &mut self,
        daemonset: &DaemonSet,
        groups: &[&'a PodGroup],
    ) -> HashMap<&'a str, Replica<'a>> {
        let mut best_pods = HashMap::default();
        best_pods.reserve(groups.iter().map(|group| group.pods().len()).sum());
        for replica in replicas(groups) {
            let Some(node) = replica.node() else {
                continue;
            };
            let Some(rival) = best_pods.insert(node, replica) else {
                continue;
            };
            let mut pair = [replica, rival];
            pair.sort_by_key(|replica| {
                (
                    self.standing(Some(daemonset), *replica),
                    replica.pod.created,
                    replica.name,
                )
            });
            let [worse, better] = pair;
            best_pods.insert(node, better);
            if self.standing(Some(daemonset), worse) == Standing::Healthy {
                self.count.second_pods.push(worse);
            }
        }
        best_pods
    }

    fn add_replica(&mut self, daemonset: Option<&'a DaemonSet>, replica: Replica<'a>) {
        let standing = self.standing(daemonset, replica);
        if let Some(node) = replica.node()
            && self.is_reserved(node)
        {
            if standing >= Standing::Warming(Timestamp::MIN)
                && self.stays_up_for_its_drain(daemonset, replica)
            {
                self.count.up.push(replica);
            } else {
                self.add_gap(daemonset, Cause::Reserved(node));
            }
            return;
        }
        match standing {
            Standing::Healthy => self.count.up.push(replica),
            Standing::Warming(until) => {
                self.add_gap(daemonset, Cause::Warming(replica));
                self.improves_at(until);
            }
            _ => self.add_gap(daemonset, Cause::Unhealthy(replica)),
        }
    }

    fn add_gap(&mut self, daemonset: Option<&'a DaemonSet>, cause: Cause<'a>) {
        self.count.gaps.push(Gap { daemonset, cause });
    }

    fn improves_at(&mut self, moment: Timestamp) {
        self.count.improves_at = Some(
            self.count
                .improves_at
                .map_or(moment, |earlier| earlier.min(moment)),
        );
    }

    fn standing(
        &self,
        daemonset: Option<&DaemonSet>,
        Replica { name, pod, .. }: Replica,
    ) -> Standing {
        let is_let_go = self.count.evicted.contains_key(name) || self.let_go.contains(name);
        if pod.is_healthy() && !is_let_go {
            let min_ready_seconds =
                daemonset.map_or(0, |daemonset| daemonset.spec.min_ready_seconds);
            if !self.count.is_guarded || min_ready_seconds == 0 {
                return Standing::Healthy;
            }
            let available_at = after(
                pod.since,
                SignedDuration::from_secs(min_ready_seconds.into()),
            );
            if self.now < available_at {
                Standing::Warming(available_at)
            } else {
                Standing::Healthy
            }
        } else if !pod.is_bound {
            Standing::Unscheduled
        } else if pod.is_terminating {
            Standing::Terminating
        } else {
            Standing::Unhealthy
        }
    }

    fn is_reserved(&self, name: &str) -> bool {
        let Some(reservation) = self.count.reservations.nodes.get(name) else {
            return false;
        };
        let node = self.nodes.and_then(|nodes| nodes.get(name));
        node.is_none_or(|node| node.metadata.uid == reservation.uid)
    }

    fn counts_without_a_pod(&self, daemonset: &DaemonSet, node: &Node) -> bool {
        let belongs_there = || placement::is_wanted_in_service(daemonset.pod_spec(), node);
        match self.count.reservations.of(node) {
            Some(reservation) => {
                reservation
                    .place
                    .counts
                    .contains_key(&daemonset.metadata.key())
                    || belongs_there()
            }
            // Karpenter can evict an unready pod unchecked. Its node must still be reserved, and replaced.
            None if self.count.is_guarded && self.count.cluster.holds_karpenter(node) => {
                belongs_there()
            }
            None => placement::is_wanted(daemonset.pod_spec(), node),
        }
    }

    /// The Eviction API would refuse a reserved node's own drain if the status showed that node's pod as down already.
    fn stays_up_for_its_drain(&self, daemonset: Option<&DaemonSet>, replica: Replica) -> bool {
        if self.purpose != Purpose::Status {
            return false;
        }
        let node = self
            .nodes
            .zip(replica.node())
            .and_then(|(nodes, name)| nodes.get(name));
        let (Some(daemonset), Some(node)) = (daemonset, node) else {
            return true;
        };
        let kubectl_evicts_it = node.spec.unschedulable && replica.group.is_linked();
        let karpenter_evicts_it = node.is_tainted_by_karpenter()
            && !placement::tolerates(daemonset.pod_spec(), &Taint::of_karpenter());
        kubectl_evicts_it || karpenter_evicts_it
    }
}

fn after(moment: Timestamp, duration: SignedDuration) -> Timestamp {
    moment.checked_add(duration).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests;
