//! Findings about the install.

use k8s_openapi::jiff::SignedDuration;

use super::finding::{
    Finding,
    Severity::{Error, Warning},
};
use crate::{
    cli::inspect::{inventory::Inventory, observed::Health},
    names::{API_SERVICE, APP},
    pdb::install::Mode,
    text::{counted, some_of},
};

const EXPIRY_NOTICE: SignedDuration = SignedDuration::from_hours(7 * 24);
const REAPPLY: &str = "Apply the manifests or the chart again.";

pub fn of_install(inventory: &Inventory, left_linked: &[String]) -> Vec<Finding> {
    let checks = [
        api_service(inventory),
        webhook(inventory),
        eviction_check(inventory),
        cordon_webhook(inventory),
        certificate(inventory),
        replicas_share_node(inventory),
    ];
    checks
        .into_iter()
        .chain([pods_left_linked(inventory, left_linked)])
        .flatten()
        .collect()
}

fn read_logs(inventory: &Inventory) -> String {
    let namespace = inventory.observed().namespace.as_deref().unwrap_or(APP);
    format!("Look at the pods and their logs: kubectl -n {namespace} logs deployment/{APP}")
}

fn api_service(inventory: &Inventory) -> Option<Finding> {
    let message = format!(
        "The APIService {API_SERVICE} is not available: {}.",
        inventory.observed().cause.as_ref()?
    );
    let remedy = if message.contains("x509") {
        format!(
            "Its caBundle must have the CA of the served certificate, which must be valid for {APP}.NAMESPACE.svc. {}",
            read_logs(inventory)
        )
    } else {
        read_logs(inventory)
    };
    Some(Error.finding("APIServiceUnavailable", message, remedy))
}

fn webhook(inventory: &Inventory) -> Option<Finding> {
    let observed = inventory.observed();
    let install = inventory.source.installed()?;
    let effect = if install.link == Mode::Off {
        "so DaemonSet PDBs fail"
    } else {
        "so a PDB fails while any of its pods is unlinked"
    };
    match observed.fallback_webhook {
        Health::Absent => Some(Error.finding(
            "WebhookBroken",
            format!("The webhook is missing, {effect}."),
            REAPPLY,
        )),
        Health::Broken => Some(Error.finding(
            "WebhookBroken",
            match &observed.webhook_cause {
                Some(cause) => format!("The webhook does not work, {effect}: {cause}."),
                None => format!("The webhook has no caBundle, {effect}."),
            },
            read_logs(inventory),
        )),
        Health::Healthy | Health::Unknown => None,
    }
}

fn eviction_check(inventory: &Inventory) -> Option<Finding> {
    inventory.source.installed()?;
    let observed = inventory.observed();
    let (message, remedy) = match observed.eviction_webhook {
        Health::Absent => (
            "The eviction check is missing, so an eviction can go over a limit.".into(),
            REAPPLY.into(),
        ),
        Health::Broken => {
            let cause = observed
                .eviction_cause
                .as_deref()
                .unwrap_or("it has no caBundle");
            (
                format!(
                    "The eviction check does not work, so it lets no DaemonSet's PDB evict: {cause}."
                ),
                read_logs(inventory),
            )
        }
        Health::Healthy | Health::Unknown => return None,
    };
    Some(Error.finding("EvictionCheckBroken", message, remedy))
}

fn cordon_webhook(inventory: &Inventory) -> Option<Finding> {
    inventory
        .source
        .installed()
        .filter(|install| install.links())?;
    let message = "The cordon webhook is missing or has no caBundle, so a drain can evict a pod before it is unlinked.";
    matches!(
        inventory.observed().cordon_webhook,
        Health::Absent | Health::Broken
    )
    .then(|| Warning.finding("CordonWebhookBroken", message, REAPPLY))
}

fn replicas_share_node(inventory: &Inventory) -> Option<Finding> {
    if inventory.observed().keeps_a_replica
        && inventory
            .nodes
            .as_ref()
            .is_some_and(|nodes| nodes.len() == 1)
    {
        return Some(Warning.finding(
            "ReplicasShareNode",
            "The cluster has one node, so the server's own PDB holds its drain for good: an evicted replica has nowhere to start.",
            "Set the chart value replicas=1, or scale the server's Deployment to 1. On a guarded node, also delete the guard pod after the cordon.",
        ));
    }
    let [first, others @ ..] = inventory.observed().replica_nodes.as_slice() else {
        return None;
    };
    if others.is_empty() || others.iter().any(|node| node != first) {
        return None;
    }
    let message = format!(
        "Every replica is on node {first}. Without that node, evictions and guarded drains stop."
    );
    let namespace = &inventory.install.namespace;
    let remedy = format!(
        "Once another node can run one, run kubectl -n {namespace} rollout restart deployment/{APP}."
    );
    Some(Warning.finding("ReplicasShareNode", message, remedy))
}

fn certificate(inventory: &Inventory) -> Option<Finding> {
    let expiry = inventory.observed().expiry?;
    let left = expiry.duration_since(inventory.now);
    if left.is_negative() {
        Some(Error.finding(
            "CertificateExpired",
            format!("The certificate expired at {expiry}."),
            read_logs(inventory),
        ))
    } else if left < EXPIRY_NOTICE {
        Some(Warning.finding(
            "CertificateExpiring",
            format!("The certificate expires at {expiry}."),
            read_logs(inventory),
        ))
    } else {
        None
    }
}

fn pods_left_linked(inventory: &Inventory, left_linked: &[String]) -> Option<Finding> {
    if left_linked.is_empty() {
        return None;
    }
    let pods = format!(
        "{} ({})",
        counted(left_linked.len(), "pod"),
        some_of(left_linked)
    );
    let finding = if inventory.observed().api_service == Health::Absent {
        let message = format!(
            "The APIService is gone, but the link is still on {pods}. They could outlive their DaemonSet."
        );
        Error.finding("PodsLeftLinked", message, format!("Run {APP} unlink."))
    } else if inventory
        .source
        .installed()
        .is_some_and(|install| install.link == Mode::Off)
    {
        Warning.finding(
            "PodsLeftLinked",
            format!("Linking is off, but the link is still on {pods}."),
            format!("Run {APP} unlink."),
        )
    } else {
        let remedy = "The server unlinks within seconds. If this stays, look for a LinkFailed Event on their DaemonSet.";
        Warning.finding(
            "PodsLeftLinked",
            format!("The link should no longer be on {pods}."),
            remedy,
        )
    };
    Some(Finding {
        pods: left_linked.to_vec(),
        ..finding
    })
}
