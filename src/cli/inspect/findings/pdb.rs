//! Findings about one PDB: its state, its selector, and what the link would do to its pods.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::{
    design,
    finding::{
        Finding,
        Severity::{Error, Warning},
    },
    guard, pods,
};
use crate::{
    cli::inspect::{
        accounting::Accounting,
        analysis::{Other, PdbAnalysis, State},
        inventory::is_linked,
        observed::Health,
    },
    k8s::objects::{Limit, Pod},
    names::{APP, GUARD_ANNOTATION, LINK_ANNOTATION},
    pdb::{
        numbers::{Numbers, scaled},
        sync_failure::{self, NoScale, blames_another_owner},
    },
    text::{counted, some_of},
};

const HANDS_OFF: &str = "The hands-off install (link=off) changes no pod";

pub fn of_pdb(analysis: &PdbAnalysis) -> Vec<Finding> {
    let accounting = Accounting::of(analysis);
    let mut found = Vec::from_iter(state(analysis));
    found.extend(never_allows(analysis, accounting.as_ref()));
    found.extend(
        accounting
            .iter()
            .flat_map(|accounting| &accounting.causes)
            .map(|entry| pods::of_entry(entry, analysis)),
    );
    let checks = [
        nudge_refused,
        too_wide_to_read,
        no_scale,
        mixed,
        two_budgets,
        link_refused,
        unlink_refused,
        link_hazard,
        design::allows_everything,
        design::wide_rollout,
        design::stuck_surge,
        odd_annotation,
        guard::unguarded,
        guard::invalid_annotation,
        guard::nodes_never_drain,
        guard::invalid_floor,
        guard::rollout_waits,
        guard::rollout_unheld,
    ];
    found.extend(checks.into_iter().filter_map(|check| check(analysis)));
    found
        .into_iter()
        .map(|finding| Finding {
            subject: analysis.subject(),
            ..finding
        })
        .collect()
}

fn state(analysis: &PdbAnalysis) -> Option<Finding> {
    let status = &analysis.pdb.status;
    let is_live = !analysis.inventory.source.is_files();
    if is_live && let Some(failure) = status.sync_failure() {
        return Some(Error.finding(
            "SyncFailed",
            format!("It refuses every eviction: {failure}."),
            way_out(analysis),
        ));
    }
    if !analysis.is_served {
        let message = "With these flags it gets no scale, so it would turn SyncFailed and refuse every eviction.";
        return Some(Error.finding("WouldFail", message, way_out(analysis)));
    }
    let due = analysis.with_scale?;
    let check_again = "If this stays, the disruption controller is not running or is held up.";
    match analysis.state() {
        State::Stale => {
            let has = counted(status.expected_pods, "pod");
            Some(Error.finding(
                "Stale",
                format!(
                    "It expects {has}, and the scales add up to {}.",
                    due.expected_pods
                ),
                way_out(analysis),
            ))
        }
        State::Pending => Some(Warning.finding(
            "NotObserved",
            "Its spec has changed, and it refuses evictions until it is computed again.",
            check_again,
        )),
        _ if due != Numbers::of(status) => {
            let message = format!(
                "Its status counts {} healthy and allows {}, where its pods now give {} and {}.",
                status.current_healthy,
                status.disruptions_allowed,
                due.current_healthy,
                due.disruptions_allowed
            );
            Some(Warning.finding("StatusLags", message, check_again))
        }
        _ => None,
    }
}

fn way_out(analysis: &PdbAnalysis) -> String {
    let PdbAnalysis { inventory, pdb, .. } = analysis;
    let lacks_daemonset = inventory.daemonsets.is_some()
        && analysis
            .daemonset_pods()
            .any(|pod| inventory.daemonset(pod).is_none());
    if analysis.others.values().any(lacks_scale) {
        "Take the pods whose owner has no scale out of its selector.".into()
    } else if inventory.observed().api_service == Health::Broken {
        "Fix the APIService, as its finding says. The PDB then recovers by itself.".into()
    } else if inventory.observed().fallback_webhook == Health::Broken && analysis.is_served {
        "Fix the webhook, as its finding says. The PDB then recovers by itself.".into()
    } else if inventory.source.are_flags_unknown() {
        format!("Ask an administrator whether {APP} covers this namespace and this PDB.")
    } else if !analysis.is_served {
        "It is left out. Bring its namespace into --include-namespaces and out of --exclude-namespaces, \
         or use an integer minAvailable."
            .into()
    } else if let Some(limit) = too_many_owners(analysis) {
        format!("Narrow its selector: {limit}.")
    } else if inventory.nudge_refusals.contains_key(&pdb.metadata.uid) {
        "Nothing can wake the disruption controller for it; see the finding NudgeRefused.".into()
    } else if inventory.observed().api_service == Health::Absent
        && !inventory.observed().is_webhook_only
    {
        format!("Install {APP}.")
    } else if inventory
        .source
        .installed()
        .is_some_and(|installed| !analysis.is_served_under(&installed))
    {
        "The installed flags leave it out, and the supposed ones would cover it.".into()
    } else if lacks_daemonset || pdb.status.sync_failure().is_some_and(blames_another_owner) {
        "The owner of a selected pod is gone or cannot be read. Delete that pod, or take it out of the selector.".into()
    } else {
        "This can last a few seconds after an install. If it stays, check that kube-apiserver calls the fallback webhook \
         for this namespace, and read the server's logs."
            .into()
    }
}

