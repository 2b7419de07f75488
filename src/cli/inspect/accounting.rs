//! Accounts for every pod by which a PDB allows fewer or more evictions than its limit.
//!
//! The limit holds when each expected replica is up. So each gap in the one count takes an eviction away, and a healthy
//! pod that is no replica adds one. This file only finds the words for them.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{analysis::PdbAnalysis, inventory::Inventory};
use crate::{
    collections::HashMap,
    k8s::objects::{Node, Pdb, Pod},
    names::FLOOR_ANNOTATION,
    pdb::{
        count::{self, Count, Gap, Purpose},
        coverage::count,
        numbers::{DELETION_TIMEOUT, Numbers},
        owner_references, placement, scale,
    },
    text::counted,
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
    /// Ready, and not yet for `minReadySeconds`.
    Warming,
    /// Its drain was admitted.
    Reserved,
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

impl Entry {
    fn add_node(&mut self, node: &str) {
        let at = self.nodes.partition_point(|name| name.as_str() < node);
        self.nodes.insert(at, node.into());
    }
}

/// Collects entries with the same cause, owner and detail into one.
#[derive(Default)]
struct Ledger(BTreeMap<(Cause, Option<String>, Option<String>), Entry>);

impl Ledger {
    fn add(
        &mut self,
        cause: Cause,
        effect: i64,
        owner: Option<&str>,
        detail: Option<String>,
    ) -> &mut Entry {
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
        let at = entry
            .pods
            .partition_point(|name| name.as_str() < pod.name());
        entry.pods.insert(at, pod.name().into());
        entry
            .nodes
            .insert(at, pod.spec.node().unwrap_or("<none>").into());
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
        let inventory = analysis.inventory;
        let limit = analysis.with_scale.and(analysis.pdb.limit())?;
        analysis.ask(&inventory.install, |coverage| {
            let count = coverage
                .count(&inventory.workloads, Purpose::Status, inventory.now)
                .ok()?;
            let mut ledger = Ledger::default();
            let pods = HashMap::from_iter(analysis.pods.iter().map(|pod| (pod.name(), *pod)));
            for gap in &count.gaps {
                ledger.add_gap(gap, &pods, analysis);
            }
            let mut replicas = count.expected + ledger.add_surplus(&count, &pods, analysis);
            if analysis.pods.is_empty() {
                ledger.add_daemonsets_without_pods(analysis);
                replicas = ledger.0.values().map(|entry| -entry.effect).sum();
            }
            let limit_allows =
                Numbers::compute(Some(&limit), replicas, replicas).disruptions_allowed;
            Some(Self {
                limit_allows,
                causes: ledger.0.into_values().collect(),
            })
        })
    }
}

impl Ledger {
    fn add_gap(&mut self, gap: &Gap, pods: &HashMap<&str, &Pod>, analysis: &PdbAnalysis) {
        let inventory = analysis.inventory;
        let owner = gap
            .daemonset
            .map(|daemonset| format!("DaemonSet {}", daemonset.metadata.name));
        let owner = owner.as_deref();
        let refusal = gap
            .daemonset
            .and_then(|daemonset| inventory.failed_creates.get(&daemonset.metadata.uid))
            .cloned();
        match gap.cause {
            count::Cause::Unhealthy(replica) => {
                let Some(pod) = pods.get(replica.name) else {
                    return;
                };
                let (cause, detail) =
                    why_unhealthy(pod, analysis.pdb, inventory).unwrap_or((Cause::Unready, None));
                self.add_pod(cause, -1, pod, detail);
            }
            count::Cause::Warming(replica) => {
                if let Some(pod) = pods.get(replica.name) {
                    self.add_pod(Cause::Warming, -1, pod, None);
                }
            }
            count::Cause::Reserved(node) | count::Cause::Replacing(node) => self
                .add(Cause::Reserved, -1, None, None)
                .add_node(&node.name),
            count::Cause::NoPod(node) => {
                let mut own_pods = gap
                    .daemonset
                    .into_iter()
                    .flat_map(|daemonset| inventory.pods_of(daemonset));
                let entry = if own_pods.any(|pod| pod.spec.node() == Some(node)) {
                    self.add(Cause::Unselected, -1, owner, None)
                } else {
                    self.add(Cause::Missing, -1, owner, refusal)
                };
                entry.add_node(node);
            }
            count::Cause::BelowFloor(nodes) => {
                let floor = gap.daemonset.and_then(scale::floor);
                self.add(
                    Cause::Floor,
                    -nodes,
                    owner,
                    floor.map(|floor| format!("{FLOOR_ANNOTATION}={floor}")),
                );
            }
            count::Cause::Unseen(nodes) if inventory.nodes.is_none() => {
                self.add(Cause::Missing, -nodes, owner, refusal);
            }
            count::Cause::Unseen(nodes) => {
                let detail = format!(
                    "its status counts {} that it no longer wants",
                    counted(nodes, "node")
                );
                self.add(Cause::CountDiffers, -nodes, owner, Some(detail));
            }
        }
    }

    /// The pods beyond the count, and those that other workloads lack. Returns how many it takes for replicas.
    fn add_surplus(
        &mut self,
        counted: &Count,
        pods: &HashMap<&str, &Pod>,
        analysis: &PdbAnalysis,
    ) -> i64 {
        if !analysis.pdb.needs_scale() {
            for pod in counted
                .second_pods
                .iter()
                .filter_map(|replica| pods.get(replica.name))
            {
                self.add_pod(Cause::Surge, 1, pod, None);
            }
            return counted.left_behind;
        }
        for other in analysis.others.values() {
            if let Some(Ok(scale)) = other.replicas {
                let owner = format!("{} {}", other.workload.kind, other.workload.name);
                self.add_difference(&owner, count(other.pods.len()) - i64::from(*scale), None);
            }
        }
        for pod in &analysis.pods {
            if owner_references::controller(&pod.metadata.owner_references).is_none() {
                self.add_pod(Cause::Unmanaged, 1, pod, None);
            }
        }
        0
    }

    /// A PDB finds a DaemonSet only through a pod, so the count knows nothing of these.
    fn add_daemonsets_without_pods(&mut self, analysis: &PdbAnalysis) {
        for daemonset in &analysis.daemonsets {
            let mut causes = Vec::new();
            match &analysis.inventory.nodes {
                Some(nodes) => {
                    let wanted = nodes
                        .iter()
                        .filter(|(_, node)| placement::is_wanted(daemonset.pod_spec(), node));
                    causes.extend(wanted.map(|(name, _)| count::Cause::NoPod(name)));
                }
                None if scale::desired(daemonset) > 0 => {
                    causes.push(count::Cause::Unseen(scale::desired(daemonset).into()))
                }
                None => {}
            }
            for cause in causes {
                self.add_gap(
                    &Gap {
                        daemonset: Some(daemonset),
                        cause,
                    },
                    &HashMap::default(),
                    analysis,
                );
            }
        }
    }
}

/// Why the disruption controller does not count this pod as healthy, if so.
pub fn why_unhealthy(
    pod: &Pod,
    pdb: &Pdb,
    inventory: &Inventory,
) -> Option<(Cause, Option<String>)> {
    let evicted = pdb
        .status
        .disrupted_pods
        .get(pod.name())
        .map(|time| inventory.now.duration_since(time.0));
    let is_disrupted = evicted.is_some_and(|age| age < DELETION_TIMEOUT);
    if pod.is_ready() && !pod.is_terminating() && !is_disrupted {
        None
    } else if pod.is_terminating() && !pod.metadata.finalizers.is_empty() {
        Some((Cause::Terminating, Some(pod.metadata.finalizers.join(", "))))
    } else if inventory.is_on_deleted_node(pod) {
        Some((Cause::NodeGone, None))
    } else if inventory.node(pod).is_some_and(Node::is_dead)
        && (pod.is_terminating() || !is_disrupted)
    {
        Some((Cause::DeadNode, None))
    } else if pod.is_terminating() {
        Some((Cause::Terminating, None))
    } else if is_disrupted {
        Some((Cause::Disrupted, None))
    } else if pod.is_pending() {
        Some((
            Cause::Pending,
            pod.scheduling_failure()
                .map(Into::into)
                .or_else(|| pod.why_not_ready()),
        ))
    } else {
        Some((Cause::Unready, pod.why_not_ready()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use fastrand::Rng;
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
    use serde_json::{from_value, json};

    use super::*;
    use crate::{
        cli::inspect::{findings, observed::Observed, source::Source},
        server::flags::Flags,
    };

    fn scene(rng: &mut Rng) -> Inventory {
        let mut inventory = Inventory::new(Source::Preview(Observed::default(), Flags::default()));
        let taint = |key| json!([{"key": key, "effect": "NoSchedule"}]);
        let taints = [
            json!([]),
            json!([]),
            json!([]),
            taint("busy"),
            taint("node.kubernetes.io/unreachable"),
        ];
        let node = |at| json!({"metadata": {"name": format!("node-{at}")}, "spec": {"taints": rng.choice(&taints)}});
        let nodes: Vec<Node> = from_value((0..6).map(node).collect()).unwrap();
        inventory.nodes = (rng.u8(..4) > 0).then(|| {
            nodes
                .into_iter()
                .map(|node| (node.metadata.name.clone(), node.into()))
                .collect()
        });
        let mut pods = Vec::new();
        for name in ["a", "b"] {
            let status =
                json!({"desiredNumberScheduled": rng.u8(1..7), "numberMisscheduled": rng.u8(..3)});
            let template = json!({"metadata": {"labels": {"app": "x"}}});
            let annotations =
                json!({FLOOR_ANNOTATION: rng.bool().then(|| rng.u8(..9).to_string())});
            let daemonset = json!({"metadata": {"name": name, "uid": name, "annotations": annotations}, "spec": {"template": template}, "status": status});
            inventory
                .daemonsets
                .get_or_insert_default()
                .insert(name.into(), from_value(daemonset).unwrap());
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
        inventory.pdbs = Some(vec![
            from_value(json!({"spec": spec, "status": status})).unwrap(),
        ]);
        inventory.set_pods(from_value(pods.into()).unwrap());
        inventory
    }

    #[test]
    fn the_causes_add_up_to_what_is_allowed_and_each_is_a_finding() {
        let mut seen = BTreeSet::new();
        for seed in 0..2000 {
            let inventory = scene(&mut Rng::with_seed(seed));
            let analysis = PdbAnalysis::all(&inventory, |_| true).next().unwrap();
            let Accounting {
                limit_allows,
                causes,
            } = Accounting::of(&analysis).unwrap();
            let numbers = analysis.with_scale.unwrap();
            let sum = limit_allows + causes.iter().map(|entry| entry.effect).sum::<i64>();
            // Pods with no controller at all leave nothing expected, and then nothing is allowed.
            if numbers.expected_pods > 0 || analysis.pods.is_empty() {
                assert_eq!(
                    sum.max(0),
                    numbers.disruptions_allowed,
                    "seed {seed}: {causes:#?}"
                );
            }
            let findings = findings::of_pdb(&analysis);
            for entry in causes {
                assert!(
                    findings
                        .iter()
                        .any(|finding| finding.pods == entry.pods && finding.nodes == entry.nodes),
                    "seed {seed}"
                );
                seen.insert(entry.cause);
            }
        }
        assert_eq!(seen.len(), 12, "{seen:?}");
    }
}
