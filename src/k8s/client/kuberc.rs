//! kubectl's preferences file, which can forbid the programs that a kubeconfig asks to run.

use std::{
    env,
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kube::config::AuthInfo;
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Preference {
    credential_plugin_policy: String,
    credential_plugin_allowlist: Option<Vec<Allowed>>,
}

#[derive(Deserialize)]
struct Allowed {
    #[serde(alias = "name")]
    command: String,
}

/// `given` is the value of `--kuberc`. A file that cannot be understood allows nothing.
pub fn ensure_plugin_is_allowed(user: &AuthInfo, given: Option<&Path>) -> Result<()> {
    let provider = user
        .auth_provider
        .as_ref()
        .and_then(|provider| provider.config.get("cmd-path"));
    let Some(command) = user
        .exec
        .as_ref()
        .and_then(|exec| exec.command.as_ref())
        .or(provider)
    else {
        return Ok(());
    };
    let named = env::var_os("KUBERC")
        .filter(|path| !path.is_empty())
        .map(PathBuf::from);
    let usual = || {
        env::home_dir()
            .map(|home| home.join(".kube/kuberc"))
            .filter(|path| path.exists())
    };
    let Some(path) = given
        .map(Into::into)
        .or(named)
        .or_else(usual)
        .filter(|path| path != "off")
    else {
        return Ok(());
    };

    let context = || {
        format!(
            "the kuberc file {} does not allow the exec plugin {command}",
            path.display()
        )
    };
    let mut file = File::open(&path).with_context(context)?;
    for preference in
        serde_saphyr::read_with_options(&mut file, serde_saphyr::options! { with_snippet: false })
    {
        let preference: Preference = preference
            .map_err(|error| anyhow!("it is not valid YAML: {error}"))
            .with_context(context)?;
        preference.ensure_allows(command).with_context(context)?;
    }
    Ok(())
}

impl Preference {
    fn ensure_allows(&self, command: &str) -> Result<()> {
        match (
            self.credential_plugin_policy.as_str(),
            &self.credential_plugin_allowlist,
        ) {
            ("" | "AllowAll", None) => {}
            ("DenyAll", _) => bail!("its credentialPluginPolicy is DenyAll"),
            ("Allowlist", Some(allowed)) => {
                let is_it = |allowed: &Allowed| {
                    allowed.command == command
                        || located(command)
                            .is_some_and(|path| located(&allowed.command) == Some(path))
                };
                ensure!(
                    allowed.iter().any(is_it),
                    "it is not in credentialPluginAllowlist"
                );
            }
            _ => {
                bail!(
                    "credentialPluginPolicy must be AllowAll, DenyAll, or Allowlist with a credentialPluginAllowlist"
                )
            }
        }
        Ok(())
    }
}

/// Where a shell would find it.
fn located(command: &str) -> Option<PathBuf> {
    if command.contains('/') {
        return Some(command.into());
    }
    let is_program = |path: &PathBuf| {
        fs::metadata(path)
            .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(command))
        .find(is_program)
}
