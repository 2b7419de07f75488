//! Takes a disruption through the one rule: first on the cache, where a refusal costs nothing, and then on a proven cache
//! and the reservations as they are stored.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::refusals::Refusals;
use crate::{
    cache::{ReservationStore, Snapshot, State, barrier::Barrier, scales},
    k8s::{
        client::{Client, pace::Pace},
        objects::Node,
    },
    pdb::{
        admit::{Disruption, Reason, Verdict, admit},
        coverage::{Cluster, Workloads},
        reservations::Reservations,
        stored::Claim,
        sync_failure::PROBE_STALE,
    },
};

/// It gives up this long before a webhook's deadline, to say why.
const TIME_TO_ANSWER: Duration = Duration::from_millis(100);
const OUT_OF_TIME: &str = "it ran out of time";

pub struct Gate {
    client: Client,
    state: State,
    barrier: Barrier,
    store: ReservationStore,
    /// Of the scales that it reads.
    pace: Pace,
    refusals: Refusals,
}

#[derive(Clone)]
pub enum Refused {
    /// As in [`Verdict::Wait`].
    NoRoom(Vec<Reason>),
    /// With its cause.
    InDoubt(String),
}

impl Gate {
    pub fn new(
        client: &Client,
        state: &State,
        barrier: &Barrier,
        store: &ReservationStore,
    ) -> Self {
        Self {
            client: client.clone(),
            state: state.clone(),
            barrier: barrier.clone(),
            store: store.clone(),
            pace: Pace::after_burst_of(200),
            refusals: Refusals::default(),
        }
    }

    /// Why this node's drain must wait, if the cache shows that. It mostly takes no count.
    pub fn known_refusal(&self, snapshot: Snapshot, node: &Node) -> Option<Vec<Reason>> {
        self.refusals.of(snapshot, node)
    }

    /// A dry run writes nothing, and so proves nothing.
    pub async fn pass(
        &self,
        disruption: Disruption<'_>,
        is_dry_run: bool,
        deadline: Instant,
    ) -> Result<(), Refused> {
        let deadline = deadline - TIME_TO_ANSWER;
        let decided = timeout_at(deadline, self.decide(disruption, is_dry_run, deadline)).await;
        decided
            .unwrap_or_else(|_| Err(OUT_OF_TIME.into()))
            .inspect_err(|_| self.note_doubt())
            .map_err(Refused::InDoubt)?
    }

    /// The replica then tries to prove its cache, and leaves the Service if it cannot.
    pub fn note_doubt(&self) {
        self.barrier.doubt();
    }

    /// The outer `Err` is the cause of a doubt.
    async fn decide(
        &self,
        disruption: Disruption<'_>,
        is_dry_run: bool,
        deadline: Instant,
    ) -> Result<Result<(), Refused>, String> {
        let mut wakeups = self.state.subscribe();
        let mut workloads = Workloads::default();
        // A drain has had its first look already.
        let (mut is_proven, mut takes_a_place) = (is_dry_run, disruption.node().is_some());
        loop {
            if takes_a_place && !is_proven {
                self.prove_cache().await?;
                is_proven = true;
            }
            let ask = |snapshot: Snapshot, stored: &Reservations| {
                // Many drains come for one place, and all but the first are too late.
                match disruption
                    .node()
                    .and_then(|node| self.known_refusal(snapshot, node))
                {
                    Some(reasons) => Verdict::Wait(reasons),
                    None => admit(&snapshot, &workloads, stored, disruption, snapshot.now()),
                }
            };
            let verdict = if takes_a_place {
                let change = |snapshot: Snapshot, stored: &Reservations| match ask(snapshot, stored)
                {
                    Verdict::Go(Some(_)) if is_dry_run => {
                        (Some((stored.clone(), Claim::Place)), Verdict::Go(None))
                    }
                    Verdict::Go(taken) => (taken, Verdict::Go(None)),
                    verdict => (None, verdict),
                };
                self.store.transact(deadline, change).await?
            } else {
                self.state
                    .decide(|snapshot| ask(snapshot, snapshot.reservations()))
                    .ok_or(PROBE_STALE)?
            };
            match verdict {
                Verdict::Go(None) if is_proven => return Ok(Ok(())),
                Verdict::Go(None) => {
                    self.prove_cache().await?;
                    is_proven = true;
                }
                Verdict::Go(Some(_)) => takes_a_place = true,
                Verdict::Wait(reasons) => return Ok(Err(Refused::NoRoom(reasons))),
                Verdict::InDoubt(cause) => return Err(cause),
                Verdict::List(namespace) => {
                    self.state.hurry_list(&namespace);
                    let late = |_| {
                        format!(
                            "the pods of a PDB in the namespace {namespace} have not been listed"
                        )
                    };
                    timeout_at(deadline - TIME_TO_ANSWER, wakeups.changed())
                        .await
                        .map_err(late)?;
                }
                Verdict::Read(namespace, controllers) => {
                    if !self
                        .pace
                        .admits(scales::requests(&controllers), deadline)
                        .await
                    {
                        return Err(
                            "too many disruptions need the scales of other workloads".into()
                        );
                    }
                    let read = scales::read(&self.client, &namespace, controllers).await;
                    workloads
                        .extend(read.map_err(|error| format!("a scale cannot be read: {error}"))?);
                    self.refusals.note_scales(&workloads);
                }
            }
        }
    }

    async fn prove_cache(&self) -> Result<(), String> {
        self.barrier.pass().await.map_err(|unproven| unproven.cause)
    }
}
