//! A finding for each cause by which a PDB allows fewer or more evictions than its limit.

use super::finding::{Finding, Severity::Warning};
use crate::{
    domain::eviction,
    inspect::{
        accounting::{Cause, Entry},
        analysis::PdbAnalysis,
    },
    text::{counted, first_of},
};

/// `-o wide` and JSON have them all.
const NAMES_SHOWN: usize = 10;

pub fn of_entry(entry: &Entry, analysis: &PdbAnalysis) -> Finding {
    let Entry { cause, effect, owner, detail, pods, nodes } = entry;
    let owner = owner.as_deref().unwrap_or("a DaemonSet");
    let number = if nodes.is_empty() { effect.unsigned_abs() } else { nodes.len() as u64 };
    let names: Vec<String> = if pods.is_empty() {
        nodes.clone()
    } else {
        pods.iter().zip(nodes).map(|(pod, node)| format!("{pod} on {node}")).collect()
    };
    let named = if names.is_empty() { String::new() } else { format!(" ({})", first_of(NAMES_SHOWN, &names)) };
    let these = format!("{}{named}", counted(number, "pod"));
    let turn_on_counting = "Run the server with --count-misscheduled (chart value countMisscheduled=true).";
    let (code, what, remedy): (_, String, &str) = match (cause, detail) {
        (Cause::Missing, Some(refusal)) => (
            "MissingPods",
            format!("{owner} has no pod on {}{named}. Its controller says: {refusal}", counted(number, "node")),
            "Lift what refuses those pods, or change the pod template so that they pass.",
        ),
        (Cause::Missing, None) => (
            "MissingPods",
            format!("{owner} lacks {these}"),
            "Its controller should create them shortly. If not, kubectl describe shows why in its Events.",
        ),
        (Cause::Unselected, _) => (
            "UnselectedPods",
            format!("The scale of {owner} counts {}{named} whose pods it does not select", counted(number, "node")),
            "Select all pods of that DaemonSet, or use an integer minAvailable.",
        ),
        (Cause::Pending, Some(reason)) => (
            "PendingPods",
            format!("Pending: {these}. The scheduler says: {}", reason.trim_end_matches('.')),
            "Make room on those nodes. If they can never run the pod, as serverless nodes cannot, \
             keep the DaemonSet off them with a node affinity.",
        ),
        (Cause::Pending, None) => (
            "PendingPods",
            format!("Pending: {these}"),
            "They are starting. If that lasts, kubectl describe pod shows what they wait for.",
        ),
        (Cause::Terminating, Some(finalizers)) => (
            "TerminatingPods",
            format!("Terminating, and held by the finalizer {finalizers}: {these}"),
            "Mend the controller behind that finalizer, or remove the finalizer from the pods.",
        ),
        (Cause::Terminating, None) => (
            "TerminatingPods",
            format!("Terminating: {these}"),
            "They go when their grace period ends. If not, look at their kubelet.",
        ),
        (Cause::Disrupted, _) => (
            "DisruptedPods",
            format!("Listed in disruptedPods, as evicted but not yet deleted: {these}"),
            "An entry goes with its pod, or two minutes after the eviction.",
        ),
        (Cause::DeadNode, _) => (
            "DeadNodes",
            format!("Down with a node that is NotReady or unreachable: {these}"),
            "Bring those nodes back, or delete their Node objects.",
        ),
        (Cause::Unready, _) if always_allow_would_help(entry, analysis) => (
            "UnreadyPods",
            format!("Not Ready: {these}"),
            "Mend those pods. With unhealthyPodEvictionPolicy: AlwaysAllow they could be evicted meanwhile.",
        ),
        (Cause::Unready, _) => ("UnreadyPods", format!("Not Ready: {these}"), "Mend those pods."),
        (Cause::Misscheduled, _) => (
            "WiderThanLimit",
            format!("Left out of the scale, on tainted, dead or unwanted nodes: {these}"),
            turn_on_counting,
        ),
        (Cause::DeletedNode, _) => {
            ("WiderThanLimit", format!("Left out of the scale, on deleted nodes: {these}"), turn_on_counting)
        }
        (Cause::Surge, _) => (
            "SurgePods",
            format!("Beyond the scale of {owner}: {these}"),
            "That ends with the rollout, or when the extra pods have terminated.",
        ),
        (Cause::Unmanaged, _) => (
            "UnmanagedPods",
            format!("In no scale, for want of a controller: {these}"),
            "Take them out of its selector.",
        ),
        (Cause::Floor, _) => (
            "BelowMinReplicas",
            format!(
                "{owner} is {} below its floor, {}",
                counted(number, "node"),
                detail.as_deref().unwrap_or_default()
            ),
            "Add nodes for it, or lift the floor: kubectl annotate daemonset NAME daemonset-scale.io/min-replicas-",
        ),
        (Cause::CountDiffers, _) => (
            "CountDiffers",
            format!("The count of {owner} differs: {}", detail.as_deref().unwrap_or_default()),
            "Its controller may not have synced since a node changed. Any annotation on the DaemonSet makes it sync.",
        ),
    };
    let evictions = counted(effect.abs(), "eviction");
    let message = match effect.signum() {
        -1 => format!("{what}. That takes {evictions} from its limit."),
        1 => format!("{what}. That adds {evictions} to its limit."),
        _ => format!("{what}."),
    };
    Finding { pods: pods.clone(), nodes: nodes.clone(), ..Warning.finding(code, message, remedy) }
}

fn always_allow_would_help(entry: &Entry, analysis: &PdbAnalysis) -> bool {
    let mut unready = analysis.pods.iter().filter(|pod| entry.pods.iter().any(|name| name == pod.name()));
    unready.any(|pod| !eviction::answer(pod, &[analysis.pdb]).allowed)
}
