//! Findings about the drain guard and the floor.

use k8s_openapi::jiff::SignedDuration;

use super::finding::{
    Finding,
    Severity::{Error, Warning},
};
use crate::{
    cli::inspect::{
        analysis::PdbAnalysis, guard::GuardReport, inventory::Inventory, observed::Health,
    },
    k8s::objects::Taint,
    names::{APP, FLOOR_ANNOTATION, GUARD, GUARD_ANNOTATION},
    pdb::{install::asks_for_guard, placement, scale},
    text::{counted, some_of},
};

/// As in the alert.
const LONG_RESERVATION: SignedDuration = SignedDuration::from_hours(1);

pub fn of_guard(report: &GuardReport, inventory: &Inventory) -> Vec<Finding> {
    let namespace = inventory.observed().namespace.as_deref().unwrap_or(APP);
    let mut found = Vec::new();

    if inventory
        .source
        .installed()
        .is_some_and(|install| install.guard_drains)
    {
        let way_out = format!(
            "To let one node go meanwhile, cordon it and run kubectl -n {namespace} delete pod {GUARD}-NODE."
        );
        found.extend(match report.webhook {
            Health::Broken => Some(Error.finding(
                "GuardWebhookBroken",
                format!(
                    "The drain guard's webhook does not work, so no guarded node can be drained: {}.",
                    inventory.observed().guard_cause.as_deref().unwrap_or("it has no caBundle")
                ),
                format!("Read the server's logs with kubectl -n {namespace} logs deployment/{APP}. {way_out}"),
            )),
            Health::Absent => Some(Error.finding(
                "GuardWebhookBroken",
                "The drain guard's webhook is missing, so no drain waits for a PDB.",
                "Apply the manifests or the chart again.",
            )),
            Health::Healthy | Health::Unknown => None,
        });
    }
    if let Some(cause) = inventory
        .guard
        .as_ref()
        .and_then(|guard| guard.reservations.as_ref().err())
    {
        let remedy =
            "Apply the manifests or the chart of the running release again, or remove that key.";
        found.push(Error.finding(
            "ReservationsUnreadable",
            format!("No drain is admitted, because {cause}."),
            remedy,
        ));
    }

    for (reason, nodes) in report.unguarded_by_reason() {
        let these = format!("{} ({})", counted(nodes.len(), "node"), some_of(&nodes));
        let message = format!("The drain guard does not hold {these}, because {reason}.");
        let remedy = format!(
            "A guard pod needs a free pod slot on a node that is in service. See kubectl -n {namespace} get pods -l app.kubernetes.io/name={GUARD}."
        );
        found.push(Finding {
            nodes,
            ..Warning.finding("UnguardedNodes", message, remedy)
        });
    }

    let old = report
        .reservations
        .iter()
        .flatten()
        .filter(|reserved| inventory.now.duration_since(reserved.since) > LONG_RESERVATION);
    let nodes = Vec::from_iter(old.map(|reserved| reserved.node.clone()));
    if !nodes.is_empty() {
        let message = format!(
            "For over an hour, a reservation has counted the pods of {} as down.",
            some_of(&nodes)
        );
        let remedy = "Finish that maintenance and run kubectl uncordon, or delete the node.";
        found.push(Finding {
            nodes,
            ..Warning.finding("ReservationHeld", message, remedy)
        });
    }
    found
}

/// Suggests the guard where a PDB needs it, and says why an annotation has no effect.
pub fn unguarded(analysis: &PdbAnalysis) -> Option<Finding> {
    let PdbAnalysis {
        inventory,
        pdb,
        daemonsets,
        ..
    } = analysis;
    let is_annotated = asks_for_guard(&pdb.metadata)
        || daemonsets
            .iter()
            .any(|daemonset| asks_for_guard(&daemonset.metadata));
    let turn_on = "Run the server with --guard-drains=true (chart value guardDrains=true), with this namespace in its scope.";
    if is_annotated {
        // Files do not say how the server runs, so the annotation is taken at its word.
        let is_known = inventory.source.installed().is_some()
            || inventory.source.supposed().guard_drains.is_some();
        let message = "It is annotated for the drain guard, but the guard does not cover it, so drains do not wait for it.";
        return (is_known && !inventory.install.guards(&pdb.metadata.namespace))
            .then(|| Warning.finding("GuardOff", message, turn_on));
    }

    let daemonset = daemonsets
        .iter()
        .find(|daemonset| placement::tolerates(daemonset.pod_spec(), &Taint::of_karpenter()))?;
    let message = format!(
        "It paces neither drains nor Karpenter: a drain skips the pods of DaemonSet {}, and they tolerate Karpenter's taint.",
        daemonset.metadata.name
    );
    let annotate = format!(
        "Annotate the PDB with {GUARD_ANNOTATION}=true, so that the drain guard holds nodes for it."
    );
    let remedy = if inventory.install.guard_drains {
        annotate
    } else {
        format!("{annotate} {turn_on}")
    };
    Some(Warning.finding("PacesNothing", message, remedy))
}

pub fn invalid_floor(analysis: &PdbAnalysis) -> Option<Finding> {
    let (name, mistake) = analysis
        .daemonsets
        .iter()
        .find_map(|daemonset| Some((&daemonset.metadata.name, scale::floor_mistake(daemonset)?)))?;
    let remedy = format!(
        "Set it to a number of pods, as in kubectl annotate daemonset {name} --overwrite {FLOOR_ANNOTATION}=4."
    );
    Some(Warning.finding(
        "InvalidMinReplicas",
        format!("On DaemonSet {name}, {mistake}."),
        remedy,
    ))
}
