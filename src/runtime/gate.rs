//! Takes a disruption through the one rule: first on the cache, where a refusal costs nothing, and then on a proven cache
//! and the reservations as they are stored.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::{
    cache::{ReservationStore, Snapshot, State, barrier::Barrier, scales},
    k8s::client::{Client, pace::Pace},
    pdb::{
        admit::{Disruption, Reason, Verdict, admit},
        coverage::{Cluster, Workloads},
        reservations::Reservations,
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
        }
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
        let (mut is_proven, mut takes_a_place) = (is_dry_run, false);
        loop {
            let ask = |snapshot: Snapshot, stored: &Reservations| {
                admit(&snapshot, &workloads, stored, disruption, snapshot.now())
            };
            let verdict = if takes_a_place {
                let change = |snapshot: Snapshot, stored: &Reservations| match ask(snapshot, stored)
                {
                    Verdict::Go(taken) => (taken.filter(|_| !is_dry_run), Verdict::Go(None)),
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
                Verdict::Go(taken) => {
                    takes_a_place = taken.is_some();
                    if !is_proven {
                        self.barrier
                            .pass()
                            .await
                            .map_err(|unproven| unproven.cause)?;
                        is_proven = true;
                    }
                }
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
                }
            }
        }
    }
}
