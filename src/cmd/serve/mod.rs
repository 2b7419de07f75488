//! `daemonset-scale serve`: starts the parts in order, and stops them gracefully.

mod health;
mod logging;
mod permissions;
mod router;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use tokio::{
    net::TcpListener,
    signal::unix::{Signal, SignalKind, signal},
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use self::{permissions::Granted, router::Router};
use crate::{
    auth::FrontProxy,
    cli::flags::Flags,
    client::{Client, Connection},
    controller,
    domain::rules::{Mode, version_obstacle},
    names,
    state::{Caches, Settings, State},
    tasks::Tasks,
    tls,
};

/// A replica that turned ready without its pods would decline every status write. But the list of a very large
/// cluster's pods must not keep the APIService down.
const WAIT_FOR_PODS: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Options {
    /// Where to serve the API and the webhooks, over TLS
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0:10250")]
    listen: SocketAddr,
    /// Where to serve /livez, /readyz and /metrics, over plain HTTP
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0:8080")]
    health_listen: SocketAddr,
    /// How long to go on serving after SIGTERM, while the Service stops sending requests here
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = humantime::parse_duration)]
    shutdown_delay: Duration,
    #[command(flatten)]
    tls: tls::Options,
    #[command(flatten)]
    logging: logging::Options,
    #[command(flatten)]
    flags: Flags,
}

/// Everything that is needed to serve.
struct Started {
    client: Client,
    state: State,
    granted: Granted,
    tls: rustls::ServerConfig,
    front_proxy: Option<FrontProxy>,
}

/// `namespace` is that of our Service, certificate Secret and Lease.
pub async fn run(options: Options, namespace: Option<String>, connection: &Connection) -> Result<()> {
    let Options { listen, health_listen, shutdown_delay, tls, logging, flags } = options;
    if let Some(conflict) = flags.conflict() {
        bail!(conflict);
    }
    let namespace = namespace.unwrap_or_else(|| names::APP.into());
    logging.start();
    let mut signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    let socket = bind(listen, "--listen").await?;
    let ready = watch::Sender::new(false);
    let mut tasks = Tasks::default();
    tasks.spawn("health server", health::serve(bind(health_listen, "--health-listen").await?, ready.subscribe()));

    let startup = async {
        let started = start(connection, &namespace, &flags, tls, &mut tasks).await?;
        tokio::select! {
            () = until_synced(&started.state) => Ok(started),
            death = tasks.failure() => Err(death),
        }
    };
    let Started { client, state, granted, tls, front_proxy } = tokio::select! {
        started = startup => started?,
        () = any_of(&mut signals) => return Ok(()),
    };
    ready.send_replace(true);
    info!(version = env!("CARGO_PKG_VERSION"), address = %socket.local_addr()?, "ready");

    let mut readiness = ready.subscribe();
    let leading = async {
        if granted.leads {
            let stop = async { drop(readiness.wait_for(|ready| !ready).await) };
            controller::run(&client, &state, &namespace, granted.patches_pods, stop).await;
        }
    };
    let stop = async {
        any_of(&mut signals).await;
        info!("shutting down");
        ready.send_replace(false);
        sleep(shutdown_delay).await;
    };
    let serving = Router::new(&client, &state, front_proxy, ready.subscribe()).serve(socket, Arc::new(tls), stop);
    tokio::select! {
        ((), ()) = async { tokio::join!(leading, serving) } => Ok(()),
        death = tasks.failure() => Err(death),
    }
}

async fn start(
    connection: &Connection,
    namespace: &str,
    flags: &Flags,
    tls: tls::Options,
    tasks: &mut Tasks,
) -> Result<Started> {
    let (client, version) = connection.open().await?;
    let mut rules = flags.rules();
    let granted = permissions::verify(&client, namespace, &rules, tls.is_self_managed()).await?;
    if let Some(obstacle) = version_obstacle(&version).filter(|_| rules.link != Mode::Off) {
        warn!("serving the scale, but linking no pod: {obstacle}");
        rules.link = Mode::Off;
    }
    if rules.count_misscheduled && rules.is_active() && !granted.reads_nodes {
        warn!("this account may not read nodes, so the count can trail a deleted node or a widened selector");
    }
    let has_api_service = !rules.is_webhook_only;
    let settings = Settings {
        watches_pods: granted.leads,
        watches_nodes: granted.reads_nodes && (granted.leads || rules.count_misscheduled),
        watches_guard: granted.guard && granted.leads,
        namespace: namespace.into(),
        rules,
    };
    let state = State::start(&client, settings, tasks);
    let front_proxy = if has_api_service { Some(FrontProxy::start(&client, tasks).await?) } else { None };
    let config = tls::CertConfig {
        client: client.clone(),
        namespace: namespace.to_owned(),
        has_api_service,
        has_mutating_webhooks: granted.mutating_webhooks,
        validating_webhooks: [(names::APP, granted.validating_webhooks), (names::GUARD, granted.guard_webhook)]
            .into_iter()
            .filter_map(|(name, is_granted)| is_granted.then_some(name))
            .collect(),
    };
    let tls = tls.start(config, tasks).await?;
    Ok(Started { client, state, granted, tls, front_proxy })
}

async fn until_synced(state: &State) {
    state.until(Caches::can_serve_scales).await;
    if timeout(WAIT_FOR_PODS, state.until(Caches::is_fresh)).await.is_err() {
        warn!("still listing pods or nodes; serving scales meanwhile");
    }
}

async fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}; choose another {flag}"))
}

async fn any_of([first, second]: &mut [Signal; 2]) {
    tokio::select! {
        _ = first.recv() => {}
        _ = second.recv() => {}
    }
}
