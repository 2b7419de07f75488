//! Finds the cluster through a kubeconfig, or from inside a pod.

use std::{env, io::ErrorKind, panic, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::StatusCode;
use k8s_openapi::apimachinery::pkg::version::Info;
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};

use super::{error::ApiError, kuberc, request::Client};

const PROXY_ADVICE: &str =
    "If kubectl works, run kubectl proxy and use a kubeconfig whose server is its address";

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The kubeconfig to use [default: $KUBECONFIG, then ~/.kube/config, then the pod's ServiceAccount]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// kubectl's preferences, which can forbid exec plugins [default: $KUBERC, then ~/.kube/kuberc]
    #[arg(long, global = true, value_name = "FILE")]
    kuberc: Option<PathBuf>,

    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    user: Option<String>,
    /// A group to impersonate; repeat it for several
    #[arg(long = "as-group", global = true, value_name = "GROUP")]
    groups: Vec<String>,
    /// How long to wait for one request, as in 30s; 0 waits for ever [default: 10s, and 1m for a page of a list]
    #[arg(long, global = true, value_name = "DURATION", value_parser = crate::text::duration)]
    request_timeout: Option<Duration>,
}

impl Connection {
    /// Returns the client and the cluster's version, which proves that it can be reached.
    pub async fn open(&self) -> Result<(Client, Info)> {
        let mut config = self.config().await?;
        kuberc::ensure_plugin_is_allowed(&config.auth_info, self.kuberc.as_deref())?;
        // kube's own retries would hide 429s from our pacing, and hold up answers that should fail fast.
        config.default_retry = false;
        if let Some(user) = &self.user {
            config.auth_info.impersonate = Some(user.clone());
            config.auth_info.impersonate_groups = Some(self.groups.clone());
        }
        ensure!(
            self.user.is_some() || self.groups.is_empty(),
            "--as-group needs --as"
        );
        let url = config.cluster_url.clone();
        ensure!(
            url.scheme().is_some(),
            "the kubeconfig's server {url} has no scheme; put https:// before it"
        );
        let proxy = config
            .proxy_url
            .as_ref()
            .and_then(|proxy| proxy.host())
            .map(String::from);
        let transport = build(config).context("cannot use the kubeconfig's credentials")?;
        let client = Client::new(transport, self.request_timeout);
        match client.read("/version").await {
            Ok(version) => Ok((client, version)),
            Err(error) if error.is(StatusCode::UNAUTHORIZED) => {
                bail!("{url} does not accept the credentials; renew them in the kubeconfig")
            }
            Err(error) if error.code.is_some() => bail!("{url} refuses the request: {error}"),
            Err(error) => match proxy {
                Some(proxy) => {
                    bail!(
                        "cannot reach the cluster at {url} through the proxy {proxy}: {error}. {PROXY_ADVICE}"
                    )
                }
                None => bail!("cannot reach the cluster at {url}: {}", with_advice(&error)),
            },
        }
    }

    async fn config(&self) -> Result<Config> {
        let listed = env::var("KUBECONFIG")
            .ok()
            .filter(|paths| !paths.is_empty());
        let is_default = self.kubeconfig.is_none() && listed.is_none() && self.context.is_none();
        let kubeconfig = match self
            .kubeconfig
            .as_ref()
            .map_or_else(Kubeconfig::read, Kubeconfig::read_from)
        {
            Err(error) if is_default && is_absent(&error) => {
                return Config::incluster().map_err(|error| {
                    anyhow!("no kubeconfig, and not in a pod ({error}); pass --kubeconfig")
                });
            }
            read => read,
        };
        let source = self
            .kubeconfig
            .as_ref()
            .map(|path| path.display().to_string())
            .or(listed);
        let failed = || {
            format!(
                "cannot use the kubeconfig {}",
                source.as_deref().unwrap_or("~/.kube/config")
            )
        };
        let kubeconfig = kubeconfig.map_err(describe).with_context(failed)?;
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..Default::default()
        };
        Config::from_custom_kubeconfig(kubeconfig, &options)
            .await
            .map_err(describe)
            .with_context(failed)
    }
}

/// kube panics on a token that is no valid header. One from an exec plugin never passes through our hands.
fn build(config: Config) -> Result<kube::Client> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let built = panic::catch_unwind(panic::AssertUnwindSafe(|| kube::Client::try_from(config)));
    panic::set_hook(hook);
    match built {
        Ok(Ok(transport)) => Ok(transport),
        Ok(Err(error @ kube::Error::ProxyProtocolUnsupported { .. })) => {
            bail!("{error}. {PROXY_ADVICE}")
        }
        Ok(Err(error)) => bail!(with_advice(&ApiError::of_transport(error))),
        Err(_) => {
            bail!("the token has a line break, or another character that a header cannot hold")
        }
    }
}

/// Explains what Go's TLS accepts and rustls does not.
fn with_advice(error: &ApiError) -> String {
    let text = error.to_string();
    if text.contains("UnsupportedCertVersion") {
        format!(
            "a certificate is X.509 version 1, as on MicroK8s, and only version 3 is supported. {PROXY_ADVICE}"
        )
    } else if text.contains("CaUsedAsEndEntity") || text.contains("UnknownIssuer") {
        format!(
            "the kubeconfig has no certificate authority that signed the server's certificate; \
             the server's own certificate cannot stand in for it ({text}). {PROXY_ADVICE}"
        )
    } else {
        text
    }
}

fn is_absent(error: &KubeconfigError) -> bool {
    match error {
        KubeconfigError::ReadConfig(cause, _) => cause.kind() == ErrorKind::NotFound,
        other => matches!(other, KubeconfigError::FindPath),
    }
}

fn describe(error: KubeconfigError) -> anyhow::Error {
    match error {
        KubeconfigError::ReadConfig(cause, path) => anyhow!("{}: {cause}", path.display()),
        KubeconfigError::CurrentContextNotSet => {
            anyhow!("it has no current context; pass --context")
        }
        KubeconfigError::LoadContext(name) => {
            anyhow!("it has no context {name:?}; see kubectl config get-contexts")
        }
        // The parser's message quotes the file, which holds keys and tokens.
        KubeconfigError::Parse(cause) => match cause.location() {
            Some(at) => anyhow!(
                "it is not valid kubeconfig YAML at line {}, column {}",
                at.line(),
                at.column()
            ),
            None => anyhow!("it is not valid kubeconfig YAML"),
        },
        KubeconfigError::ParseNoProxy(cause) => {
            anyhow!("NO_PROXY has an entry that cannot be read, or an empty one: {cause}")
        }
        other => anyhow!("{other}"),
    }
}
