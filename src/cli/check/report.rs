//! What `check` reports. The JSON form of these types is a public contract.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Serialize;

use crate::{
    cli::inspect::{
        accounting::Accounting,
        analysis::{PdbAnalysis, State},
        findings::{Finding, Severity},
        guard::GuardReport,
        inventory::{Inventory, is_linked},
        observed::Health,
    },
    k8s::objects::Limit,
    pdb::{install::Mode, numbers::Numbers},
};

#[derive(Serialize)]
pub struct Report {
    pub verdict: Verdict,
    /// `None` for all.
    #[serde(skip)]
    pub namespace: Option<String>,
    pub install: InstallReport,
    /// `None` if they could not be read.
    pub budgets: Option<Vec<BudgetReport>>,
    /// Only where the drain guard is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guard: Option<GuardReport>,
    pub findings: Vec<Finding>,
    pub unseen: Vec<String>,
}

#[derive(Serialize)]
pub struct FilesReport {
    pub verdict: Verdict,
    pub budgets: Vec<BudgetSpec>,
    pub findings: Vec<Finding>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unseen: Vec<String>,
}

#[derive(Clone, Copy, Serialize)]
pub enum Verdict {
    Healthy,
    Broken,
    Incomplete,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct InstallReport {
    pub api_service: Health,
    pub webhook: Health,
    pub eviction_check: Health,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub webhook_only: bool,
    pub certificate_expiry: Option<Time>,
    /// If false, the flags below are those of the default install, and nothing was concluded from them.
    pub flags_known: bool,
    pub link: Mode,
    pub guard_drains: bool,
    pub include_namespaces: Vec<String>,
    pub exclude_namespaces: Vec<String>,
    pub pods_left_linked: Option<usize>,
}

/// What needs no live state.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BudgetSpec {
    pub namespace: String,
    pub name: String,
    pub daemon_sets: Vec<String>,
    pub limit: Option<Limit>,
    pub needs_scale: bool,
    pub left_out: bool,
    /// Whether drains wait for it.
    pub guarded: bool,
    #[serde(skip)]
    pub is_unguarded_on_purpose: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BudgetReport {
    #[serde(flatten)]
    pub spec: BudgetSpec,
    pub state: State,
    pub now: Numbers,
    pub with_scale: Option<Numbers>,
    pub uses_fallback: bool,
    pub accounting: Option<Accounting>,
    pub pods_linked: Option<usize>,
    pub pods_to_link: Option<usize>,
}

impl Verdict {
    fn of(findings: &[Finding], is_incomplete: bool) -> Self {
        if findings
            .iter()
            .any(|finding| finding.severity == Severity::Error)
        {
            Self::Broken
        } else if is_incomplete {
            Self::Incomplete
        } else {
            Self::Healthy
        }
    }
}

impl Report {
    pub fn new(
        inventory: &Inventory,
        namespace: Option<&str>,
        analyses: &[PdbAnalysis],
        guard: Option<GuardReport>,
        findings: Vec<Finding>,
        pods_left_linked: Option<usize>,
    ) -> Self {
        let install = &inventory.install;
        let install = InstallReport {
            api_service: inventory.observed().api_service,
            webhook: inventory.observed().fallback_webhook,
            eviction_check: inventory.observed().eviction_webhook,
            webhook_only: inventory.observed().is_webhook_only,
            certificate_expiry: inventory.observed().expiry.map(Time),
            flags_known: !inventory.source.are_flags_unknown(),
            link: install.link,
            guard_drains: install.guard_drains,
            include_namespaces: install.scope.include.clone().unwrap_or_default(),
            exclude_namespaces: install.scope.exclude.clone(),
            pods_left_linked,
        };
        Self {
            verdict: Verdict::of(&findings, inventory.unseen.is_incomplete),
            namespace: namespace.map(Into::into),
            install,
            guard,
            budgets: inventory
                .pdbs
                .as_ref()
                .map(|_| analyses.iter().map(BudgetReport::of).collect()),
            findings,
            unseen: inventory.unseen.notes.clone(),
        }
    }
}

impl FilesReport {
    pub fn new(inventory: &Inventory, analyses: &[PdbAnalysis], findings: Vec<Finding>) -> Self {
        Self {
            verdict: Verdict::of(&findings, inventory.unseen.is_incomplete),
            unseen: inventory.unseen.notes.clone(),
            budgets: analyses.iter().map(BudgetSpec::of).collect(),
            findings,
        }
    }
}

impl BudgetSpec {
    fn of(analysis: &PdbAnalysis) -> Self {
        Self {
            namespace: analysis.pdb.metadata.namespace.clone(),
            name: analysis.pdb.metadata.name.clone(),
            daemon_sets: analysis.daemonset_names(),
            limit: analysis.pdb.limit(),
            needs_scale: analysis.pdb.needs_scale(),
            left_out: analysis.is_left_out(),
            is_unguarded_on_purpose: analysis.is_unguarded_on_purpose(),
            guarded: analysis.is_guarded(),
        }
    }
}

impl BudgetReport {
    fn of(analysis: &PdbAnalysis) -> Self {
        let PdbAnalysis {
            inventory, pods, ..
        } = analysis;
        let install = &inventory.install;
        let sees_pods = inventory.pods.is_some();
        let to_link = || {
            pods.iter()
                .filter(|pod| inventory.should_be_linked(install, pod))
                .count()
        };
        Self {
            spec: BudgetSpec::of(analysis),
            state: analysis.state(),
            now: Numbers::of(&analysis.pdb.status),
            with_scale: analysis.with_scale,
            uses_fallback: analysis.uses_fallback(),
            accounting: Accounting::of(analysis),
            pods_linked: sees_pods.then(|| pods.iter().filter(|pod| is_linked(pod)).count()),
            pods_to_link: (sees_pods && !inventory.source.are_flags_unknown()).then(to_link),
        }
    }
}
