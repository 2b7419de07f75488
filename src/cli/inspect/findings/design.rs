//! Findings that need only the specs: a PDB that protects nothing, and a rollout that defeats it or hangs.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::finding::{Finding, Severity::Warning};
use crate::{
    cli::inspect::{analysis::PdbAnalysis, inventory::Inventory},
    k8s::objects::{DaemonSet, Limit, Pdb},
    pdb::numbers::{Numbers, scaled},
    text::counted,
};

/// Files do not say how many nodes there will be, so every size up to Kubernetes' own limit is tried.
const MOST_NODES: i64 = 5000;

/// For a PDB that selects no pod at all. On a cluster that is common, so it takes a DaemonSet that it nearly selects.
pub fn selects_nothing(pdb: &Pdb, inventory: &Inventory, is_named: bool) -> Option<Finding> {
    let namespace = &pdb.metadata.namespace;
    let neighbours = || {
        inventory
            .daemonsets
            .iter()
            .flat_map(|all| all.values())
            .filter(|daemonset| daemonset.metadata.namespace == *namespace)
    };
    let mut labels = inventory
        .pods_in(namespace)
        .iter()
        .map(|pod| &pod.metadata.labels)
        .chain(neighbours().map(DaemonSet::pod_labels));
    if inventory.pods.is_none() || labels.any(|labels| pdb.selects(labels)) {
        return None;
    }

    let selector = pdb.spec.selector.as_ref();
    let is_near = |daemonset: &&DaemonSet| {
        daemonset.metadata.name == pdb.metadata.name
            || selector.is_some_and(|selector| selector.nearly_matches(daemonset.pod_labels()))
    };
    let near = neighbours().find(is_near);
    let mut message = match selector {
        Some(selector) => {
            format!(
                "It protects nothing, because its selector {selector} matches no pod in namespace {namespace}."
            )
        }
        None => "It protects nothing, because it has no selector.".into(),
    };
    if let Some(near) = near {
        let labels = Vec::from_iter(
            near.pod_labels()
                .iter()
                .map(|(key, value)| format!("{key}={value}")),
        );
        message += &format!(
            " The pods of DaemonSet {} have {}.",
            near.metadata.name,
            labels.join(",")
        );
    }
    let finding = Warning.finding(
        "ProtectsNothing",
        message,
        "Correct its selector or its namespace, or delete it.",
    );
    let subject = format!("{namespace}/{}", pdb.metadata.name);
    (near.is_some() || is_named || inventory.source.is_files())
        .then_some(Finding { subject, ..finding })
}

pub fn allows_everything(analysis: &PdbAnalysis) -> Option<Finding> {
    let limit = analysis.pdb.limit()?;
    let allows_all = match &limit {
        Limit::MaxUnavailable(most) => {
            matches!(most, IntOrString::String(_)) && scaled(most, 100) >= 100
        }
        Limit::MinAvailable(least) => scaled(least, 100) == 0,
    };
    let message =
        format!("It protects nothing, because {limit} lets every pod be evicted at once.");
    let has_turns = analysis.pdb.metadata.annotations.one_at_a_time.is_some();
    (allows_all && !has_turns).then(|| {
        Warning.finding(
            "ProtectsNothing",
            message,
            "Use a limit such as maxUnavailable: 1.",
        )
    })
}

pub fn wide_rollout(analysis: &PdbAnalysis) -> Option<Finding> {
    let limit = analysis.pdb.limit().filter(|_| !analysis.is_guarded())?;
    let is_files = analysis.inventory.source.is_files();
    analysis.daemonsets.iter().find_map(|daemonset| {
        let rollout = daemonset.rollout_max_unavailable()?;
        let expected = analysis.with_scale.map(|numbers| numbers.expected_pods);
        let desired = i64::from(daemonset.status.desired_number_scheduled);
        // The room under an integer minAvailable depends on the size too much to guess it.
        let sizes = if is_files && analysis.pdb.needs_scale() { 1..=MOST_NODES } else if is_files { return None } else { desired..=desired };
        let (nodes, taken, allowed) = sizes.into_iter().find_map(|nodes| {
            let pods = expected.unwrap_or(nodes);
            let (taken, allowed) = (scaled(&rollout, nodes).min(nodes), Numbers::compute(Some(&limit), pods, pods).disruptions_allowed);
            (allowed > 0 && taken > allowed).then_some((nodes, taken, allowed))
        })?;

        let message = format!(
            "A rollout waits only for a guarded PDB. On {}, that of DaemonSet {} takes \
             down {} at once, where this PDB allows {allowed}.",
            counted(nodes, "node"),
            daemonset.metadata.name,
            counted(taken, "pod"),
        );
        let remedy = "Lower the DaemonSet's spec.updateStrategy.rollingUpdate.maxUnavailable to the PDB's limit, or guard the PDB.";
        Some(Warning.finding("RolloutWiderThanBudget", message, remedy))
    })
}

pub fn stuck_surge(analysis: &PdbAnalysis) -> Option<Finding> {
    analysis
        .daemonsets
        .iter()
        .filter(|daemonset| daemonset.rollout_max_surge().is_some_and(|surge| scaled(&surge, 100) > 0))
        .find_map(|daemonset| {
            let cause = match daemonset.pod_spec().host_port() {
                Some(port) => format!("both need the host port {port}"),
                None if daemonset.pod_spec().repels(daemonset.pod_labels()) => {
                    "its pod anti-affinity keeps them apart".into()
                }
                None => return None,
            };
            let name = &daemonset.metadata.name;
            let message = format!(
                "A rollout of DaemonSet {name} would hang: maxSurge starts the new pod beside the old one, but {cause}."
            );
            Some(Warning.finding("SurgeCannotSchedule", message, "Set its maxSurge to 0 and its maxUnavailable to 1."))
        })
}
