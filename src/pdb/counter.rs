//! Makes the one count from what a PDB covers.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{
    count::{Cause, Count, Gap, Purpose, Replica},
    coverage::{Cluster, Coverage, Uncounted, Workloads, count},
    guard_settings,
    node_state::NodeState,
    placement,
    pod_group::PodGroup,
    pools::Pools,
    reservations::{Reservation, Reservations},
    scale,
};
use crate::{
    collections::{HashMap, HashSet},
    k8s::objects::{DaemonSet, Node, Nodes},
    timings::{LONG_UNHEALTHY, STALENESS_BOUND},
};

/// By then a node that has registered again has reported on its pods, or Kubernetes has marked them.
const TIME_TO_REPORT: Duration = Duration::from_mins(3);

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
    /// The reserved nodes that are deleted, the newest first.
    deleted: Vec<&'a Reservation>,
    purpose: Purpose,
    now: Timestamp,
}

impl<'a> Coverage<'a> {
    pub fn count(
        &self,
        workloads: &Workloads,
        purpose: Purpose,
        now: Timestamp,
    ) -> Result<Count<'a>, Uncounted> {
        let count = Count::of(self, self.cluster.reservations(), purpose, now)?;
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
        if !coverage.is_listed {
            return Err(Uncounted::Unlisted);
        }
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
                pools: Vec::new(),
                predecessors: Vec::new(),
                up: Vec::new(),
                left_behind: 0,
                owed_evictions: 0,
                most_cordoned: 0,
                gaps: Vec::new(),
                second_pods: Vec::new(),
                evicted: coverage.evicted(now),
                changes_at: None,
            },
            nodes: coverage.cluster.nodes(),
            deleted: deleted_nodes(coverage.cluster, reservations),
            let_go: match purpose {
                Purpose::Decision => let_go(coverage, reservations),
                Purpose::Status => HashSet::default(),
            },
            purpose,
            now,
        };
        // The disruption controller alone writes the status of a PDB that selects no DaemonSet's pod.
        let has_daemonsets = purpose == Purpose::Decision || coverage.has_daemonset_pods();
        for pods in coverage.daemonsets.iter().filter(|_| has_daemonsets) {
            match pods.daemonset {
                Ok(daemonset) => counter.add_daemonset(daemonset, &pods.groups),
                Err(owner) if replicas(&pods.groups).any(|replica| is_new(replica, now)) => {
                    return Err(Uncounted::UnknownDaemonSet(owner.clone()));
                }
                Err(_) => {}
            }
        }
        for replica in replicas(&coverage.other_groups()) {
            counter.add_replica(None, replica, counter.reservation_under(replica));
        }
        Ok(counter.count)
    }
}

fn deleted_nodes<'a>(
    cluster: &dyn Cluster,
    reservations: &'a Reservations,
) -> Vec<&'a Reservation> {
    let reserved = reservations
        .nodes
        .iter()
        .filter(|_| cluster.nodes().is_some());
    let deleted =
        reserved.filter(|(uid, reservation)| cluster.node_with(&reservation.name, uid).is_none());
    let mut deleted = Vec::from_iter(deleted.map(|(_, reservation)| reservation));
    deleted.sort_by_key(|reservation| std::cmp::Reverse(reservation.since));
    deleted
}

fn let_go<'a>(coverage: &Coverage, reservations: &'a Reservations) -> HashSet<&'a str> {
    let mut names = HashSet::default();
    for (key, leaving) in &reservations.pods {
        // An entry says nothing about a later pod of the same name.
        if let Some((namespace, name)) = key.split_once('/')
            && namespace == coverage.pdb.metadata.namespace
            && coverage
                .pod(name)
                .is_some_and(|pod| leaving.uid.is_empty() || *pod.uid == leaving.uid)
        {
            names.insert(name);
        }
    }
    names
}

