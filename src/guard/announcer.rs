//! Makes the guard visible: Events on nodes and PDBs, and the gauges of reservations, waits and open nodes.

use std::{cell::LazyCell, convert::Infallible, time::Duration};

use tokio::time::Instant;

use super::{nodes, other_pods, progress::Progress};
use crate::{
    cache::{Revisions, Snapshot},
    collections::HashMap,
    k8s::{
        client::{ApiError, Client},
        objects::{Meta, Node, ObjectRef, Resource},
    },
    metrics::{METRICS, gauge_value},
    pdb::{
        admit::{Disruption, Reason},
        coverage::{Cluster, Coverage, Workloads},
        guard_settings,
        room::Room,
        waiting::{self, Waiting},
    },
    runtime::{
        driver::{Planner, Round},
        events::Event,
    },
    text::{counted, some_of},
};

/// Between two Events about one wait. With many waits it is a second for each of them.
const SHORTEST_GAP: Duration = Duration::from_secs(30);
/// An Event lasts an hour.
const REPEAT_AFTER: Duration = Duration::from_secs(1800);
/// In one round, which bounds the rate of Events.
const MOST_EXPLAINED: usize = 5;
/// A new node is open until its guard pod is bound.
const TIME_TO_CLOSE: Duration = Duration::from_secs(5);
const RECHECK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Announcer {
    /// The reserved nodes, by uid. Those at the start of a term are no news.
    reserved: Option<HashMap<String, ObjectRef>>,
    /// By the object's uid and the Event's reason.
    said: HashMap<(String, &'static str), Said>,
    progress: Progress,
}

struct Said {
    message: String,
    at: Instant,
    next_check: Instant,
}

/// Something that lasts, and has an Event while it does.
enum Topic<'a> {
    WaitingNode(&'a Node),
    RefusingPdb(Vec<&'a str>),
    Annotations(&'a Coverage<'a>),
    OpenNodes(Vec<&'a str>),
    /// With what is wrong.
    NodeAnnotation(String),
}

impl Planner for Announcer {
    type Job = Infallible;
    type Done = ();

    const TICK: Duration = Duration::from_millis(200);
    const VISITS_EVERY_NODE: bool = true;

    fn revision(revisions: Revisions) -> u64 {
        revisions.guard + revisions.links
    }

    fn plan(&mut self, snapshot: Snapshot, now: Instant) -> Round<Infallible> {
        let mut round = Round {
            events: self.announce_reservations(snapshot),
            ..Round::default()
        };

        let guarded = snapshot.guarded();
        let open = nodes::open(&snapshot, &guarded).len();
        report(snapshot, open);
        METRICS.set_holding_budgets(self.progress.observe(
            &guarded,
            snapshot.reservations(),
            snapshot.now(),
        ));
        let waits = snapshot.reservations().waits.len();
        let gap = SHORTEST_GAP.max(Duration::from_secs(waits as u64));
        let mut earlier = std::mem::take(&mut self.said);
        let mut explained = 0;
        let refused =
            LazyCell::new(|| waiting::drains(&snapshot, &Workloads::default(), snapshot.now()));
        for (about, topic) in topics(&snapshot, &guarded, open > 0) {
            round.run_again_at(now + RECHECK);
            let key = (about.uid.clone(), topic.reason());
            let mut said = earlier.remove(&key).or_else(|| {
                matches!(topic, Topic::OpenNodes(_)).then(|| Said {
                    message: String::new(),
                    at: now,
                    next_check: now + TIME_TO_CLOSE,
                })
            });
            if explained < MOST_EXPLAINED && said.as_ref().is_none_or(|said| now >= said.next_check)
            {
                explained += 1;
                let message = topic
                    .message(snapshot, |node| reasons(snapshot, node, &refused))
                    .unwrap_or_default();
                let same =
                    said.filter(|said| said.message == message && now < said.at + REPEAT_AFTER);
                if same.is_none() && !message.is_empty() {
                    round
                        .events
                        .push(topic.event(about.into(), message.clone()));
                }
                said = Some(Said {
                    message,
                    at: same.map_or(now, |said| said.at),
                    next_check: now + gap,
                });
            }
            self.said.extend(said.map(|said| (key, said)));
        }
        round
    }

    async fn send(_: &Client, job: &Infallible) -> Result<(), ApiError> {
        match *job {}
    }

    fn record(&mut self, job: Infallible, _: Result<(), ApiError>, _: Instant) -> Option<Event> {
        match job {}
    }
}

fn report(snapshot: Snapshot, open_nodes: usize) {
    METRICS.unguarded_nodes.set(gauge_value(open_nodes));
    let holding = snapshot
        .guard_pods()
        .all()
        .filter(|(_, _, pod)| pod.holds_its_node());
    METRICS.guard_pods.set(gauge_value(holding.count()));
    let stored = snapshot.reservations();
    let held = || {
        stored.nodes.iter().filter_map(|(uid, reservation)| {
            snapshot
                .node_with(&reservation.name, uid)
                .filter(|node| !node.is_set_aside(snapshot.now()))
                .and(Some(reservation))
        })
    };
    METRICS.reserved_nodes.set(gauge_value(held().count()));
    METRICS.oldest_reservation.set(
        held()
            .map(|reservation| reservation.since.as_second())
            .min()
            .unwrap_or(0),
    );
    METRICS.waiting_drains.set(gauge_value(stored.waits.len()));
}

fn topics<'a>(
    snapshot: &'a Snapshot<'a>,
    guarded: &'a [Coverage<'a>],
    has_open_nodes: bool,
) -> Vec<(&'a Meta, Topic<'a>)> {
    let waits = || snapshot.reservations().waits.iter();
    let mut topics = Vec::new();
    for coverage in guarded {
        let pdb = &coverage.pdb.metadata;
        let key = pdb.key();
        let nodes = Vec::from_iter(
            waits()
                .filter(|(_, wait)| wait.pdb == key)
                .map(|(node, _)| node.as_str()),
        );
        if !nodes.is_empty() {
            topics.push((pdb, Topic::RefusingPdb(nodes)));
        }
        if has_open_nodes {
            let open = nodes::open(snapshot, std::slice::from_ref(coverage));
            let names = Vec::from_iter(open.iter().map(|node| node.metadata.name.as_str()));
            topics.extend((!names.is_empty()).then_some((pdb, Topic::OpenNodes(names))));
        }
        if guard_settings::zone_labels(coverage.pdb).next().is_some()
            || pdb.annotations.replacement_timeout.is_some()
        {
            topics.push((pdb, Topic::Annotations(coverage)));
        }
    }
    for node in waits().filter_map(|(node, _)| snapshot.node(node)) {
        topics.push((&node.metadata, Topic::WaitingNode(node)));
    }
    for node in snapshot
        .nodes()
        .into_iter()
        .flat_map(|nodes| nodes.values())
    {
        topics.extend(
            guard_settings::mistake_on(node)
                .map(|mistake| (&node.metadata, Topic::NodeAnnotation(mistake))),
        );
    }
    topics
}

impl Topic<'_> {
    fn reason(&self) -> &'static str {
        match self {
            Self::WaitingNode(_) | Self::RefusingPdb(_) => "DrainWaiting",
            Self::Annotations(_) | Self::NodeAnnotation(_) => "InvalidAnnotation",
            Self::OpenNodes(_) => "NodesUnguarded",
        }
    }

    fn event(&self, about: ObjectRef, message: String) -> Event {
        match self {
            Self::WaitingNode(_) => Event::normal(Resource::NODES, about, self.reason(), message),
            Self::NodeAnnotation(_) => {
                Event::warning(Resource::NODES, about, self.reason(), message)
            }
            Self::RefusingPdb(_) => Event::normal(Resource::PDBS, about, self.reason(), message),
            Self::Annotations(_) | Self::OpenNodes(_) => {
                Event::warning(Resource::PDBS, about, self.reason(), message)
            }
        }
    }

    /// `None` if there is nothing to say.
    fn message(
        &self,
        snapshot: Snapshot,
        reasons: impl Fn(&Node) -> Option<Vec<Reason>>,
    ) -> Option<String> {
        match self {
            Self::WaitingNode(node) => match reasons(node) {
                Some(reasons) => Some(Disruption::Drain(node).refusal(&reasons)),
                None => Some(
                    other_pods::wait_in_words(&node.metadata.name, awaited_pod(&snapshot, node)?)
                        + ".",
                ),
            },
            Self::NodeAnnotation(mistake) => {
                Some(format!("It is not set aside, because {mistake}."))
            }
            Self::OpenNodes(nodes) => Some(format!(
                "{} ({}) can go without waiting for it. daemonset-scale check says why.",
                counted(nodes.len(), "node"),
                some_of(nodes)
            )),
            Self::RefusingPdb(nodes) => {
                let node = snapshot.node(nodes.first()?)?;
                let cause = match reasons(node) {
                    Some(reasons) => reasons.into_iter().next()?.cause,
                    // That pod can be another tenant's.
                    None => awaited_pod(&snapshot, node).map(|_| {
                        "The first waits for a pod with a disruption budget of its own.".into()
                    })?,
                };
                Some(format!(
                    "It holds {} ({}). {cause}",
                    counted(nodes.len(), "drain"),
                    some_of(nodes)
                ))
            }
            Self::Annotations(coverage) => {
                let count = coverage.estimate(snapshot.reservations(), snapshot.now())?;
                Some(format!(
                    "It has no room for a drain or an eviction, because {}.",
                    Room::of(&count).mistake?
                ))
            }
        }
    }
}

