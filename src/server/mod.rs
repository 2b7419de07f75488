//! `daemonset-scale serve`: starts the parts in order, and stops them gracefully.

mod cordon_webhook;
pub mod flags;
mod health;
mod leader;
mod logging;
mod peers;
mod permissions;
mod readiness;
pub mod replica;
mod router;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::apimachinery::pkg::version::Info;
use tokio::{
    net::TcpListener,
    signal::unix::{Signal, SignalKind, signal},
    sync::{Notify, watch},
    time::sleep,
};
use tracing::info;

use self::{flags::Flags, replica::Replica, router::Router};
use crate::{
    clock::Clock, k8s::client::Connection, pdb::install::Install, runtime::tls,
    scale::auth::FrontProxy, tasks::Tasks,
};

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
    pub flags: Flags,
}

/// Everything that is needed to serve.
struct Started {
    replica: Arc<Replica>,
    tls: rustls::ServerConfig,
    front_proxy: Option<FrontProxy>,
}

/// `namespace` is that of our Service, certificate Secret and Lease.
pub async fn run(
    options: Options,
    namespace: Option<String>,
    connection: &Connection,
) -> Result<()> {
    let Options {
        listen,
        health_listen,
        shutdown_delay,
        tls,
        logging,
        flags,
    } = options;
    if let Some(conflict) = flags.conflict() {
        bail!(conflict);
    }
    let install = flags.complete(namespace.as_deref());
    logging.start();
    let mut signals = [
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    ];
    let socket = bind(listen, "--listen").await?;
    let ready = watch::Sender::new(false);
    let mut tasks = Tasks::default();
    tasks.spawn(
        "health server",
        health::serve(
            bind(health_listen, "--health-listen").await?,
            ready.subscribe(),
        ),
    );

    let startup = async {
        let started = start(connection, &install, tls, &mut tasks).await?;
        tokio::select! {
            () = started.replica.until_synced() => Ok(started),
            death = tasks.failure() => Err(death),
        }
    };
    let Started {
        replica,
        tls,
        front_proxy,
    } = tokio::select! {
        started = startup => started?,
        () = any_of(&mut signals) => return Ok(()),
    };
    ready.send_replace(true);
    info!(version = env!("CARGO_PKG_VERSION"), address = %socket.local_addr()?, "ready");

    let stopping = Notify::new();
    let leading = replica.lead(stopping.notified());
    let stop = async {
        tokio::select! {
            () = any_of(&mut signals) => {}
            _ = replica.keep_readiness(|is_ready| ready.send_modify(|ready| *ready = is_ready)) => {}
        }
        info!("shutting down");
        ready.send_replace(false);
        stopping.notify_one();
        sleep(shutdown_delay).await;
    };
    let serving = Router::new(replica.clone(), front_proxy, ready.subscribe()).serve(
        socket,
        Arc::new(tls),
        stop,
    );
    tokio::select! {
        ((), ()) = async { tokio::join!(leading, serving) } => Ok(()),
        death = tasks.failure() => Err(death),
    }
}

/// What a guard pod runs. A container's first process ignores a signal for which it has no handler.
pub async fn pause(health_listen: Option<SocketAddr>) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    if let Some(address) = health_listen {
        let socket = bind(address, "--health-listen").await?;
        tokio::spawn(health::serve(socket, watch::channel(true).1));
    }
    terminate.recv().await;
    Ok(())
}

async fn start(
    connection: &Connection,
    install: &Install,
    tls: tls::Options,
    tasks: &mut Tasks,
) -> Result<Started> {
    let (client, version) = connection.open().await?;
    ensure_supported(&version)?;
    permissions::verify(&client, install, tls.is_self_managed()).await?;
    let pod_name =
        std::env::var("POD_NAME").unwrap_or_else(|_| format!("{:016x}", fastrand::u64(..)));
    let replica = Replica::start(&client, install, &pod_name, Clock::default(), tasks);
    let front_proxy = if install.has_api_service {
        Some(FrontProxy::start(&client, tasks).await?)
    } else {
        None
    };
    let tls = tls.start(&client, install, tasks).await?;
    Ok(Started {
        replica: Arc::new(replica),
        tls,
        front_proxy,
    })
}

fn ensure_supported(version: &Info) -> Result<()> {
    // Managed clusters report minors such as "30+".
    let number = |text: &str| text.trim_end_matches('+').parse::<u32>().ok();
    let is_too_old = number(&version.major)
        .zip(number(&version.minor))
        .is_some_and(|found| found < (1, 30));
    ensure!(
        !is_too_old,
        "this needs Kubernetes 1.30 or later, and the cluster runs {}",
        version.git_version
    );
    Ok(())
}

async fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}; choose another {flag}"))
}

async fn any_of([first, second]: &mut [Signal; 2]) {
    tokio::select! {
        _ = first.recv() => {}
        _ = second.recv() => {}
    }
}

#[test]
fn kubernetes_before_1_30_is_refused() {
    let is_supported = |minor: &str| {
        ensure_supported(&Info {
            major: "1".into(),
            minor: minor.into(),
            ..Info::default()
        })
        .is_ok()
    };
    assert_eq!(
        ["9", "29+", "30", "34+"].map(is_supported),
        [false, false, true, true]
    );
}
