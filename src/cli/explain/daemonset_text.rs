//! The report of `explain` on a DaemonSet, for people.

use k8s_openapi::api::core::v1::Toleration;

use super::daemonset::{BudgetReport, Eviction, Nodes, Placed, Pods, Report};
use crate::{
    cli::{
        inspect::{analysis::limit_text, findings},
        output::{Colour, Page},
    },
    text::{counted, some_of},
};

/// Rows of one table. `-o wide` has them all.
const MOST_ROWS: usize = 20;

pub fn write(report: &Report, page: &mut Page) {
    let Report {
        namespace,
        name,
        replicas,
        status,
        ..
    } = report;
    let desired = status.desired_number_scheduled;
    page.heading(&format!(
        "DaemonSet {namespace}/{name} has a scale of {replicas}"
    ));
    page.line(&if let Some(floor) = report.min_replicas.filter(|floor| *floor > desired) {
        format!("  Its desiredNumberScheduled is {desired}, and its min-replicas annotation sets a floor of {floor}.")
    } else {
        "  That is desiredNumberScheduled: one pod for each node that it wants.".into()
    });
    if let Some(found) = &report.nodes {
        nodes(found, desired, page);
    }
    if let Some(found) = &report.pods {
        pods(found, page);
    }
    if let Some(found) = &report.budgets {
        budgets(found, page);
    }
    if let Some(found) = report.evictions.as_ref().filter(|found| !found.is_empty()) {
        evictions(found, page);
    }
    findings::write(&report.findings, page);
    page.unseen(&report.unseen);
}

fn nodes(nodes: &Nodes, desired: i32, page: &mut Page) {
    page.heading(&format!(
        "Nodes: {} in the cluster, {} wanted",
        nodes.total, nodes.wanted
    ));
    if i32::try_from(nodes.wanted) != Ok(desired) {
        page.line(&format!(
            "  The DaemonSet's status says {desired}. Its controller may not have synced since a node changed."
        ));
    }
    for group in nodes.excluded.iter().take(most_rows(page)) {
        page.line(&format!(
            "  {} left out ({}):",
            counted(group.nodes.len(), "node"),
            some_of(&group.nodes)
        ));
        for cause in &group.causes {
            page.line(&format!("    {} {}", cause.kind, cause.detail));
            if let Some(toleration) = &cause.toleration {
                page.line("      To tolerate it, add to spec.template.spec.tolerations:");
                page.line(&format!("      - {}", as_yaml(toleration)));
            }
        }
    }
    more(nodes.excluded.len(), page);
}

fn pods(pods: &Pods, page: &mut Page) {
    let Pods {
        total,
        linked,
        not_ready,
        leaving,
        ready_not_available: young,
        placed,
        ..
    } = pods;
    let healthy = total - not_ready.len() - leaving.len();
    page.heading(&format!(
        "Pods: {total}, of which {healthy} healthy and {linked} linked"
    ));
    if !leaving.is_empty() {
        page.line(&format!(
            "  Ready, but terminating or evicted: {}",
            some_of(leaving)
        ));
    }
    if !not_ready.is_empty() {
        page.line(&format!("  Not Ready: {}", some_of(not_ready)));
    }
    if !young.is_empty() {
        page.line(&format!(
            "  Ready, but not available until minReadySeconds ({}) pass: {}",
            pods.min_ready_seconds,
            some_of(young)
        ));
        page.line("  A guarded PDB waits for that. To any other, these are already healthy.");
    }
    if !placed.is_empty() {
        let yes_no = |yes| if yes { "yes" } else { "no" }.to_owned();
        let row = |placed: &Placed| {
            let taints = if placed.taints.is_empty() {
                "<none>".into()
            } else {
                placed.taints.join(",")
            };
            vec![
                placed.pod.clone(),
                placed.node.clone(),
                yes_no(placed.misscheduled),
                yes_no(placed.comes_back),
                taints,
            ]
        };
        let heading = [
            "POD",
            "NODE",
            "MISSCHEDULED",
            "COMES BACK IF EVICTED",
            "TAINTS",
        ]
        .map(String::from)
        .to_vec();
        page.table(
            "  ",
            &[heading]
                .into_iter()
                .chain(placed.iter().take(most_rows(page)).map(row))
                .collect::<Vec<_>>(),
        );
        more(placed.len(), page);
    }
}

pub fn budgets(budgets: &[BudgetReport], page: &mut Page) {
    if budgets.is_empty() {
        page.heading("No budget selects its pods");
    }
    for budget in budgets {
        page.heading(&format!(
            "Budget {} ({})",
            budget.name,
            limit_text(budget.limit.as_ref())
        ));
        if budget.uses_fallback {
            page.line(
                "  The fallback completes its status, so its CalculateExpectedPodCountFailed Events are harmless.",
            );
        }
        if let Some(arithmetic) = &budget.arithmetic {
            page.line(&format!(
                "  {}{arithmetic}",
                if budget.sync_failure.is_some() {
                    "Once it recovers: "
                } else {
                    ""
                }
            ));
        }
        if let Some(guard) = &budget.guard {
            guard.write(page);
        }
    }
}

pub fn evictions(evictions: &[Eviction], page: &mut Page) {
    page.heading("Can a pod be evicted now?");
    for Eviction {
        allowed,
        reason,
        pods,
    } in evictions
    {
        let (colour, answer) = if *allowed {
            (Colour::Green, "  Yes")
        } else {
            (Colour::Red, "  No")
        };
        page.labelled(
            colour,
            answer,
            &format!(", for {}: {reason}.", some_of(pods)),
        );
    }
}

/// So that it can be pasted.
fn as_yaml(toleration: &Toleration) -> String {
    let [key, operator, effect] = [&toleration.key, &toleration.operator, &toleration.effect]
        .map(|field| field.as_deref().unwrap_or_default());
    let value = toleration
        .value
        .as_ref()
        .map(|value| format!(" value: {value:?},"))
        .unwrap_or_default();
    format!("{{key: {key:?}, operator: {operator},{value} effect: {effect}}}")
}

fn most_rows(page: &Page) -> usize {
    if page.is_wide { usize::MAX } else { MOST_ROWS }
}

fn more(rows: usize, page: &mut Page) {
    if rows > most_rows(page) {
        page.line(&format!(
            "  and {} more; -o wide lists all",
            rows - MOST_ROWS
        ));
    }
}