/// A pod's DaemonSet and node are stored before it, so our watches show them once it is no longer new, unless they are
/// deleted.
fn is_new(replica: Replica, now: Timestamp) -> bool {
    !replica.pod.is_terminating
        && now.duration_since(replica.pod.first_seen).unsigned_abs() < STALENESS_BOUND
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
        let (expected_before, gaps_before) = (self.count.expected, self.count.gaps.len());
        let mut pools = Pools::new(daemonset, self.count.pdb);
        let mut best_pods = self.best_pod_by_node(daemonset, groups);
        // The DaemonSet's status drops a node only at its next pod event.
        let mut lingering_in_status = 0;

        let nodes_with_pods = count(best_pods.len());
        let (mut without_pods, mut cordoned) = (Vec::new(), 0);
        for (name, node) in self.nodes.into_iter().flatten() {
            match best_pods.remove(name.as_str()) {
                Some(replica)
                    if replica.pod.is_bound || self.should_have_a_pod(daemonset, node) =>
                {
                    self.count.expected += 1;
                    let reservation = self.count.reservations.of(node);
                    cordoned += i64::from(node.spec.unschedulable && reservation.is_none());
                    if self.count.is_guarded {
                        pools.add(node, true, self.now);
                    }
                    if self.count.is_guarded && self.is_left_from_a_predecessor(node, replica) {
                        self.add_gap(Some(daemonset), Cause::Unhealthy(replica));
                    } else {
                        self.add_replica(Some(daemonset), replica, reservation);
                    }
                }
                Some(_) => lingering_in_status += 1,
                None if self.should_have_a_pod(daemonset, node) => without_pods.push(&**node),
                None => {}
            }
        }
        self.count.most_cordoned = self.count.most_cordoned.max(cordoned);
        for node in self.truly_wanted(daemonset, without_pods, nodes_with_pods) {
            self.count.expected += 1;
            let reservation = self.count.reservations.of(node);
            // A node replaces another only once the DaemonSet controller has given it a pod.
            pools.add(
                node,
                reservation.is_some() || self.count.cluster.has_guard_pod(&node.metadata.name),
                self.now,
            );
            self.add_gap(
                Some(daemonset),
                reservation.map_or(Cause::NoPod(&node.metadata.name), Cause::Reserved),
            );
        }

        let mut down_with_deleted_nodes = Vec::new();
        for replica in best_pods.into_values() {
            if self.nodes.is_none() {
                self.count.expected += 1;
                self.add_replica(Some(daemonset), replica, self.reservation_under(replica));
                continue;
            }
            lingering_in_status += 1;
            let mut reserved = self.count.reservations.nodes.values();
            pools.unseen += i64::from(
                is_new(replica, self.now)
                    && reserved.all(|node| replica.node() != Some(&node.name)),
            );
            match self.standing(Some(daemonset), replica) {
                Standing::Healthy | Standing::Warming(_) => self.count.left_behind += 1,
                Standing::Unscheduled => {}
                // The guard knows by its reservations whether a deleted node still takes a place.
                _ if self.count.is_guarded => {}
                _ => down_with_deleted_nodes.push(replica),
            }
        }

        self.add_unreplaced_nodes(&mut pools);
        self.count
            .pools
            .extend(self.count.is_guarded.then_some(pools));
        let nodes = self.count.expected - expected_before;
        self.leave_out_nodes_set_aside(gaps_before);
        if self.count.pdb.needs_scale() {
            self.add_rest_of_scale(daemonset, nodes, lingering_in_status);
        }
        for replica in down_with_deleted_nodes {
            self.count.expected += 1;
            self.add_gap(Some(daemonset), Cause::Unhealthy(replica));
        }
    }

    /// The DaemonSet's current status says how many nodes lack a pod, and our placement only says which. OpenShift's
    /// controller also applies the namespace's node selector.
    fn truly_wanted(
        &mut self,
        daemonset: &DaemonSet,
        nodes: Vec<&'a Node>,
        nodes_with_pods: i64,
    ) -> Vec<&'a Node> {
        let (status, cluster) = (&daemonset.status, self.count.cluster);
        if nodes.is_empty() || status.observed_generation < daemonset.metadata.generation {
            return nodes;
        }
        // The status cannot speak for a node that is on its way out, or for what has happened just now.
        let key = daemonset.metadata.key();
        let (mut wanted, mut doubtful) = (Vec::new(), Vec::new());
        for node in nodes {
            let last_change = cluster
                .last_loss_of_a_pod(daemonset, &node.metadata.name)
                .max(cluster.pods_listed_at())
                .max(cluster.last_change_of_taints(node));
            let is_certain = match self.count.reservations.of(node) {
                Some(reservation) => {
                    reservation.node.sizes.contains_key(&key) || reservation.node.sizes.is_empty()
                }
                None => {
                    !placement::is_wanted(daemonset.pod_spec(), node)
                        || last_change.is_some_and(|at| self.is_within(STALENESS_BOUND, at))
                }
            };
            if is_certain {
                &mut wanted
            } else {
                &mut doubtful
            }
            .push(node);
        }
        let with_pods = i64::from(status.current_number_scheduled)
            .min(nodes_with_pods - i64::from(status.number_misscheduled));
        let in_status = count(
            wanted
                .iter()
                .filter(|node| placement::is_wanted(daemonset.pod_spec(), node))
                .count(),
        );
        let lacking = i64::from(status.desired_number_scheduled) - with_pods - in_status;
        doubtful.sort_by_key(|node| !cluster.has_guard_pod(&node.metadata.name));
        wanted.extend(doubtful.into_iter().take(lacking.try_into().unwrap_or(0)));
        wanted
    }

    /// A new node replaces the one that has been out for longest.
    fn add_unreplaced_nodes(&mut self, pools: &mut Pools<'a>) {
        let timeout = guard_settings::replacement_timeout(self.count.pdb);
        for reservation in self.deleted.clone() {
            let given_up_at = after(self.deleted_at(reservation), timeout);
            if self.now < given_up_at && pools.add_unless_replaced(reservation) {
                self.count.expected += 1;
                self.add_gap(Some(pools.daemonset), Cause::Replacing(reservation));
                self.changes_at(given_up_at);
            }
        }
    }

    fn deleted_at(&self, reservation: &Reservation) -> Timestamp {
        match reservation.state {
            NodeState::AwaitingReplacement { since } => {
                self.count.cluster.first_seen(since).unwrap_or(self.now)
            }
            _ => self.now,
        }
    }

    /// Whether the pod is only Ready because it was so on a deleted node of this name.
    fn is_left_from_a_predecessor(&mut self, node: &Node, Replica { pod, .. }: Replica) -> bool {
        let reserved = self
            .deleted
            .iter()
            .copied()
            .find(|deleted| deleted.name == node.metadata.name);
        let named_since = self.count.cluster.has_had_its_name_since(node);
        let Some(since) = named_since.or(reserved.map(|reservation| self.deleted_at(reservation)))
        else {
            return false;
        };
        let is_reported = !pod.is_older_than_seen && Some(pod.since) >= named_since;
        let is_stale = pod.is_healthy()
            && !is_reported
            && self.count.reservations.of(node).is_none()
            && self.is_within(TIME_TO_REPORT, since);
        self.count
            .predecessors
            .extend(reserved.filter(|_| is_stale));
        is_stale
    }

    /// Of the gaps from this one on. A Ready pod that warms up or was let go may be serving, so it still counts.
    fn leave_out_nodes_set_aside(&mut self, first: usize) {
        for gap in self.count.gaps.split_off(first) {
            let until = gap
                .node()
                .and_then(|node| self.count.cluster.node(node)?.set_aside_until());
            let may_be_serving = gap
                .replica()
                .is_some_and(|replica| replica.pod.is_healthy());
            match until.filter(|until| self.now < *until && !may_be_serving) {
                Some(until) => {
                    self.count.expected -= 1;
                    self.changes_at(until);
                }
                None => self.count.gaps.push(gap),
            }
        }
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
                    replica.pod.first_seen,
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

    fn reservation_under(&self, replica: Replica) -> Option<&'a Reservation> {
        let node = replica
            .node()
            .filter(|_| !self.count.reservations.nodes.is_empty())?;
        self.count.reservation_of(node)
    }

    /// `reservation` is its node's.
    fn add_replica(
        &mut self,
        daemonset: Option<&'a DaemonSet>,
        replica: Replica<'a>,
        reservation: Option<&'a Reservation>,
    ) {
        let standing = self.standing(daemonset, replica);
        if let Some(reservation) = reservation {
            let is_awaited =
                self.purpose == Purpose::Status && self.is_evicted_by_its_drain(daemonset, replica);
            self.count.owed_evictions += i64::from(
                is_awaited
                    && standing > Standing::Terminating
                    && !self.count.evicted.contains_key(replica.name),
            );
            if is_awaited && standing >= Standing::Warming(Timestamp::MIN) {
                self.count.up.push(replica);
            } else {
                self.add_gap(daemonset, Cause::Reserved(reservation));
            }
            return;
        }
        match standing {
            Standing::Healthy => self.count.up.push(replica),
            Standing::Warming(until) => {
                self.add_gap(daemonset, Cause::Warming(replica));
                self.changes_at(until);
            }
            _ => self.add_gap(daemonset, Cause::Unhealthy(replica)),
        }
    }

    fn add_gap(&mut self, daemonset: Option<&'a DaemonSet>, cause: Cause<'a>) {
        self.count.gaps.push(Gap { daemonset, cause });
    }

    fn changes_at(&mut self, moment: Timestamp) {
        self.count.changes_at = Some(
            self.count
                .changes_at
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
            let node = pod
                .node
                .as_deref()
                .and_then(|node| self.count.cluster.node(node));
            let available_at = after(
                pod.ready_since(node, self.now),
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

    fn should_have_a_pod(&mut self, daemonset: &DaemonSet, node: &Node) -> bool {
        let belongs_there = || placement::is_wanted_in_service(daemonset.pod_spec(), node);
        match self.count.reservations.of(node) {
            Some(reservation) => {
                reservation
                    .node
                    .sizes
                    .contains_key(&daemonset.metadata.key())
                    || belongs_there()
            }
            None if self.is_held_without_its_pod(daemonset, node) => belongs_there(),
            None => placement::is_wanted(daemonset.pod_spec(), node),
        }
    }

    /// An autoscaler can evict an unready pod unchecked. Its node must still be reserved, and replaced. That pod never
    /// comes back, so two such nodes could wait for each other, and the node counts only for a while.
    fn is_held_without_its_pod(&mut self, daemonset: &DaemonSet, node: &Node) -> bool {
        let (cluster, name) = (self.count.cluster, &node.metadata.name);
        self.count.is_guarded
            && node.is_being_removed()
            && cluster.has_guard_pod(name)
            && self.is_within(
                LONG_UNHEALTHY.unsigned_abs(),
                cluster.without_a_pod_since(daemonset, name, self.now),
            )
    }

    /// Whether less than this time has passed since that moment. If so, the count may change when it has.
    fn is_within(&mut self, time: Duration, since: Timestamp) -> bool {
        let end = since.checked_add(time).unwrap_or(Timestamp::MAX);
        if self.now < end {
            self.changes_at(end);
        }
        self.now < end
    }

    fn is_evicted_by_its_drain(&self, daemonset: Option<&DaemonSet>, replica: Replica) -> bool {
        let node = replica
            .node()
            .and_then(|node| self.count.cluster.node(node));
        let (Some(daemonset), Some(node)) = (daemonset, node) else {
            return true;
        };
        let kubectl_evicts_it = node.spec.unschedulable
            && (replica.group.is_linked()
                || self.count.cluster.had_links_at_cordon(&node.metadata.name));
        let mut removal_taints = node.hard_taints().filter(|taint| taint.marks_removal());
        kubectl_evicts_it
            || removal_taints.any(|taint| !placement::tolerates(daemonset.pod_spec(), taint))
    }
}

fn after(moment: Timestamp, duration: SignedDuration) -> Timestamp {
    moment.checked_add(duration).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests;
