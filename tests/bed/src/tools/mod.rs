//! Finds a program: in `TESTBED_BIN`, on PATH, in the cache, from conda-forge, or from its official release.

mod catalog;

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
pub use catalog::{DEFAULT_KUBERNETES, Release, Tool};

pub struct Finder {
    /// Searched in order, before the cache.
    pub folders: Vec<PathBuf>,
    pub cache: PathBuf,
}

impl Default for Finder {
    fn default() -> Self {
        let variable = |name| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let path = env::var_os("PATH").unwrap_or_default();
        let caches = variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        Self {
            folders: variable("TESTBED_BIN")
                .into_iter()
                .chain(env::split_paths(&path))
                .collect(),
            cache: variable("TESTBED_CACHE")
                .unwrap_or_else(|| caches.unwrap_or_else(env::temp_dir).join("daemonset-scale")),
        }
    }
}

impl Tool {
    /// A test that cannot get its program fails.
    pub fn path(&self) -> PathBuf {
        Finder::default()
            .find(self)
            .unwrap_or_else(|error| panic!("{error:#}"))
    }

    fn fits(&self, program: &Path) -> bool {
        let asking: &[&str] = if self.name == "kubectl" {
            &["version", "--client"]
        } else {
            &["--version"]
        };
        self.minor.as_ref().is_none_or(|wanted| {
            let said = output(Command::new(program).args(asking)).unwrap_or_default();
            said.split(wanted.as_str())
                .skip(1)
                .any(|rest| !rest.starts_with(|next: char| next.is_ascii_digit()))
        })
    }
}

impl Finder {
    pub fn find(&self, tool: &Tool) -> Result<PathBuf> {
        if let Some(found) = self
            .candidates(tool.name)
            .find(|program| tool.fits(program))
        {
            return Ok(found);
        }
        let cached = self.cache.join(format!("{}-{}", tool.name, tool.version));
        fs::create_dir_all(&self.cache)
            .with_context(|| format!("cannot create {}", self.cache.display()))?;
        let lock = fs::File::create(self.cache.join("lock"))?;
        lock.lock()?;
        if !cached.exists() {
            eprintln!(
                "fetching {} {} into {}",
                tool.name,
                tool.version,
                self.cache.display()
            );
            let scratch = tempfile::tempdir_in(&self.cache)?;
            let packaged = self
                .unpack_package(tool, scratch.path())
                .unwrap_or_else(|error| {
                    eprintln!("{error:#}; trying the official release");
                    None
                });
            let fetched = packaged.map_or_else(
                || {
                    download(
                        tool.release
                            .as_ref()
                            .context("it has no release to download")?,
                        scratch.path(),
                    )
                },
                Ok,
            );
            let advice = || {
                format!(
                    "cannot get {}; put it on PATH, or in the folder that TESTBED_BIN names",
                    tool.name
                )
            };
            let program = fetched.with_context(advice)?;
            fs::set_permissions(&program, fs::Permissions::from_mode(0o755))?;
            let _ = fs::remove_file(&cached);
            if program.starts_with(&scratch) {
                fs::rename(program, &cached)
            } else {
                std::os::unix::fs::symlink(program, &cached)
            }?;
        }
        Ok(cached)
    }

    fn candidates(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        self.folders
            .iter()
            .map(move |folder| folder.join(name))
            .filter(|program| program.is_file())
    }

    fn unpack_package(&self, tool: &Tool, scratch: &Path) -> Result<Option<PathBuf>> {
        let installer = ["micromamba", "mamba", "conda"]
            .into_iter()
            .find_map(|name| self.candidates(name).next());
        if let Some((package, installer)) = tool.conda.as_ref().zip(installer) {
            let prefix = self
                .cache
                .join(format!("conda-{}", package.replace('=', "-")));
            let program = prefix.join("bin").join(tool.name);
            if !program.exists() {
                let _ = fs::remove_dir_all(&prefix);
                let arguments = [
                    "create",
                    "--yes",
                    "--quiet",
                    "--override-channels",
                    "-c",
                    "conda-forge",
                    package,
                    "-p",
                ];
                output(Command::new(installer).args(arguments).arg(prefix))?;
            }
            return Ok(Some(program));
        }
        let Some((package, apt)) = tool.debian.zip(self.candidates("apt-get").next()) else {
            return Ok(None);
        };
        output(
            Command::new(apt)
                .args(["download", package])
                .current_dir(scratch),
        )?;
        let archive = fs::read_dir(scratch)?
            .next()
            .context("apt-get downloaded nothing")??
            .path();
        output(Command::new("dpkg").arg("-x").arg(archive).arg(scratch))?;
        Ok(Some(scratch.join("usr/bin").join(tool.name)).filter(|program| program.exists()))
    }
}

fn download(
    Release {
        url,
        checksums,
        member,
    }: &Release,
    scratch: &Path,
) -> Result<PathBuf> {
    let curl = |url: &str, extra: &[&Path]| {
        output(
            Command::new("curl")
                .args(["-fsSL", "--retry", "2", url])
                .args(extra),
        )
    };
    let name = url.rsplit('/').next().unwrap_or_default();
    let listed = curl(checksums, &[])?;
    let mut lines = listed
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>());
    let published = lines.find_map(|words| match words[..] {
        [sum] => Some(sum),
        [sum, file] if file.trim_start_matches('*') == name => Some(sum),
        _ => None,
    });
    let published = published.with_context(|| format!("{checksums} has no checksum for {name}"))?;
    let file = scratch.join(name);
    curl(url, &[Path::new("-o"), &file])?;
    let actual = sha256(&fs::read(&file)?);
    ensure!(
        actual == published,
        "the checksum of {url} is {actual}, and not the published {published}"
    );
    let Some(member) = member else {
        return Ok(file);
    };
    output(
        Command::new("tar")
            .arg("-xzf")
            .arg(file)
            .arg("-C")
            .arg(scratch)
            .arg(member),
    )?;
    Ok(scratch.join(member))
}

pub fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes)
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