fn never_allows(analysis: &PdbAnalysis, accounting: Option<&Accounting>) -> Option<Finding> {
    let remedy = "Use maxUnavailable: 1 or more, unless blocking is the aim.";
    let pods = counted(analysis.pods.len(), "pod");
    let pods = if analysis.inventory.source.is_files() {
        "its pods".into()
    } else {
        format!("its {pods}")
    };
    let Some(limit) = analysis.pdb.limit() else {
        let message = format!(
            "It sets neither maxUnavailable nor minAvailable, so none of {pods} can be evicted."
        );
        return Some(Warning.finding("NeverAllows", message, remedy));
    };
    let blocks_any_number = match &limit {
        Limit::MaxUnavailable(most) => scaled(most, 100) == 0,
        Limit::MinAvailable(least) => {
            matches!(least, IntOrString::String(_)) && scaled(least, 100) >= 100
        }
    };
    let blocks_these = accounting.is_some_and(|accounting| accounting.limit_allows == 0)
        && !analysis.pods.is_empty();
    let message = format!(
        "With {limit} it allows no eviction even when all of {pods} are healthy, so it blocks node removal."
    );
    (blocks_any_number || blocks_these).then(|| Warning.finding("NeverAllows", message, remedy))
}

fn nudge_refused(analysis: &PdbAnalysis) -> Option<Finding> {
    let words = analysis
        .inventory
        .nudge_refusals
        .get(&analysis.pdb.metadata.uid)?;
    let remedy =
        format!("Make the PDB pass that rule, or exempt the ServiceAccount {APP} from it.");
    Some(Error.finding(
        "NudgeRefused",
        format!("{}.", words.trim_end_matches('.')),
        remedy,
    ))
}

/// The limit that it is past, if the fallback is to complete it.
fn too_many_owners(analysis: &PdbAnalysis) -> Option<String> {
    analysis.ask(&analysis.inventory.install, |coverage| {
        let controllers = Vec::from_iter(
            coverage
                .other_controllers()
                .into_iter()
                .map(|(owner, _)| owner.clone()),
        );
        if coverage.is_served() {
            sync_failure::too_many_owners(&controllers)
        } else {
            None
        }
    })
}

fn too_wide_to_read(analysis: &PdbAnalysis) -> Option<Finding> {
    let message = format!("It allows no eviction: {}.", too_many_owners(analysis)?);
    Some(Warning.finding(
        "TooManyOwners",
        message,
        "Give the DaemonSet a PDB of its own.",
    ))
}

fn lacks_scale(other: &Other) -> bool {
    matches!(
        other.replicas,
        Some(Err(NoScale::NoSubresource(_) | NoScale::UnknownKind))
    )
}

fn others(analysis: &PdbAnalysis, is_breaking: bool) -> Option<String> {
    let chosen = analysis
        .others
        .values()
        .filter(|other| (lacks_scale(other) && analysis.pdb.needs_scale()) == is_breaking);
    let names: Vec<_> = chosen
        .map(|other| format!("{} {}", other.workload.kind, other.workload.name))
        .collect();
    (!names.is_empty()).then(|| some_of(&names))
}

fn no_scale(analysis: &PdbAnalysis) -> Option<Finding> {
    let message = format!(
        "It also selects pods of {}, with no scale, so it cannot be computed.",
        others(analysis, true)?
    );
    Some(Warning.finding(
        "OwnerWithoutScale",
        message,
        "Narrow its selector, or use an integer minAvailable.",
    ))
}

fn mixed(analysis: &PdbAnalysis) -> Option<Finding> {
    let others = others(analysis, false)?;
    let daemonsets = some_of(&analysis.daemonset_names());
    let message = format!(
        "It selects pods of {others} and of DaemonSet {daemonsets}, and counts them as one pool."
    );
    Some(Warning.finding(
        "MixedOwners",
        message,
        "If that is an accident, add a label to its selector that only one has.",
    ))
}

