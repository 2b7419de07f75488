//! Findings about the drain guard and the floor.

use k8s_openapi::{apimachinery::pkg::util::intstr::IntOrString, jiff::SignedDuration};

use super::finding::{
    Finding,
    Severity::{Error, Warning},
};
use crate::{
    cli::inspect::{
        analysis::PdbAnalysis, guard::GuardReport, inventory::Inventory, observed::Health,
    },
    guard::rollout_scope,
    k8s::objects::{DaemonSet, Limit, Taint},
    names::{APP, FLOOR_ANNOTATION, GUARD, GUARD_ANNOTATION, IGNORE_UNTIL_ANNOTATION, NAME_LABEL},
    pdb::{
        coverage::Coverage,
        guard_settings,
        install::is_guard_asked_for,
        placement,
        rollouts::{self, Rollout},
        scale,
    },
    text::{counted, some_of},
};

/// As in the alert.
const LONG_RESERVATION: SignedDuration = SignedDuration::from_hours(1);

/// No advice to guard a PDB goes without it.
pub const COST_OF_GUARDING: &str = "Each of its nodes then runs one more pod, and an unhealthy pod that uses up its limit stops the drain of every healthy node.";

pub fn of_guard(report: &GuardReport, inventory: &Inventory) -> Vec<Finding> {
    let namespace = inventory.observed().namespace.as_deref().unwrap_or(APP);
    let mut found = Vec::new();

    if inventory
        .source
        .installed()
        .is_some_and(|install| install.guard_drains)
    {
        let way_out = format!(
            "While no replica runs, one node can go after kubectl -n {namespace} delete pod -l \
             {NAME_LABEL}={GUARD} --field-selector spec.nodeName=NODE."
        );
        found.extend(match report.webhook {
            Health::Broken => Some(Error.finding(
                "GuardWebhookBroken",
                format!(
                    "The drain guard's webhook does not work, so no node with a guard pod can be drained: {}.",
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
            format!("No node with a guard pod can be drained, because {cause}."),
            remedy,
        ));
    }

    found.extend(open_nodes(report, inventory));

    let nodes = report.hidden_from_autoscalers.clone();
    if !nodes.is_empty() {
        let message = format!(
            "Only a finished guard pod holds {} ({}). Drains wait for it, but \
             autoscalers ignore it. The server tries again when they taint the node.",
            counted(nodes.len(), "node"),
            some_of(&nodes)
        );
        let remedy = match &report.refusal {
            Some(refusal) => format!("If an autoscaler removes these nodes, mend this refusal: {refusal}."),
            None => "Free a pod slot there, and a running one follows within ten minutes. A Windows node never gets one.".into(),
        };
        found.push(Finding {
            nodes,
            ..Warning.finding("FinishedGuardPods", message, remedy)
        });
    }

    let old = report
        .reservations
        .iter()
        .flatten()
        .filter(|reserved| inventory.now.duration_since(reserved.since) > LONG_RESERVATION)
        .filter(|reserved| {
            let node = inventory
                .nodes
                .as_ref()
                .and_then(|nodes| nodes.get(&reserved.node));
            node.is_none_or(|node| !node.is_set_aside(inventory.now))
        });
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

pub fn open_nodes(report: &GuardReport, inventory: &Inventory) -> Vec<Finding> {
    let namespace = inventory.observed().namespace.as_deref().unwrap_or(APP);
    let finding = |(reason, nodes): (&str, Vec<String>)| {
        let these = format!("{} ({})", counted(nodes.len(), "node"), some_of(&nodes));
        let message = format!("The drain guard does not hold {these}, because {reason}.");
        let remedy = format!(
            "Remove the cause that it names, or see kubectl -n {namespace} get pods -l {NAME_LABEL}={GUARD}."
        );
        Finding {
            nodes,
            ..Error.finding("UnguardedNodes", message, remedy)
        }
    };
    report
        .unguarded_by_reason()
        .into_iter()
        .map(finding)
        .collect()
}

/// Suggests the guard where a PDB needs it, and says why an annotation has no effect.
pub fn unguarded(analysis: &PdbAnalysis) -> Option<Finding> {
    let PdbAnalysis {
        inventory,
        pdb,
        daemonsets,
        ..
    } = analysis;
    let is_annotated = is_guard_asked_for(pdb, daemonsets.iter().copied());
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
        .find(|daemonset| placement::tolerates(daemonset.pod_spec(), &Taint::of_karpenter()))
        .filter(|_| !analysis.is_unguarded_on_purpose())?;
    let name = &daemonset.metadata.name;
    let message = if inventory.has_karpenter() {
        format!(
            "It paces neither drains nor Karpenter: a drain skips the pods of DaemonSet {name}, and they tolerate Karpenter's taint."
        )
    } else {
        format!(
            "It paces no removal of a node: a drain skips the pods of DaemonSet {name}, and they tolerate an autoscaler's taint."
        )
    };
    let annotate = format!(
        "That suits an agent that only serves its own node; annotate the PDB with {GUARD_ANNOTATION}=false to say so. \
         Otherwise annotate it with {GUARD_ANNOTATION}=true. {COST_OF_GUARDING}"
    );
    let remedy = if inventory.install.guard_drains {
        annotate
    } else {
        format!("{annotate} {turn_on}")
    };
    Some(Warning.finding("PacesNothing", message, remedy))
}

pub fn invalid_annotation(analysis: &PdbAnalysis) -> Option<Finding> {
    if !analysis.is_guarded() {
        return None;
    }
    let mistake = guard_settings::mistake(analysis.pdb)
        .or_else(|| analysis.ask_room(|room| room.mistake.clone())?)?;
    let message = format!("It has no room for a drain or an eviction, because {mistake}.");
    Some(Error.finding(
        "InvalidAnnotation",
        message,
        "Correct or remove that annotation, or label the nodes.",
    ))
}

/// For a limit that allows something, but never all that some node takes down.
pub fn nodes_never_drain(analysis: &PdbAnalysis) -> Option<Finding> {
    let limit = analysis.pdb.limit().filter(|_| analysis.is_guarded())?;
    let remedy = "Widen the limit, or give each DaemonSet a PDB of its own.";
    if analysis.inventory.source.is_files() {
        let Limit::MaxUnavailable(IntOrString::Int(most @ 1..)) = limit else {
            return None;
        };
        let pods = most_on_one_node(&analysis.daemonsets);
        let message = format!(
            "A node has {pods} of its pods, and {limit} never lets them go at once, so no healthy node can be drained."
        );
        return (pods > most.try_into().ok()?)
            .then(|| Warning.finding("NodesNeverDrain", message, remedy));
    }

    let mut stuck = analysis.ask_room(|room| {
        let mut costs = room.count.costs();
        costs.retain(|node, cost| {
            room.mistake.is_none()
                && room.when_whole(None) > 0
                && *cost > room.when_whole(Some(node))
        });
        Vec::from_iter(
            costs
                .into_iter()
                .map(|(node, cost)| (node.to_owned(), cost)),
        )
    })?;
    stuck.sort();
    let (nodes, costs): (Vec<_>, Vec<_>) = stuck.into_iter().unzip();
    let (cause, remedy) = match costs.into_iter().max()? {
        1 => (
            format!("{limit} leaves no room in that zone"),
            "Widen the limit, or add nodes to that zone.",
        ),
        pods => (
            format!("a node has {pods} of its pods, and {limit} never lets them go at once"),
            remedy,
        ),
    };
    let message = format!(
        "While healthy, {} ({}) can never be drained: {cause}.",
        counted(nodes.len(), "node"),
        some_of(&nodes)
    );
    Some(Finding {
        nodes,
        ..Warning.finding("NodesNeverDrain", message, remedy)
    })
}

/// Those that surely share a node, by their node selectors.
fn most_on_one_node(daemonsets: &[&DaemonSet]) -> usize {
    let follows = |other: &DaemonSet, leader: &DaemonSet| {
        let (other, leader) = (other.pod_spec(), leader.pod_spec());
        other.required_terms().is_none()
            && other
                .node_selector
                .iter()
                .all(|(key, value)| leader.node_selector.get(key) == Some(value))
    };
    let followers = |leader: &&DaemonSet| {
        daemonsets
            .iter()
            .filter(|other| follows(other, leader))
            .count()
    };
    daemonsets.iter().map(followers).max().unwrap_or(0)
}

pub fn rollout_waits(analysis: &PdbAnalysis) -> Option<Finding> {
    let inventory = analysis.inventory;
    let (name, why) = analysis.ask(&inventory.install, |coverage| {
        let guarded = Vec::from_iter(Some(coverage).filter(Coverage::is_guarded));
        analysis.daemonsets.iter().find_map(|daemonset| {
            match rollouts::of(daemonset, &guarded, inventory.now)? {
                Rollout::Waits(why) => Some((&daemonset.metadata.name, why)),
                Rollout::HasRoom => None,
            }
        })
    })?;
    let remedy = "It goes on by itself when there is room. To replace one pod now, delete it.";
    Some(Warning.finding(
        "RolloutWaiting",
        format!("DaemonSet {name} has pods left to replace. {why}"),
        remedy,
    ))
}

pub fn rollout_unheld(analysis: &PdbAnalysis) -> Option<Finding> {
    let webhooks = analysis
        .inventory
        .observed()
        .guard_webhooks
        .as_ref()
        .filter(|_| analysis.is_guarded())?;
    let daemonset = analysis
        .daemonsets
        .iter()
        .find(|daemonset| !rollout_scope::holds(webhooks, &daemonset.metadata))?;
    let message = format!(
        "A rollout of DaemonSet {} would not wait, because the server has not listed it in its webhook.",
        daemonset.metadata.name
    );
    Some(Error.finding(
        "RolloutUnguarded",
        message,
        "That takes the leader a moment. If this stays, its log has the cause.",
    ))
}

/// The nodes that are set aside, and those on which that annotation cannot be understood.
pub fn set_aside(inventory: &Inventory) -> Vec<Finding> {
    let nodes = || inventory.nodes.iter().flatten();
    let mut found = Vec::new();
    let aside = Vec::from_iter(nodes().filter(|(_, node)| node.is_set_aside(inventory.now)));
    if !aside.is_empty() {
        let times = aside.iter().filter_map(|(name, node)| {
            Some(format!("{name} until {:.0}", node.set_aside_until()?))
        });
        let message = format!(
            "While they are down, no PDB counts these nodes: {}.",
            some_of(&Vec::from_iter(times))
        );
        let remedy = format!(
            "That ends by itself, or with kubectl annotate node NAME {IGNORE_UNTIL_ANNOTATION}-."
        );
        let nodes = aside.iter().map(|(name, _)| (*name).clone()).collect();
        found.push(Finding {
            nodes,
            ..Warning.finding("NodesSetAside", message, remedy)
        });
    }
    let (nodes, mistakes): (Vec<_>, Vec<_>) = nodes()
        .filter_map(|(name, node)| Some((name.clone(), guard_settings::mistake_on(node)?)))
        .unzip();
    if let Some((node, mistake)) = nodes.first().zip(mistakes.first()) {
        let message = format!("Node {node} is not set aside, because {mistake}.");
        found.push(Finding {
            nodes,
            ..Warning.finding(
                "InvalidIgnoreUntil",
                message,
                "Correct or remove that annotation.",
            )
        });
    }
    found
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
