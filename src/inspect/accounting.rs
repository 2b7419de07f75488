//! Accounts for every pod by which a PDB allows fewer or more evictions than its limit.
//!
//! The limit holds when each expected replica has one healthy pod. So a replica without a pod and a pod that is not
//! healthy each take one eviction away, and a pod that is no replica's adds one.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{
    analysis::PdbAnalysis,
    inventory::{Inventory, daemonset_of},
};
use crate::{
    domain::{
        coverage::count,
        owner_references,
        pdb_status::{DELETION_TIMEOUT, Numbers},
        placement, scale,
    },
    model::{DaemonSet, Node, Pdb, Pod},
    names::FLOOR_ANNOTATION,
};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Cause {
    Missing,
    /// The node has a pod, which the PDB does not select.
    Unselected,
    Pending,
    Terminating,
    /// Listed in `disruptedPods`.
    Disrupted,
    DeadNode,
    /// Not healthy, and its node is deleted.
    NodeGone,
    Unready,
    /// On a node that is tainted, dead or no longer wanted, and so not in the scale.
    Misscheduled,
    DeletedNode,
    Surge,
    Unmanaged,
    /// The DaemonSet has fewer nodes than its `min-replicas` annotation.
    Floor,
    /// The scale is not the number of nodes that we count.
    CountDiffers,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Accounting {
    /// What the limit allows with every replica healthy.
    pub limit_allows: i64,
    pub causes: Vec<Entry>,
}

#[derive(Debug, Serialize)]
pub struct Entry {
    pub cause: Cause,
    /// What it adds to the evictions that are allowed. The sum never takes them below 0.
    pub effect: i64,
    /// The workload that lacks pods, or has too many.
    pub owner: Option<String>,
    /// In the words of a controller, the scheduler or the kubelet; for terminating pods, their finalizers.
    pub detail: Option<String>,
    pub pods: Vec<String>,
    pub nodes: Vec<String>,
}

/// Collects entries with the same cause, owner and detail into one.
#[derive(Default)]
struct Ledger(BTreeMap<(Cause, Option<String>, Option<String>), Entry>);

impl Ledger {
    fn add(&mut self, cause: Cause, effect: i64, owner: Option<&str>, detail: Option<String>) -> &mut Entry {
        let owner = owner.map(String::from);
        let new = Entry {
            cause,
            effect: 0,
            owner: owner.clone(),
            detail: detail.clone(),
            pods: Vec::new(),
            nodes: Vec::new(),
        };
        let entry = self.0.entry((cause, owner, detail)).or_insert(new);
        entry.effect += effect;
        entry
    }

    fn add_pod(&mut self, cause: Cause, effect: i64, pod: &Pod, detail: Option<String>) {
        let entry = self.add(cause, effect, None, detail);
        entry.pods.push(pod.name().into());
        entry.nodes.push(pod.spec.node().unwrap_or("<none>").into());
    }

    /// For a workload whose replicas cannot be told apart.
    fn add_difference(&mut self, owner: &str, surplus: i64, detail: Option<String>) {
        if surplus < 0 {
            self.add(Cause::Missing, surplus, Some(owner), detail);
        } else if surplus > 0 {
            self.add(Cause::Surge, surplus, Some(owner), None);
        }
    }
}

impl Accounting {
    /// `None` if the PDB has no limit, or cannot be computed.
    pub fn of(analysis: &PdbAnalysis) -> Option<Self> {
        let PdbAnalysis { inventory, pdb, pods, .. } = analysis;
        let limit = analysis.with_scale.and(pdb.limit())?;
        let mut ledger = Ledger::default();
        for pod in pods.iter().filter(|pod| !is_given_up(pod, analysis)) {
            if let Some((cause, detail)) = why_unhealthy(pod, pdb, inventory) {
                ledger.add_pod(cause, -1, pod, detail);
            }
        }
        let mut replicas = 0;
        for daemonset in &analysis.daemonsets {
            replicas += account_for_daemonset(daemonset, analysis, &mut ledger);
        }
        if pdb.needs_scale() {
            for other in analysis.others.values() {
                let scale = i64::from(*other.replicas?.as_ref().ok()?);
                let owner = format!("{} {}", other.workload.kind, other.workload.name);
                ledger.add_difference(&owner, count(other.pods.len()) - scale, None);
                replicas += scale;
            }
            for pod in pods.iter().filter(|pod| owner_references::controller(&pod.metadata.owner_references).is_none())
            {
                ledger.add_pod(Cause::Unmanaged, 1, pod, None);
            }
        } else {
            replicas += count(pods.iter().filter(|pod| inventory.daemonset(pod).is_none()).count());
        }
        let limit_allows = Numbers::compute(Some(&limit), replicas, replicas).disruptions_allowed;
        Some(Self { limit_allows, causes: ledger.0.into_values().collect() })
    }
}

/// Why the disruption controller does not count this pod as healthy, if so.
pub fn why_unhealthy(pod: &Pod, pdb: &Pdb, inventory: &Inventory) -> Option<(Cause, Option<String>)> {
    let evicted = pdb.status.disrupted_pods.get(pod.name()).map(|time| inventory.now.duration_since(time.0));
    let is_disrupted = evicted.is_some_and(|age| age < DELETION_TIMEOUT);
    if pod.is_ready() && !pod.is_terminating() && !is_disrupted {
        None
    } else if pod.is_terminating() && !pod.metadata.finalizers.is_empty() {
        Some((Cause::Terminating, Some(pod.metadata.finalizers.join(", "))))
    } else if inventory.is_on_deleted_node(pod) {
        Some((Cause::NodeGone, None))
    } else if inventory.node(pod).is_some_and(Node::is_dead) && (pod.is_terminating() || !is_disrupted) {
        Some((Cause::DeadNode, None))
    } else if pod.is_terminating() {
        Some((Cause::Terminating, None))
    } else if is_disrupted {
        Some((Cause::Disrupted, None))
    } else if pod.is_pending() {
        Some((Cause::Pending, pod.scheduling_failure().map(Into::into).or_else(|| pod.why_not_ready())))
    } else {
        Some((Cause::Unready, pod.why_not_ready()))
    }
}

/// A pod that was never scheduled, and whose node is no longer wanted, is neither healthy nor in the scale.
fn is_given_up(pod: &Pod, analysis: &PdbAnalysis) -> bool {
    let inventory = analysis.inventory;
    let is_unwanted =
        |daemonset: &DaemonSet| !inventory.node(pod).is_some_and(|it| placement::is_wanted(daemonset.pod_spec(), it));
    let is_waiting =
        pod.spec.node_name.is_none() && !pod.is_ready() && analysis.pdb.needs_scale() && inventory.nodes.is_some();
    is_waiting && inventory.daemonset(pod).is_some_and(is_unwanted)
}

/// Returns the replicas that it accounted for.
fn account_for_daemonset(daemonset: &DaemonSet, analysis: &PdbAnalysis, ledger: &mut Ledger) -> i64 {
    let PdbAnalysis { inventory, pdb, .. } = analysis;
    let owner = format!("DaemonSet {}", daemonset.metadata.name);
    let refusal = inventory.failed_creates.get(&daemonset.metadata.uid);
    let is_own = |pod: &&Pod| daemonset_of(pod).is_some_and(|it| it.uid == daemonset.metadata.uid);
    let mut pods: Vec<&Pod> = analysis.pods.iter().copied().filter(is_own).collect();
    let floor = scale::floor(daemonset).filter(|_| pdb.needs_scale());
    let floor_text = || floor.map(|floor| format!("{FLOOR_ANNOTATION}={floor}"));
    // The controller finds a scale only through a pod, so beside other pods this DaemonSet counts for nothing.
    let weight = i64::from(!pods.is_empty() || analysis.pods.is_empty() || !pdb.needs_scale());
    // An integer minAvailable counts every pod, wherever it is.
    let counts_every_node = !pdb.needs_scale() || inventory.counts_misscheduled(daemonset);
    let by_status =
        i64::from(daemonset.status.desired_number_scheduled) + i64::from(daemonset.status.number_misscheduled);
    let scale = pdb.needs_scale().then(|| i64::from(inventory.replicas(daemonset)));

    let Some(nodes) = &inventory.nodes else {
        let scale = scale.unwrap_or(by_status.max(count(pods.len())));
        let misscheduled = (by_status - scale).clamp(0, count(pods.len()));
        if misscheduled > 0 {
            ledger.add(Cause::Misscheduled, misscheduled, Some(&owner), None);
        }
        let lacking = floor.map_or(0, |floor| (i64::from(floor).min(scale) - by_status).max(0));
        if lacking > 0 {
            ledger.add(Cause::Floor, -lacking * weight, Some(&owner), floor_text());
        }
        ledger.add_difference(&owner, (count(pods.len()) - misscheduled + lacking - scale) * weight, refusal.cloned());
        return scale * weight;
    };
    pods.retain(|pod| !is_given_up(pod, analysis));
    let placed = inventory.pods_of(daemonset).filter(|pod| !is_given_up(pod, analysis));
    let occupied: BTreeSet<&str> = placed.filter_map(|pod| pod.spec.node()).collect();
    let wanted = nodes.values().filter(|node| placement::is_wanted(daemonset.pod_spec(), node));
    let mut counted_nodes: BTreeSet<&str> = wanted.map(|node| node.metadata.name.as_str()).collect();
    counted_nodes
        .extend(occupied.iter().filter(|node| counts_every_node || floor.is_some() && !nodes.contains_key(**node)));
    let mut free = counted_nodes.clone();
    // Of two pods on one node, the one that stays is the replica.
    pods.sort_by_key(|pod| (pod.is_terminating(), std::cmp::Reverse(&pod.metadata.creation_timestamp)));
    for pod in pods {
        match pod.spec.node() {
            Some(node) if free.remove(node) => {}
            Some(node) if !counted_nodes.contains(node) && nodes.contains_key(node) => {
                ledger.add_pod(Cause::Misscheduled, 1, pod, None)
            }
            Some(node) if !counted_nodes.contains(node) => ledger.add_pod(Cause::DeletedNode, 1, pod, None),
            _ => ledger.add_pod(Cause::Surge, 1, pod, None),
        }
    }
    for node in free {
        let entry = if occupied.contains(node) {
            ledger.add(Cause::Unselected, -weight, Some(&owner), None)
        } else {
            ledger.add(Cause::Missing, -weight, Some(&owner), refusal.cloned())
        };
        entry.nodes.push(node.into());
    }
    let existing = count(counted_nodes.iter().filter(|node| nodes.contains_key(**node)).count());
    let lacking = floor.map_or(0, |floor| (i64::from(floor) - existing).max(0));
    if lacking > 0 {
        ledger.add(Cause::Floor, -lacking * weight, Some(&owner), floor_text());
    }
    let counted_nodes = count(counted_nodes.len()) + lacking;
    let scale = scale.unwrap_or(counted_nodes);
    if scale != counted_nodes {
        let detail = format!("its scale is {scale}, and {counted_nodes} nodes count for it");
        ledger.add(Cause::CountDiffers, (counted_nodes - scale) * weight, Some(&owner), Some(detail));
    }
    scale * weight
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
    use serde_json::{from_value, json};

    use super::*;
    use crate::{
        cli::flags::Flags,
        inspect::{findings, install::Install, source::Source},
    };

    fn scene(rng: &mut Rng) -> Inventory {
        let supposed = Flags { count_misscheduled: Some(rng.bool()), ..Flags::default() };
        let mut inventory = Inventory::new(Source::Preview(Install::default(), supposed));
        let taint = |key| json!([{"key": key, "effect": "NoSchedule"}]);
        let taints = [json!([]), json!([]), json!([]), taint("busy"), taint("node.kubernetes.io/unreachable")];
        let node = |at| json!({"metadata": {"name": format!("node-{at}")}, "spec": {"taints": rng.choice(&taints)}});
        let nodes: Vec<Node> = from_value((0..6).map(node).collect()).unwrap();
        inventory.nodes =
            (rng.u8(..4) > 0).then(|| nodes.into_iter().map(|it| (it.metadata.name.clone(), it.into())).collect());
        let mut pods = Vec::new();
        for name in ["a", "b"] {
            let status = json!({"desiredNumberScheduled": rng.u8(1..7), "numberMisscheduled": rng.u8(..3)});
            let template = json!({"metadata": {"labels": {"app": "x"}}});
            let annotations = json!({FLOOR_ANNOTATION: rng.bool().then(|| rng.u8(..9).to_string())});
            let daemonset = json!({"metadata": {"name": name, "uid": name, "annotations": annotations}, "spec": {"template": template}, "status": status});
            inventory.daemonsets.get_or_insert_default().insert(name.into(), from_value(daemonset).unwrap());
            for at in 0..rng.usize(..8) {
                let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": name, "uid": name, "controller": true});
                let ready = json!({"type": "Ready", "status": if rng.u8(..5) > 0 { "True" } else { "False" }});
                pods.push(json!({
                    "metadata": {
                        "name": format!("{name}-{at}"),
                        "labels": {"app": if rng.u8(..9) > 0 { "x" } else { "y" }},
                        "ownerReferences": if at == 7 || at == 6 { json!([]) } else { json!([owner]) },
                        "deletionTimestamp": (rng.u8(..8) == 0).then_some(Time(inventory.now)),
                    },
                    "spec": {"nodeName": format!("node-{}", rng.u8(..8))},
                    "status": {"phase": rng.choice(["Running", "Pending"]), "conditions": [ready]},
                }));
            }
        }
        let limits = [
            json!({"maxUnavailable": 1}),
            json!({"maxUnavailable": "50%"}),
            json!({"minAvailable": "30%"}),
            json!({"minAvailable": 1}),
        ];
        let mut spec = rng.choice(limits).unwrap();
        spec["selector"] = json!({"matchLabels": {"app": "x"}});
        let status = json!({"disruptedPods": {"a-1": Time(inventory.now)}});
        inventory.pdbs = Some(vec![from_value(json!({"spec": spec, "status": status})).unwrap()]);
        inventory.set_pods(from_value(pods.into()).unwrap());
        inventory
    }

    #[test]
    fn the_causes_add_up_to_what_is_allowed_and_each_is_a_finding() {
        let mut seen = BTreeSet::new();
        for seed in 0..2000 {
            let inventory = scene(&mut Rng::with_seed(seed));
            let analysis = PdbAnalysis::all(&inventory, |_| true).next().unwrap();
            let Accounting { limit_allows, causes } = Accounting::of(&analysis).unwrap();
            let numbers = analysis.with_scale.unwrap();
            let sum = limit_allows + causes.iter().map(|entry| entry.effect).sum::<i64>();
            // Pods with no controller at all leave nothing expected, and then nothing is allowed.
            if numbers.expected_pods > 0 || analysis.pods.is_empty() {
                assert_eq!(sum.max(0), numbers.disruptions_allowed, "seed {seed}: {causes:#?}");
            }
            let findings = findings::of_pdb(&analysis);
            for entry in causes {
                assert!(findings.iter().any(|it| it.pods == entry.pods && it.nodes == entry.nodes), "seed {seed}");
                seen.insert(entry.cause);
            }
        }
        assert_eq!(seen.len(), 14, "{seen:?}");
    }
}
