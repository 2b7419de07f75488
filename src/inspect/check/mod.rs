//! `daemonset-scale check`: every budget that selects DaemonSet pods, and the health of the install.

mod findings;
mod text;

use std::process::ExitCode;

use anyhow::Result;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Serialize;

use self::findings::{Finding, Severity};
use super::{
    Common,
    arithmetic::Numbers,
    install::Health,
    output,
    standing::Standing,
    survey::{Survey, Unseen},
};
use crate::{
    cli::COULD_NOT_RUN,
    cluster::Query,
    link::{references, rule::Mode},
    model::{Limit, PodMeta},
};

#[derive(clap::Args)]
pub struct Options {
    /// Look in every namespace
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
    #[command(flatten)]
    common: Common,
}

/// The JSON form of these types is a public contract.
#[derive(Serialize)]
struct Report {
    verdict: Verdict,
    #[serde(skip)]
    namespace: String,
    install: InstallReport,
    /// `None` if they could not be read.
    budgets: Option<Vec<BudgetReport>>,
    findings: Vec<Finding>,
    unseen: Vec<String>,
}

#[derive(Clone, Copy, Serialize)]
enum Verdict {
    Healthy,
    Broken,
    Incomplete,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct InstallReport {
    api_service: Health,
    webhook: Health,
    certificate_expiry: Option<Time>,
    link: Mode,
    count_misscheduled: bool,
    pods_left_linked: Option<usize>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct BudgetReport {
    namespace: String,
    name: String,
    daemon_sets: Vec<String>,
    limit: Option<Limit>,
    state: State,
    now: Numbers,
    with_scale: Option<Numbers>,
    pods_linked: Option<usize>,
    pods_to_link: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
enum State {
    Synced,
    /// The disruption controller has yet to see this spec.
    Pending,
    /// Its count is not the one that the scales give.
    Stale,
    SyncFailed,
}

pub async fn run(options: Options) -> Result<ExitCode> {
    let mut unseen = Unseen::default();
    let survey = Survey::take(&options.common, options.all_namespaces, &mut unseen).await?;
    let left_linked = left_linked(&survey).await;
    let mut findings = findings::of_install(&survey, left_linked.as_deref().unwrap_or_default());
    let mut budgets = Vec::new();
    for budget in survey.budgets.iter().flatten() {
        if let Some(standing) = Standing::of(budget, &survey, &mut unseen).await {
            findings.extend(findings::of_budget(&standing, &survey));
            budgets.push(BudgetReport::of(&standing, &survey));
        }
    }
    let (verdict, code) = if findings.iter().any(|finding| finding.severity == Severity::Error) {
        (Verdict::Broken, ExitCode::FAILURE)
    } else if unseen.0.is_empty() {
        (Verdict::Healthy, ExitCode::SUCCESS)
    } else {
        (Verdict::Incomplete, ExitCode::from(COULD_NOT_RUN))
    };
    let install = InstallReport {
        api_service: survey.install.api_service,
        webhook: survey.install.webhook,
        certificate_expiry: survey.install.expiry.map(Time),
        link: survey.mode,
        count_misscheduled: survey.counting.count_misscheduled,
        pods_left_linked: left_linked.map(|pods| pods.len()),
    };
    let budgets = survey.budgets.is_some().then_some(budgets);
    let report = Report { verdict, namespace: survey.namespace, install, budgets, findings, unseen: unseen.0 };
    output::show(&report, options.common.output, text::write)?;
    Ok(code)
}

/// Pods that are linked and should not be. With no APIService nothing will mend them, so all namespaces count.
async fn left_linked(survey: &Survey) -> Option<Vec<String>> {
    let name = |pod: &crate::model::Meta| format!("{}/{}", pod.namespace, pod.name);
    let is_orphaned = survey.install.api_service == Health::Absent;
    if is_orphaned && !survey.namespace.is_empty() {
        let is_linked = |pod: &PodMeta| references::is_linked(&pod.metadata.owner_references);
        if let Ok(pods) = survey.cluster.list(&Query::default(), is_linked).await {
            return Some(pods.iter().map(|pod| name(&pod.metadata)).collect());
        }
    }
    let left = survey.pods().filter(|pod| pod.is_linked() && (is_orphaned || !survey.wants_link(pod)));
    let is_known = survey.sees_pods() && (is_orphaned || survey.budgets.is_some() && survey.daemonsets.is_some());
    is_known.then(|| left.map(|pod| name(&pod.metadata)).collect())
}

impl BudgetReport {
    fn of(standing: &Standing, survey: &Survey) -> Self {
        let budget = standing.budget;
        let known = |count| survey.sees_pods().then_some(count);
        Self {
            namespace: budget.metadata.namespace.clone(),
            name: budget.metadata.name.clone(),
            daemon_sets: standing.daemonsets.iter().map(|name| (*name).to_owned()).collect(),
            limit: budget.limit(),
            state: State::of(standing),
            now: Numbers::of(budget),
            with_scale: standing.with_scale,
            pods_linked: known(standing.pods.iter().filter(|pod| pod.is_linked()).count()),
            pods_to_link: known(standing.pods.iter().filter(|pod| survey.wants_link(pod)).count()),
        }
    }
}

impl State {
    fn of(Standing { budget, with_scale, .. }: &Standing) -> Self {
        let is_off = |due: Numbers| budget.needs_scale() && due.expected_pods != i64::from(budget.status.expected_pods);
        match budget.sync_failure() {
            Some(_) => Self::SyncFailed,
            None if !budget.is_observed() => Self::Pending,
            None if with_scale.is_some_and(is_off) => Self::Stale,
            None => Self::Synced,
        }
    }
}