fn two_budgets(analysis: &PdbAnalysis) -> Option<Finding> {
    let all = analysis
        .pods
        .iter()
        .flat_map(|pod| analysis.inventory.pdbs_of(pod))
        .map(|pdb| &pdb.metadata.name);
    let rivals = Vec::from_iter(
        all.filter(|name| **name != analysis.pdb.metadata.name)
            .collect::<BTreeSet<_>>(),
    );
    let message = format!(
        "It shares pods with {}, and a pod under two PDBs can never be evicted.",
        some_of(&rivals)
    );
    (!rivals.is_empty()).then(|| {
        Warning.finding(
            "TwoBudgets",
            message,
            "Change the selectors so that each pod has one PDB.",
        )
    })
}

/// The first pod that has or would get the link, and shows this.
fn linked_pod<'a, T>(
    analysis: &PdbAnalysis<'a>,
    shows: impl Fn(&'a Pod) -> Option<T>,
) -> Option<T> {
    let inventory = analysis.inventory;
    let install = &inventory.install;
    let gets_link = |pod: &Pod| {
        if inventory.source.are_flags_unknown() {
            is_linked(pod)
        } else {
            inventory.wants_link(install, pod)
        }
    };
    analysis
        .daemonset_pods()
        .filter(|pod| shows(pod).is_some())
        .find(|pod| gets_link(pod))
        .and_then(shows)
}

fn link_refused(analysis: &PdbAnalysis) -> Option<Finding> {
    let refusals = &analysis.inventory.link_refusals;
    let (name, refusal) = analysis.daemonsets.iter().find_map(|daemonset| {
        Some((
            &daemonset.metadata.name,
            refusals.get(&daemonset.metadata.uid)?,
        ))
    })?;
    let message =
        format!("Admission refuses a pod of DaemonSet {name} with the link on it: {refusal}.");
    let remedy = format!("The fallback keeps the PDB right. {HANDS_OFF}, and avoids the refusals.");
    Some(Warning.finding("LinkRefused", message, remedy))
}

fn unlink_refused(analysis: &PdbAnalysis) -> Option<Finding> {
    let refusals = &analysis.inventory.unlink_refusals;
    let (name, refusal) = analysis.daemonsets.iter().find_map(|daemonset| {
        Some((
            &daemonset.metadata.name,
            refusals.get(&daemonset.metadata.uid)?,
        ))
    })?;
    let message = format!(
        "Admission refuses to unlink the pods of DaemonSet {name}, so a drain would evict them \
         and an uninstall would leave the link: {refusal}."
    );
    let remedy = format!(
        "Exempt the ServiceAccount {APP} from that rule. Until then, drain with --pod-selector \
         '!pod-template-generation'."
    );
    Some(Warning.finding("UnlinkRefused", message, remedy))
}

fn link_hazard(analysis: &PdbAnalysis) -> Option<Finding> {
    const COPY_THEIR_OWNER: [&str; 3] = [
        "node-feature-discovery",
        "nvidia/k8s-device-plugin",
        "gpu-feature-discovery",
    ];
    let hazard = linked_pod(analysis, |pod| {
        if let Some(image) = pod
            .spec
            .images()
            .find(|image| COPY_THEIR_OWNER.iter().any(|name| image.contains(name)))
        {
            Some(format!(
                "{image} can copy its pod's owner onto other objects, which an uninstall then leaves uncollected"
            ))
        } else {
            pod.metadata
                .labels
                .get("linkerd.io/control-plane-ns")
                .map(|_| {
                    "Linkerd attributes a linked pod's traffic to the pod, not to its DaemonSet"
                        .into()
                })
        }
    })?;
    Some(Warning.finding(
        "LinkHazard",
        format!("The link has a side effect here: {hazard}."),
        format!("{HANDS_OFF}, and avoids this."),
    ))
}

fn odd_annotation(analysis: &PdbAnalysis) -> Option<Finding> {
    for object in [&analysis.pdb.metadata].into_iter().chain(
        analysis
            .daemonsets
            .iter()
            .map(|daemonset| &daemonset.metadata),
    ) {
        let annotations = &object.annotations;
        for (name, value) in [
            (LINK_ANNOTATION, annotations.link.as_deref()),
            (GUARD_ANNOTATION, annotations.guard_drains.as_deref()),
        ] {
            if let Some(value) = value.filter(|value| !["true", "false"].contains(value)) {
                let message = format!(
                    "{name} on {} is {value:?}, which is taken as \"false\".",
                    object.name
                );
                return Some(Warning.finding(
                    "UnknownAnnotationValue",
                    message,
                    "Set it to \"true\" or \"false\".",
                ));
            }
        }
    }
    None
}
