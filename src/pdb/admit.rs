//! The one rule for every disruption: a node that leaves, or a pod that is deleted.

use k8s_openapi::jiff::Timestamp;

use super::{
    count::{Count, Purpose},
    coverage::{Cluster, Coverage, Uncounted, Workloads},
    guard_settings,
    loss::Loss,
    lost, missing, owner_references, placement,
    reservations::{LeavingPod, NodeAtReservation, Reservations},
    room::{Room, Shortage},
    stored::Claim,
    turns::{self, Ahead, Queue},
};
use crate::{
    k8s::objects::{Node, OwnerReference, Pdb, Pod},
    text::some_of,
};

#[derive(Clone, Copy)]
pub enum Disruption<'a> {
    /// A drain evicts the node's guard pod. Admitting that reserves the node, for all its PDBs or for none.
    Drain(&'a Node),
    /// The Eviction API takes a place in this PDB for the pod of this name.
    Eviction(&'a Pdb, &'a str),
    /// The DaemonSet controller deletes this pod.
    Rollout(&'a Pod),
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// With the reservations to store, if a guarded PDB may be concerned.
    Go(Option<(Reservations, Claim)>),
    /// With every reason.
    Wait(Vec<Reason>),
    /// The scales of these controllers, in this namespace, must be read first.
    Read(String, Vec<OwnerReference>),
    /// The pods of a PDB in this namespace must be listed first.
    List(String),
    /// With its cause.
    InDoubt(String),
}

/// Why one PDB makes a disruption wait.
#[derive(Clone, Debug, PartialEq)]
pub struct Reason {
    /// Its namespace and name.
    pub pdb: String,
    pub cause: String,
    /// Whether it waits for its zone's turn.
    pub is_for_turn: bool,
}

pub fn admit(
    view: &dyn Cluster,
    workloads: &Workloads,
    reservations: &Reservations,
    disruption: Disruption,
    now: Timestamp,
) -> Verdict {
    let coverages = disruption.coverages(view);
    let node = disruption.node();
    let goes_anyway = node.is_some_and(|node| goes_without_waiting(node, reservations));
    if let Some(cause) = disruption.doubt(view).filter(|_| !goes_anyway) {
        return Verdict::InDoubt(cause.into());
    }

    let mut reasons = Vec::new();
    let (mut at, mut turn_began) = (NodeAtReservation::default(), None);
    for coverage in &coverages {
        let count = Count::of(coverage, reservations, Purpose::Decision, now);
        if let (Ok(count), Some(node)) = (&count, node) {
            note_node(count, node, &mut at);
            if let Some(label) = &count.pdb.metadata.annotations.one_at_a_time {
                turn_began =
                    Some(turns::began(count, node.metadata.labels.get(label)).unwrap_or(now));
            }
        }
        if goes_anyway {
            continue;
        }
        let pdb = &coverage.pdb.metadata;
        if let Some(lost) = lost::unrecorded(coverage, reservations).next() {
            return Verdict::InDoubt(format!("node {} has just been deleted", lost.name));
        }
        match count.and_then(|count| ask(coverage, count, workloads, disruption, now)) {
            Ok(reason) => reasons.extend(reason),
            // It waits anyway, and a refusal should cost no request.
            Err(Uncounted::Unread(_) | Uncounted::Unlisted) if !reasons.is_empty() => {}
            Err(Uncounted::Unread(controllers)) => {
                return Verdict::Read(pdb.namespace.clone(), controllers);
            }
            Err(Uncounted::Unlisted) => return Verdict::List(pdb.namespace.clone()),
            Err(uncounted) => reasons.push(Reason::uncounted(coverage.pdb, &uncounted)),
        }
    }
    if !goes_anyway {
        let awaited = disruption.awaited_pdbs(view, reservations).into_iter();
        reasons.extend(awaited.map(Reason::awaited));
    }
    if !reasons.is_empty() {
        return Verdict::Wait(reasons);
    }

    if node.is_none() && !coverages.iter().any(Coverage::is_guarded) {
        return Verdict::Go(None);
    }
    // A guard pod can speak for a PDB or a DaemonSet that the view lacks just now.
    let is_guarded = |node: &&Node| {
        goes_anyway || !coverages.is_empty() || view.has_guard_pod(&node.metadata.name)
    };
    let mut taken = reservations.clone();
    for coverage in &coverages {
        missing::remember(coverage, &mut taken);
    }
    if let Some(node) = node.filter(is_guarded) {
        taken.reserve(node, at, turn_began, now);
    }
    taken.pods.extend(disruption.leaving_pod(&coverages, now));
    Verdict::Go(Some((
        taken,
        if goes_anyway {
            Claim::WayPast
        } else {
            Claim::Place
        },
    )))
}

/// It is down already, or somebody has said that it may go.
pub fn goes_without_waiting(node: &Node, reservations: &Reservations) -> bool {
    reservations.of(node).is_some()
        || node.metadata.annotations.guard_drains.as_deref() == Some("false")
}

/// Asks one PDB. What is lost anyway needs no other workload's scale.
fn ask(
    coverage: &Coverage,
    count: Count,
    workloads: &Workloads,
    disruption: Disruption,
    now: Timestamp,
) -> Result<Option<Reason>, Uncounted> {
    let Some(loss) = disruption.loss(coverage, &count, now) else {
        return Ok(None);
    };
    let count = count.with_other_replicas(coverage.other_replicas(workloads)?);
    Ok(refusal(&Room::of(&count), &loss, now))
}

/// Whether one PDB has room for a loss. It is for those who ask about many at once.
pub fn refusal<'a>(room: &Room<'a>, loss: &Loss<'a>, now: Timestamp) -> Option<Reason> {
    let count = room.count;
    if loss.rolled.is_some() && room.lets_one_pod_roll(loss.node) {
        return None;
    }
    let (cause, is_for_turn) = if let Some(shortage) = room.shortage(loss.node, loss.cost) {
        (
            room.in_words(loss),
            matches!(shortage, Shortage::Turn { .. }),
        )
    } else if loss.comes_before_the_guard_pod {
        // Otherwise two nodes could each take a place in one PDB, and wait for the other's.
        (
            "Its node is being removed, and the guard pod there must go first.".into(),
            false,
        )
    } else if let Some(group) = loss.rolled {
        let zone = turns::half_rolled(room, loss.node?, group, now)?;
        (
            format!("The disruption budget gives each zone a turn, and {zone} has old pods left."),
            true,
        )
    } else {
        let node = loss.node.filter(|_| loss.is_of_a_node && loss.cost > 0)?;
        let zone = room.turns.as_ref()?.zone_of(node);
        let why = match Queue::of(room, now).ahead_of(node, zone)? {
            Ahead::InTheLastTurn(first) => format!("{first} is left in the zone that has it"),
            Ahead::WaitedLonger(first) => format!("{first} in another zone has waited longer"),
        };
        (
            format!("The disruption budget gives each zone a turn, and {why}."),
            true,
        )
    };
    Some(Reason {
        pdb: count.pdb.metadata.key(),
        cause,
        is_for_turn,
    })
}

