//! One replica without its sockets and certificates: the caches, the webhooks and the leader's loops.

use std::{convert::Infallible, time::Duration};

use http::Request;
use k8s_openapi::jiff::Timestamp;
use tokio::time::timeout;
use tracing::warn;

use super::{cordon_webhook::CordonWebhook, flags::Flags, leader, peers, readiness::Readiness};
use crate::{
    cache::{Caches, ReservationStore, State, barrier::Barrier},
    clock::Clock,
    eviction::webhook::EvictionWebhook,
    fallback::webhook::FallbackWebhook,
    guard::{mender::Mender, rollout::RolloutWebhook, webhook::GuardWebhook},
    k8s::client::Client,
    link::owners_webhook::OwnersWebhook,
    pdb::{
        coverage::{Cluster, Workloads},
        install::Install,
        plan::Plan,
    },
    runtime::{
        admission::Admission,
        driver::drive,
        gate::Gate,
        http::{Reply, StatusError, limits::RequestBody},
    },
    tasks::Tasks,
};

/// A replica that turned ready without its pods would decline every status write. But the list of a very large
/// cluster's pods must not keep the APIService down.
const WAIT_FOR_PODS: Duration = Duration::from_secs(30);

pub struct Replica {
    pub(super) client: Client,
    pub(super) state: State,
    barrier: Barrier,
    store: ReservationStore,
    install: Install,
    pod_name: String,
    admission: Admission,
    cordon: CordonWebhook,
    eviction: EvictionWebhook,
    fallback: FallbackWebhook,
    guard: GuardWebhook,
    owners: OwnersWebhook,
    rollout: RolloutWebhook,
}

impl Replica {
    /// For the simulation, which brings the connection and the time of day. The replica stops with its `Tasks`.
    pub fn over(
        transport: kube::Client,
        flags: &Flags,
        pod_name: &str,
        now: Timestamp,
    ) -> (Self, Tasks) {
        let (client, mut tasks) = (Client::new(transport, None), Tasks::default());
        let replica = Self::start(
            &client,
            &flags.complete(None),
            pod_name,
            Clock::set_to(now),
            &mut tasks,
        );
        (replica, tasks)
    }

    pub(super) fn start(
        client: &Client,
        install: &Install,
        pod_name: &str,
        clock: Clock,
        tasks: &mut Tasks,
    ) -> Self {
        let state = State::start(client, install, clock, tasks);
        let store = ReservationStore::new(client, &state);
        let barrier = Barrier::new(client, &state, pod_name);
        let gate = || Gate::new(client, &state, &barrier, &store);
        tasks.spawn(
            "watch over the other replicas",
            peers::watch_over(client.clone(), state.clone(), pod_name.into()),
        );
        if install.guard_drains {
            let (mender, client, state) =
                (Mender::new(&barrier, &store), client.clone(), state.clone());
            tasks.spawn("mender of the drain guard", async move {
                drive(mender, &client, &state).await
            });
        }
        Self {
            admission: Admission::new(),
            cordon: CordonWebhook::new(client, &state, &barrier),
            eviction: EvictionWebhook::new(&state, gate()),
            fallback: FallbackWebhook::new(client, &state),
            guard: GuardWebhook::new(client, &state, &store, gate()),
            owners: OwnersWebhook::new(client, &state),
            rollout: RolloutWebhook::new(&state, gate()),
            client: client.clone(),
            install: install.clone(),
            pod_name: pod_name.into(),
            state,
            barrier,
            store,
        }
    }

    pub async fn until_synced(&self) {
        self.state.until(Caches::can_serve_scales).await;
        if timeout(WAIT_FOR_PODS, self.state.until(Caches::is_fresh))
            .await
            .is_err()
        {
            warn!("still listing pods or nodes; serving scales meanwhile");
        }
    }

    /// Does the leader's work whenever this replica holds the Lease, until `stop`.
    pub async fn lead(&self, stop: impl Future<Output = ()>) {
        leader::run(
            &self.client,
            &self.state,
            &self.barrier,
            &self.store,
            &self.install,
            &self.pod_name,
            stop,
        )
        .await;
    }

    /// Says whenever this replica should leave the Service, or come back.
    pub async fn keep_readiness(&self, set_ready: impl FnMut(bool)) -> Infallible {
        let Self {
            client,
            state,
            barrier,
            pod_name,
            ..
        } = self;
        Readiness {
            client,
            state,
            barrier,
            pod_name,
        }
        .keep(set_ready)
        .await
    }

    /// For the simulation: the waves of `plan` for all nodes, from this replica's cache. `None` while that is stale.
    pub fn plan(&self) -> Option<Vec<Vec<String>>> {
        self.state.decide(|snapshot| {
            let nodes = Vec::from_iter(snapshot.nodes()?.values().map(AsRef::as_ref));
            Some(Plan::of(&snapshot, &Workloads::default(), &nodes, snapshot.now()).waves)
        })?
    }

    /// Answers a call to the webhook of this name.
    pub async fn review(
        &self,
        webhook: &str,
        call: Request<impl RequestBody>,
    ) -> Result<Reply, StatusError> {
        match webhook {
            "cordon" => self.admission.answer(&self.cordon, call).await,
            "eviction" => self.admission.answer(&self.eviction, call).await,
            "fallback" => self.admission.answer(&self.fallback, call).await,
            "guard" => self.admission.answer(&self.guard, call).await,
            "owners" => self.admission.answer(&self.owners, call).await,
            "rollout" => self.admission.answer(&self.rollout, call).await,
            _ => Err(StatusError::no_such_path()),
        }
    }
}