fn awaited_pod<'a>(snapshot: &'a Snapshot, node: &Node) -> Option<&'a str> {
    snapshot.reservations().wait_of(node)?.for_pod.as_deref()
}

fn reasons(snapshot: Snapshot, node: &Node, refused: &Waiting) -> Option<Vec<Reason>> {
    let wait = snapshot.reservations().wait_of(node)?;
    if let Some(reasons) = refused.get(node.metadata.name.as_str()) {
        return Some(reasons.iter().map(|reason| Reason::clone(reason)).collect());
    }
    let (namespace, name) = wait.pdb.split_once('/')?;
    let coverage = Coverage::of(&snapshot, snapshot.pdb(namespace, name)?);
    coverage.other_replicas(&Workloads::default()).is_err().then(|| {
        vec![Reason {
            pdb: wait.pdb.clone(),
            cause: "It also counts other workloads; daemonset-scale explain pdb says what uses it up.".into(),
            is_for_turn: false,
        }]
    })
}

impl Announcer {
    fn announce_reservations(&mut self, snapshot: Snapshot) -> Vec<Event> {
        let mut current = HashMap::default();
        for (uid, reservation) in &snapshot.reservations().nodes {
            let node = ObjectRef {
                namespace: String::new(),
                name: reservation.name.clone(),
                uid: uid.clone(),
            };
            current.insert(uid.clone(), node);
        }
        let Some(earlier) = self.reserved.replace(current.clone()) else {
            return Vec::new();
        };
        let mut events = Vec::new();
        for (nodes, except, reason, message) in [
            (
                &current,
                &earlier,
                "NodeReserved",
                "Its drain was admitted or it was deleted, so its guarded pods count as down",
            ),
            (
                &earlier,
                &current,
                "ReservationEnded",
                "It is back in service, or deleted and no longer waited for",
            ),
        ] {
            let changed = nodes
                .values()
                .filter(|node| !except.contains_key(&node.uid));
            events.extend(
                changed.map(|node| {
                    Event::normal(Resource::NODES, node.clone(), reason, message.into())
                }),
            );
        }
        events
    }
}
