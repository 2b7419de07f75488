//! A finding for each cause by which a PDB allows fewer or more evictions than its limit.

use super::finding::{Finding, Severity::Warning};
use crate::{
    cli::inspect::{
        accounting::{Cause, Entry},
        analysis::PdbAnalysis,
    },
    names::FLOOR_ANNOTATION,
    pdb::eviction_api,
    text::{counted, first_of},
};

/// `-o wide` and JSON have them all.
const NAMES_SHOWN: usize = 10;
const COLLECTED: &str = "This ends by itself: the pod garbage collector removes a deleted node's pods after 40 to 60 seconds.";

pub fn of_entry(entry: &Entry, analysis: &PdbAnalysis) -> Finding {
    let Entry {
        cause,
        effect,
        owner,
        detail,
        pods,
        nodes,
    } = entry;
    let owner = owner.as_deref().unwrap_or("a DaemonSet");
    let number = if nodes.is_empty() {
        effect.unsigned_abs()
    } else {
        nodes.len() as u64
    };
    let names: Vec<String> = if pods.is_empty() {
        nodes.clone()
    } else {
        pods.iter()
            .zip(nodes)
            .map(|(pod, node)| format!("{pod} on {node}"))
            .collect()
    };
    let named = if names.is_empty() {
        String::new()
    } else {
        format!(" ({})", first_of(NAMES_SHOWN, &names))
    };
    let these = format!("{}{named}", counted(number, "pod"));
    let namespace = &analysis.pdb.metadata.namespace;
    let first = analysis
        .pods
        .iter()
        .find(|pod| pods.first().is_some_and(|name| name == pod.name()));
    let pod = first.map_or("NAME", |pod| pod.name());
    let describe = format!("kubectl -n {namespace} describe pod {pod}");
    let workload = format!("kubectl -n {namespace} describe {}", owner.to_lowercase());
    let has_deleted_nodes = analysis
        .pods
        .iter()
        .any(|pod| analysis.inventory.is_on_deleted_node(pod));

    let (code, what, remedy): (_, String, String) = match (cause, detail) {
        (Cause::Missing, Some(refusal)) => (
            "MissingPods",
            format!(
                "{owner} has no pod on {}{named}. Its controller says: {refusal}",
                counted(number, "node")
            ),
            "Remove the rule that refuses those pods, or make the pod template pass it.".into(),
        ),
        (Cause::Missing, None) => (
            "MissingPods",
            format!("{owner} lacks {these}"),
            format!(
                "Its controller should create them shortly. If it does not, see the Events in {workload}."
            ),
        ),
        (Cause::Unselected, _) => (
            "UnselectedPods",
            format!(
                "The scale of {owner} counts {}{named} whose pods this PDB does not select",
                counted(number, "node")
            ),
            "Select all pods of that DaemonSet, or use an integer minAvailable.".into(),
        ),
        (Cause::Pending, Some(reason))
            if first.is_some_and(|pod| pod.scheduling_failure().is_some()) =>
        {
            (
                "PendingPods",
                format!(
                    "Pending: {these}. The scheduler says: {}",
                    reason.trim_end_matches('.')
                ),
                "Make room on those nodes. If they can never run the pod, as serverless nodes \
             cannot, keep the DaemonSet off them with a node affinity."
                    .into(),
            )
        }
        (Cause::Pending | Cause::Unready, reason) => {
            let (code, state) = if *cause == Cause::Pending {
                ("PendingPods", "Pending")
            } else {
                ("UnreadyPods", "Not Ready")
            };
            let reported = match reason {
                Some(reason) => format!("The kubelet reports: {}", reason.trim_end_matches('.')),
                None => "Kubernetes reports no reason yet".into(),
            };
            let mut remedy = match first.and_then(|pod| pod.crashing_container()) {
                Some(container) => format!(
                    "See why it ends with kubectl -n {namespace} logs {pod} -c {container} --previous."
                ),
                None => format!("See the Events in {describe}, and fix the cause that they name."),
            };
            if always_allow_would_help(entry, analysis) {
                remedy += " With unhealthyPodEvictionPolicy: AlwaysAllow, these pods could be \
                           evicted meanwhile.";
            }
            (code, format!("{state}: {these}. {reported}"), remedy)
        }
        (Cause::Terminating, Some(finalizers)) => (
            "TerminatingPods",
            format!("Terminating, and held by the finalizer {finalizers}: {these}"),
            "Fix the controller behind that finalizer, or remove the finalizer from the pods."
                .into(),
        ),
        (Cause::Terminating, None) => (
            "TerminatingPods",
            format!("Terminating: {these}"),
            format!("They go when their grace period ends. If they stay, see {describe}."),
        ),
        (Cause::Disrupted, _) => (
            "DisruptedPods",
            format!("Listed in disruptedPods, as evicted but not yet deleted: {these}"),
            "This ends by itself: an entry goes with its pod, or after two minutes.".into(),
        ),
        (Cause::DeadNode, _) => (
            "DeadNodes",
            format!("Down with a node that is NotReady or unreachable: {these}"),
            format!(
                "See kubectl describe node {}. Bring those nodes back, or delete their Node objects.",
                nodes.first().map_or("NAME", |node| node)
            ),
        ),
        (Cause::NodeGone, _) => (
            "DeletedNodes",
            format!("Left behind by a deleted node: {these}"),
            COLLECTED.into(),
        ),
        (Cause::Reserved, _) => (
            "ReservedNodes",
            format!(
                "Counted as down for a drain or a deletion: {}{named}",
                counted(number, "node")
            ),
            "This ends when those nodes are uncordoned and back, or deleted and replaced.".into(),
        ),
        (Cause::Warming, _) => (
            "WarmingPods",
            format!("Ready, and not yet for the DaemonSet's minReadySeconds: {these}"),
            "This ends by itself if they stay Ready.".into(),
        ),
        (Cause::Surge, _) => (
            "SurgePods",
            format!("Beyond the scale of {owner}: {these}"),
            "This ends by itself with the rollout, or when the extra pods have terminated.".into(),
        ),
        (Cause::Unmanaged, _) => (
            "UnmanagedPods",
            format!("In no scale, because they have no controller: {these}"),
            "Take them out of its selector.".into(),
        ),
        (Cause::Floor, _) => (
            "BelowMinReplicas",
            format!(
                "{owner} is {} below its floor, {}",
                counted(number, "node"),
                detail.as_deref().unwrap_or_default()
            ),
            format!(
                "Add nodes for it, or lift the floor: kubectl -n {namespace} annotate {} {FLOOR_ANNOTATION}-",
                owner.replacen("DaemonSet", "daemonset", 1)
            ),
        ),
        (Cause::CountDiffers, _) => (
            "CountDiffers",
            format!(
                "The count of {owner} differs: {}",
                detail.as_deref().unwrap_or_default()
            ),
            if has_deleted_nodes {
                format!("Its status still counts a deleted node. {COLLECTED}")
            } else {
                "Its controller may not have synced since a node changed. Any annotation on \
                 the DaemonSet makes it sync."
                    .into()
            },
        ),
    };
    let evictions = counted(effect.abs(), "eviction");
    let message = match effect.signum() {
        -1 => format!("{what}. That takes {evictions} from its limit."),
        1 => format!("{what}. That adds {evictions} to its limit."),
        _ => format!("{what}."),
    };
    Finding {
        pods: pods.clone(),
        nodes: nodes.clone(),
        ..Warning.finding(code, message, remedy)
    }
}

fn always_allow_would_help(entry: &Entry, analysis: &PdbAnalysis) -> bool {
    let mut unready = analysis
        .pods
        .iter()
        .filter(|pod| entry.pods.iter().any(|name| name == pod.name()));
    unready.any(|pod| !eviction_api::answer(pod, &[analysis.pdb], None).allowed)
}
