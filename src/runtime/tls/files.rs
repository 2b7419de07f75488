//! A certificate in files, as cert-manager or a mounted Secret provides it.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use tracing::warn;

use super::{Serving, pem::Identity};
use crate::tasks::Tasks;

/// Polled, because the kubelet swaps a symbolic link above the files and a watch on them would miss it.
const POLL: Duration = Duration::from_secs(2);

pub fn start(
    certificate: PathBuf,
    key: PathBuf,
    serving: Serving,
    tasks: &mut Tasks,
) -> Result<()> {
    let read =
        |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    let mut served = None;
    let mut load = move || -> Result<()> {
        let content = (read(&certificate)?, read(&key)?);
        if served.as_ref() != Some(&content) {
            let files = || {
                format!(
                    "cannot use {} with {}",
                    certificate.display(),
                    key.display()
                )
            };
            serving.set(Identity::parse(&content.0, &content.1).with_context(files)?);
            served = Some(content);
        }
        Ok(())
    };
    load()?;
    tasks.spawn("reloading of the certificate", async move {
        let mut was_good = true;
        loop {
            tokio::time::sleep(POLL).await;
            let outcome = load();
            if let (Err(error), true) = (&outcome, was_good) {
                warn!(
                    error = format!("{error:#}"),
                    "keeping the last good certificate"
                );
            }
            was_good = outcome.is_ok();
        }
    });
    Ok(())
}
