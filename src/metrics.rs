//! Prometheus metrics. Every label takes its values from a fixed set, apart from the names of a few PDBs that are in the way.

use std::{sync::LazyLock, time::Duration};

use prometheus_client::{
    encoding::{EncodeLabelSet, text::encode},
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

const MOST_NAMED_BUDGETS: usize = 50;

type ByBudget = Family<Vec<(&'static str, String)>, Gauge>;
type Label = [(&'static str, &'static str); 1];

#[derive(Clone, Debug, EncodeLabelSet, Eq, Hash, PartialEq)]
struct Outcome {
    route: &'static str,
    code: u16,
}

pub struct Metrics {
    registry: Registry,
    requests: Family<Outcome, Counter>,
    latency: Family<Label, Histogram, fn() -> Histogram>,
    pub refused_connections: Counter,
    pub cache_confirmed: Family<Label, Gauge>,
    pub linked_pods: Gauge,
    pub pending_pods: Gauge,
    pub link_failures: Counter,
    pub cordons_incomplete: Counter,
    pub budgets_out_of_sync: Gauge,
    budgets_closed: Gauge,
    closed_budgets: ByBudget,
    holding_budgets: ByBudget,
    pub nudges: Counter,
    pub nudges_refused: Counter,
    pub eviction_decisions: Decisions,
    pub guard_decisions: Decisions,
    pub guard_pods: Gauge,
    pub unguarded_nodes: Gauge,
    pub reserved_nodes: Gauge,
    pub oldest_reservation: Gauge,
    pub waiting_drains: Gauge,
    pub fallback_completed: Family<Label, Counter>,
    pub fallback_declined: Family<Label, Counter>,
    pub lists: Family<Label, Counter>,
    pub leader: Gauge,
    pub certificate_expiry: Gauge,
}

pub struct Decisions {
    pub admitted: Counter,
    pub no_room: Counter,
    pub in_doubt: Counter,
}

impl Decisions {
    fn added(registry: &mut Registry, name: &str, help: &str) -> Self {
        let family: Family<Label, Counter> = added(registry, name, help);
        let series = |decision| family.get_or_create_owned(&[("decision", decision)]);
        Self {
            admitted: series("admitted"),
            no_room: series("no_room"),
            in_doubt: series("in_doubt"),
        }
    }
}

impl Metrics {
    fn new() -> Self {
        let mut registry = Registry::with_prefix("daemonset_scale");
        let into = &mut registry;
        let build: Family<Label, Gauge> = added(into, "build_info", "The running version");
        build
            .get_or_create(&[("version", env!("CARGO_PKG_VERSION"))])
            .set(1);
        let buckets: fn() -> Histogram =
            || Histogram::new([0.0001, 0.0005, 0.002, 0.01, 0.05, 0.25, 1.0, 5.0]);
        let latency = Family::new_with_constructor(buckets);
        into.register(
            "request_duration_seconds",
            "Time taken to answer",
            latency.clone(),
        );
        Self {
            requests: added(into, "requests", "Requests answered on the TLS port"),
            latency,
            refused_connections: added(
                into,
                "refused_connections",
                "Connections closed for being over the limit",
            ),
            cache_confirmed: added(
                into,
                "cache_confirmed_timestamp_seconds",
                "When a cache was last known current",
            ),
            linked_pods: added(into, "linked_pods", "Pods that are linked (leader only)"),
            pending_pods: added(
                into,
                "pending_pods",
                "Pods waiting to be linked or unlinked (leader only)",
            ),
            link_failures: added(
                into,
                "link_failures",
                "Link and unlink patches that were refused or undone",
            ),
            cordons_incomplete: added(
                into,
                "cordons_incomplete",
                "Cordons that went ahead with pods still linked",
            ),
            budgets_out_of_sync: added(
                into,
                "budgets_out_of_sync",
                "Budgets with a failed or old status (leader only)",
            ),
            budgets_closed: added(
                into,
                "budgets_closed",
                "PDBs that allow nothing although their limit would (leader only)",
            ),
            closed_budgets: added(
                into,
                "closed_budget_info",
                "Names some of those PDBs (leader only)",
            ),
            holding_budgets: added(
                into,
                "last_progress_timestamp_seconds",
                "Of some guarded PDBs that hold drains or a rollout (leader only)",
            ),
            fallback_completed: added(
                into,
                "fallback_completed",
                "Status writes that were completed or corrected",
            ),
            fallback_declined: added(into, "fallback_declined", "Status writes that could not be"),
            lists: added(
                into,
                "watch_lists",
                "Full lists made to start or restart a watch",
            ),
            nudges: added(
                into,
                "nudges",
                "Writes made to wake the disruption controller",
            ),
            nudges_refused: added(
                into,
                "nudges_refused",
                "Nudges that admission or RBAC refused on every route",
            ),
            eviction_decisions: Decisions::added(
                into,
                "eviction_decisions",
                "Evictions that the eviction check decided",
            ),
            guard_decisions: Decisions::added(
                into,
                "guard_decisions",
                "Evictions of guard pods that were decided",
            ),
            guard_pods: added(
                into,
                "guard_pods",
                "Guard pods that are bound to their node (leader only)",
            ),
            unguarded_nodes: added(
                into,
                "unguarded_nodes",
                "Nodes that lack the guard pod they need (leader only)",
            ),
            reserved_nodes: added(
                into,
                "reserved_nodes",
                "Nodes whose drain was admitted (leader only)",
            ),
            oldest_reservation: added(
                into,
                "oldest_reservation_timestamp_seconds",
                "When it began, or 0 (leader only)",
            ),
            waiting_drains: added(
                into,
                "waiting_drains",
                "Nodes whose drain is being refused (leader only)",
            ),
            leader: added(into, "leader", "1 while this replica holds the Lease"),
            certificate_expiry: added(
                into,
                "certificate_expiry_timestamp_seconds",
                "When the certificate expires",
            ),
            registry,
        }
    }

    pub fn answered(&self, route: &'static str, code: u16, took: Duration) {
        self.requests.get_or_create(&Outcome { route, code }).inc();
        self.latency
            .get_or_create(&[("route", route)])
            .observe(took.as_secs_f64());
    }

    /// Takes each one's namespace and name.
    pub fn set_closed_budgets(&self, closed: Vec<(&str, &str)>) {
        self.budgets_closed.set(gauge_value(closed.len()));
        name_some(
            &self.closed_budgets,
            closed
                .into_iter()
                .map(|(namespace, name)| (namespace, name, 1))
                .collect(),
        );
    }

    /// Takes each one's namespace and name, and the second of its last progress.
    pub fn set_holding_budgets(&self, holding: Vec<(&str, &str, i64)>) {
        name_some(&self.holding_budgets, holding);
    }

    /// They say nothing once this replica has stopped leading, or its caches are stale.
    pub fn clear_leader_gauges(&self) {
        self.set_closed_budgets(Vec::new());
        self.set_holding_budgets(Vec::new());
        for gauge in [
            &self.linked_pods,
            &self.pending_pods,
            &self.budgets_out_of_sync,
            &self.guard_pods,
            &self.unguarded_nodes,
            &self.reserved_nodes,
            &self.oldest_reservation,
            &self.waiting_drains,
        ] {
            gauge.set(0);
        }
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        // Writing to a String cannot fail.
        let _ = encode(&mut text, &self.registry);
        text
    }
}

/// The namespaces take turns, so that no tenant's PDBs hide another's.
fn name_some(family: &ByBudget, mut budgets: Vec<(&str, &str, i64)>) {
    budgets.sort_unstable();
    let mut ranked = Vec::from_iter(
        budgets
            .chunk_by(|a, b| a.0 == b.0)
            .flat_map(|neighbours| neighbours.iter().enumerate()),
    );
    ranked.sort_unstable();

    family.clear();
    for (_, (namespace, name, value)) in ranked.into_iter().take(MOST_NAMED_BUDGETS) {
        // Prometheus gives the label "namespace" to the scraped pod. The encoder escapes nothing.
        let labels = vec![
            ("pdb_namespace", (*namespace).into()),
            ("pdb", name.replace(['"', '\\', '\n'], "_")),
        ];
        family.get_or_create(&labels).set(*value);
    }
}

fn added<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

pub fn gauge_value(count: usize) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

#[test]
fn a_tenant_with_many_closed_pdbs_hides_no_other_tenants() {
    let (metrics, names) = (
        Metrics::new(),
        Vec::from_iter((0..500).map(|at| at.to_string())),
    );
    metrics.set_closed_budgets(
        names
            .iter()
            .map(|name| ("a", name.as_str()))
            .chain([("z", "only")])
            .collect(),
    );
    let text = metrics.render();
    assert!(text.contains("budgets_closed 501\n") && text.contains(r#"pdb="only""#));
    assert_eq!(
        text.matches("closed_budget_info{").count(),
        MOST_NAMED_BUDGETS
    );
}
