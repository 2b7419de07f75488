//! The report of `check`, for people.

use super::report::{BudgetReport, BudgetSpec, FilesReport, InstallReport, Report, Verdict};
use crate::{
    cli::{
        inspect::{
            analysis::limit_text,
            findings::{self, Finding},
            observed::Health,
        },
        output::{Colour, Page},
    },
    names::GUARD_ANNOTATION,
    pdb::numbers::Numbers,
    text::{counted, some_of},
};

const SPEC_COLUMNS: [&str; 4] = ["NAMESPACE", "NAME", "DAEMONSETS", "LIMIT"];
const LIVE_COLUMNS: [&str; 7] = [
    "STATE",
    "EXPECTED",
    "HEALTHY",
    "DESIRED",
    "ALLOWED",
    "LINKED",
    "DRAINS-WAIT",
];
const WIDE_COLUMNS: [&str; 2] = ["LIMIT-ALLOWS", "COMPUTED-BY"];
const ARROW: &str = "->";

pub fn write(report: &Report, page: &mut Page) {
    match (report.budgets.as_deref(), &report.namespace) {
        (None, _) => {}
        (Some([]), None) => page.line("No budget selects DaemonSet pods."),
        (Some([]), Some(namespace)) => page.line(&format!(
            "No budget selects DaemonSet pods in namespace {namespace}."
        )),
        (Some(budgets), namespace) => table(budgets, namespace.is_none(), page),
    }
    page.heading("Install");
    page.table("  ", &install(&report.install));
    match &report.guard {
        Some(guard) => {
            guard.write(page);
            unguarded(report.budgets.as_deref().unwrap_or_default(), page);
        }
        None if report.install.flags_known => {
            page.line("  With --guard-drains=false, a drain does not wait for these PDBs.")
        }
        None => {}
    }
    findings::write(&report.findings, page);
    page.unseen(&report.unseen);
    verdict(
        report.verdict,
        &report.findings,
        report.budgets.iter().flatten().count(),
        page,
    );
}

fn unguarded(budgets: &[BudgetReport], page: &mut Page) {
    let specs = budgets
        .iter()
        .map(|budget| &budget.spec)
        .filter(|spec| !spec.guarded && !spec.left_out);
    let is_undecided = specs.clone().any(|spec| !spec.is_unguarded_on_purpose);
    let names = Vec::from_iter(specs.map(|spec| format!("{}/{}", spec.namespace, spec.name)));
    if !names.is_empty() {
        page.line(&format!("  Drains do not wait for {}.", some_of(&names)));
    }
    if is_undecided {
        page.line(&format!(
            "  If other nodes depend on such pods, annotate the PDB with {GUARD_ANNOTATION}=true."
        ));
        page.line(&format!("  {}", findings::COST_OF_GUARDING));
    }
}

pub fn write_for_files(report: &FilesReport, page: &mut Page) {
    let heading = SPEC_COLUMNS
        .into_iter()
        .chain(["NEEDS-DAEMONSET-SCALE", "DRAINS-WAIT"])
        .map(String::from)
        .collect();
    let row = |budget: &BudgetSpec| {
        spec_cells(budget)
            .into_iter()
            .chain([budget.needs_scale, budget.guarded].map(yes_or_no))
            .collect()
    };
    if report.budgets.is_empty() {
        page.line("No budget selects DaemonSet pods.");
    } else {
        page.table(
            "",
            &Vec::from_iter([heading].into_iter().chain(report.budgets.iter().map(row))),
        );
    }
    findings::write(&report.findings, page);
    page.unseen(&report.unseen);
    verdict(report.verdict, &report.findings, report.budgets.len(), page);
}

fn verdict(verdict: Verdict, findings: &[Finding], examined: usize, page: &mut Page) {
    page.gap();
    match verdict {
        Verdict::Healthy if findings.is_empty() && examined == 0 => {
            page.line("No PDB was examined, and nothing else is wrong.")
        }
        Verdict::Healthy if findings.is_empty() => page.labelled(Colour::Green, "Healthy", "."),
        Verdict::Healthy => page.labelled(
            Colour::Yellow,
            &counted(findings.len(), "warning"),
            ", and no error.",
        ),
        Verdict::Broken => page.labelled(Colour::Red, "Broken", "."),
        Verdict::Incomplete => page.labelled(
            Colour::Yellow,
            "Incomplete",
            ": nothing that could be seen is broken.",
        ),
    }
}

