//! One thing that is wrong or risky, with its remedy.

use serde::Serialize;

use crate::cli::output::{Colour, Page};

/// Programs depend on them, so none may change its meaning.
pub const CODES: &[&str] = &[
    "APIServiceUnavailable",
    "BelowMinReplicas",
    "CertificateExpired",
    "CertificateExpiring",
    "CordonWebhookBroken",
    "CountDiffers",
    "DeadNodes",
    "DeletedNodes",
    "DisruptedPods",
    "EvictionCheckBroken",
    "FinishedGuardPods",
    "GuardOff",
    "GuardWebhookBroken",
    "InvalidAnnotation",
    "InvalidIgnoreUntil",
    "InvalidMinReplicas",
    "LinkHazard",
    "LinkRefused",
    "MissingPods",
    "MixedOwners",
    "NeverAllows",
    "NodesNeverDrain",
    "NodesSetAside",
    "NotObserved",
    "NudgeRefused",
    "OwnerWithoutScale",
    "PacesNothing",
    "PendingPods",
    "PodsLeftLinked",
    "ProtectsNothing",
    "ReplicasShareNode",
    "ReservationHeld",
    "ReservationsUnreadable",
    "ReservedNodes",
    "RolloutUnguarded",
    "RolloutWaiting",
    "RolloutWiderThanBudget",
    "Stale",
    "StatusLags",
    "SurgeCannotSchedule",
    "SurgePods",
    "SyncFailed",
    "TerminatingPods",
    "TooManyOwners",
    "TwoBudgets",
    "UnguardedNodes",
    "UnknownAnnotationValue",
    "UnlinkRefused",
    "UnmanagedPods",
    "UnreadyPods",
    "UnselectedPods",
    "WarmingPods",
    "WebhookBroken",
    "WouldFail",
];

#[derive(Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub code: &'static str,
    /// A PDB's namespace and name, or "install".
    pub subject: String,
    pub message: String,
    pub remedy: String,
    /// All that it is about. The message names only the first few.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Severity {
    Error,
    Warning,
}

impl Severity {
    pub(super) fn finding(
        self,
        code: &'static str,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Finding {
        debug_assert!(CODES.contains(&code), "{code} is not listed");
        Finding {
            severity: self,
            code,
            subject: "install".into(),
            message: message.into(),
            remedy: remedy.into(),
            pods: Vec::new(),
            nodes: Vec::new(),
        }
    }
}

pub fn write(findings: &[Finding], page: &mut Page) {
    for finding in findings {
        let (colour, label) = match finding.severity {
            Severity::Error => (Colour::Red, "error"),
            Severity::Warning => (Colour::Yellow, "warning"),
        };
        page.gap();
        page.labelled(
            colour,
            label,
            &format!(": {}: {}", finding.subject, finding.message),
        );
        page.line(&format!("  {}", finding.remedy));
        for (what, names) in [("Pods", &finding.pods), ("Nodes", &finding.nodes)] {
            if page.is_wide && !names.is_empty() {
                page.line(&format!("  {what}: {}", names.join(", ")));
            }
        }
    }
}

#[test]
fn the_manual_lists_every_code() {
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/command-line.md"))
            .unwrap();
    assert_eq!(
        Vec::from_iter(
            CODES
                .iter()
                .filter(|code| !manual.contains(&format!("`{code}`")))
        ),
        [&""; 0]
    );
}