/// Adds where the node stands in this count.
pub fn note_node<'a>(count: &Count<'a>, node: &'a Node, at: &mut NodeAtReservation) {
    let name = Some(node.metadata.name.as_str());
    let up = count
        .up
        .iter()
        .filter(|replica| replica.node() == name)
        .filter_map(|replica| Some(&replica.group.daemonset()?.uid));
    let down = count
        .gaps
        .iter()
        .filter(|gap| gap.node() == name)
        .filter_map(|gap| Some(&gap.daemonset?.metadata.uid));
    let owners = Vec::from_iter(up.chain(down));
    for pools in count
        .pools
        .iter()
        .filter(|pools| owners.contains(&&pools.daemonset.metadata.uid))
    {
        at.sizes
            .extend(pools.sizes_with(Some(node), &count.reservations.sizes));
    }
    at.zones.extend(guard_settings::zones_of(count.pdb, node));
}

pub fn rollout_refusal(Reason { pdb, cause, .. }: &Reason) -> String {
    format!("The rollout must wait for PodDisruptionBudget {pdb}. {cause}")
}

impl Reason {
    pub fn uncounted(pdb: &Pdb, cause: &Uncounted) -> Self {
        Self::new(
            pdb.metadata.key(),
            format!("The disruption budget cannot be computed: {cause}."),
        )
    }

    pub fn awaited(pdb: &str) -> Self {
        const CAUSE: &str = "That disruption budget or its DaemonSet was just deleted or changed, and has half a minute to come back.";
        Self::new(pdb.into(), CAUSE.into())
    }

    fn new(pdb: String, cause: String) -> Self {
        Self {
            pdb,
            cause,
            is_for_turn: false,
        }
    }
}

impl<'a> Disruption<'a> {
    /// Drainers' retry loops look for the words "disruption budget", which each cause has.
    pub fn refusal(self, reasons: &[Reason]) -> String {
        const MOST_REASONS: usize = 3;
        let sentence = |reason @ Reason { pdb, cause, .. }: &Reason| match self {
            Self::Drain(node) => format!(
                "Node {} must wait for PodDisruptionBudget {pdb}. {cause}",
                node.metadata.name
            ),
            Self::Eviction(..) => format!(
                "Cannot evict pod as it would violate the pod's disruption budget {pdb}. {cause}"
            ),
            Self::Rollout(_) => rollout_refusal(reason),
        };
        let mut sentences = Vec::from_iter(reasons.iter().take(MOST_REASONS).map(sentence));
        let others = Vec::from_iter(reasons.iter().skip(MOST_REASONS).map(|reason| &reason.pdb));
        sentences.extend(
            (!others.is_empty()).then(|| format!("It also waits for {}.", some_of(&others))),
        );
        sentences.join(" ")
    }