fn table(budgets: &[BudgetReport], has_namespaces: bool, page: &mut Page) {
    let heading = SPEC_COLUMNS
        .into_iter()
        .chain(LIVE_COLUMNS)
        .chain(WIDE_COLUMNS)
        .map(String::from)
        .collect();
    let mut rows: Vec<Vec<String>> = [heading]
        .into_iter()
        .chain(budgets.iter().map(row))
        .collect();
    for row in &mut rows {
        if !page.is_wide {
            row.truncate(SPEC_COLUMNS.len() + LIVE_COLUMNS.len());
        }
        if !has_namespaces {
            row.remove(0);
        }
    }
    page.table("", &rows);
    if rows.iter().flatten().any(|cell| cell.contains(ARROW)) {
        page.line(&format!("(now{ARROW}with daemonset-scale at work)"));
    }
    if budgets.iter().any(|budget| budget.uses_fallback) {
        page.line("The fallback completes PDBs with unlinked pods. Their CalculateExpectedPodCountFailed Events are harmless.");
    }
}

fn yes_or_no(holds: bool) -> String {
    if holds { "yes" } else { "no" }.into()
}

fn spec_cells(spec: &BudgetSpec) -> [String; 4] {
    [
        spec.namespace.clone(),
        spec.name.clone(),
        spec.daemon_sets.join(","),
        limit_text(spec.limit.as_ref()),
    ]
}

fn row(budget: &BudgetReport) -> Vec<String> {
    let number =
        |field: fn(Numbers) -> i64| change(field(budget.now), budget.with_scale.map(field));
    let unknown = || "<unknown>".to_owned();
    let cells = [
        format!("{:?}", budget.state),
        number(|numbers| numbers.expected_pods),
        number(|numbers| numbers.current_healthy),
        number(|numbers| numbers.desired_healthy),
        number(|numbers| numbers.disruptions_allowed),
        budget
            .pods_linked
            .map_or_else(unknown, |linked| change(linked, budget.pods_to_link)),
        yes_or_no(budget.spec.guarded),
        budget
            .accounting
            .as_ref()
            .map_or_else(unknown, |accounting| accounting.limit_allows.to_string()),
        if budget.uses_fallback {
            "fallback"
        } else {
            "controller"
        }
        .into(),
    ];
    spec_cells(&budget.spec).into_iter().chain(cells).collect()
}

fn change<T: PartialEq + std::fmt::Display>(now: T, then: Option<T>) -> String {
    then.filter(|then| *then != now)
        .map_or_else(|| now.to_string(), |then| format!("{now}{ARROW}{then}"))
}

fn install(install: &InstallReport) -> Vec<Vec<String>> {
    let health = |health| match health {
        Health::Healthy => "healthy",
        Health::Broken => "broken",
        Health::Absent => "not installed",
        Health::Unknown => "<unknown>",
    };
    let api_service = if install.webhook_only {
        "none (webhook-only install)"
    } else {
        health(install.api_service)
    };
    let rows = [
        ("APIService", Some(api_service.to_owned())),
        ("Webhook", Some(health(install.webhook).to_owned())),
        (
            "Eviction check",
            Some(health(install.eviction_check).to_owned()),
        ),
        (
            "Certificate expires",
            install
                .certificate_expiry
                .as_ref()
                .map(|time| time.0.to_string()),
        ),
        (
            "Pods left linked",
            install.pods_left_linked.map(|count| count.to_string()),
        ),
        (
            "Computed for",
            Some(if install.flags_known {
                flags(install)
            } else {
                "the default flags".into()
            }),
        ),
    ];
    rows.into_iter()
        .filter_map(|(label, value)| Some(vec![format!("{label}:"), value?]))
        .collect()
}

fn flags(install: &InstallReport) -> String {
    let mut flags = vec![
        format!("--link={}", install.link),
        format!("--guard-drains={}", install.guard_drains),
    ];
    for (flag, names) in [
        ("include", &install.include_namespaces),
        ("exclude", &install.exclude_namespaces),
    ] {
        flags.extend(
            (!names.is_empty()).then(|| format!("--{flag}-namespaces={}", names.join(","))),
        );
    }
    flags.join(" ")
}