    /// The PDBs that have a say.
    pub fn coverages(self, view: &'a dyn Cluster) -> Vec<Coverage<'a>> {
        let mut coverages = match self {
            Self::Drain(_) => Coverage::all_guarded(view),
            Self::Eviction(pdb, _) => vec![Coverage::of(view, pdb)],
            Self::Rollout(pod) if is_unwanted(view, pod) => Vec::new(),
            Self::Rollout(pod) => {
                let pdbs = view
                    .pdbs(Some(&pod.metadata.namespace))
                    .filter(|pdb| pdb.selects(&pod.metadata.labels));
                pdbs.map(|pdb| Coverage::of(view, pdb)).collect()
            }
        };
        coverages.retain(|coverage| match self {
            Self::Drain(node) => coverage.concerns(node),
            Self::Eviction(..) => coverage.is_checked() || !coverage.is_listed,
            Self::Rollout(_) => coverage.is_guarded(),
        });
        coverages
    }

    /// `None` if this PDB loses nothing that it paces.
    pub fn loss<'b>(
        self,
        coverage: &Coverage<'b>,
        count: &Count<'b>,
        now: Timestamp,
    ) -> Option<Loss<'b>>
    where
        'a: 'b,
    {
        match self {
            Self::Drain(node) => Loss::of_node(
                count,
                &node.metadata.name,
                count.cost_of_node(&node.metadata.name),
                now,
            ),
            Self::Eviction(_, pod) => {
                Some(Loss::of_pod(coverage, count, pod, now)?.by_eviction(coverage, pod))
            }
            Self::Rollout(pod) => Some(
                Loss::of_pod(coverage, count, pod.name(), now)?.by_rollout(coverage, pod.name()),
            ),
        }
    }

    /// The one that is drained.
    pub fn node(self) -> Option<&'a Node> {
        if let Self::Drain(node) = self {
            Some(node)
        } else {
            None
        }
    }

    /// The stored PDBs that have a say, and that the view lacks.
    fn awaited_pdbs(self, view: &'a dyn Cluster, reservations: &'a Reservations) -> Vec<&'a str> {
        match self {
            Self::Drain(node) => missing::awaited_on(view, reservations, node).collect(),
            Self::Eviction(..) => Vec::new(),
            Self::Rollout(pod) if is_unwanted(view, pod) => Vec::new(),
            Self::Rollout(pod) => {
                let owner = owner_references::daemonset(&pod.metadata.owner_references);
                let daemonset =
                    owner.and_then(|owner| view.daemonset(&pod.metadata.namespace, owner));
                daemonset.map_or_else(Vec::new, |daemonset| {
                    missing::awaited_by(view, reservations, daemonset)
                })
            }
        }
    }

    pub fn doubt(self, view: &dyn Cluster) -> Option<&'static str> {
        // A tool that replaces our APIService must not let everything through meanwhile.
        if !view.install().is_registered {
            return Some("it is being installed or removed");
        }
        // A node that the count lacks would cost nothing.
        let node = &self.node()?.metadata;
        view.node_with(&node.name, &node.uid)
            .is_none()
            .then_some("its cache has not caught up with this node")
    }

    fn leaving_pod(self, coverages: &[Coverage], now: Timestamp) -> Option<(String, LeavingPod)> {
        let (namespace, name) = match self {
            Self::Drain(_) => return None,
            Self::Eviction(pdb, pod) => (&pdb.metadata.namespace, pod),
            Self::Rollout(pod) => (&pod.metadata.namespace, pod.name()),
        };
        let uid = coverages
            .iter()
            .find_map(|coverage| coverage.pod(name))?
            .uid
            .to_string();
        Some((
            format!("{namespace}/{name}"),
            LeavingPod { uid, since: now },
        ))
    }
}

/// Whether the DaemonSet controller deletes it because it no longer belongs on its node.
fn is_unwanted(view: &dyn Cluster, pod: &Pod) -> bool {
    let owner = owner_references::daemonset(&pod.metadata.owner_references);
    let daemonset = owner.and_then(|owner| view.daemonset(&pod.metadata.namespace, owner));
    daemonset
        .zip(pod.spec.node().and_then(|node| view.node(node)))
        .is_some_and(|(daemonset, node)| {
            daemonset.metadata.deletion_timestamp.is_some()
                || !placement::may_stay(daemonset.pod_spec(), node)
        })
}

#[cfg(test)]
mod tests;
