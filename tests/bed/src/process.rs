//! Child processes that cannot outlive us.

use std::{
    ffi::OsStr,
    fs::File,
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

/// A scratch folder and a process group. A shell outside the group waits on a pipe from us; when the pipe
/// closes, however we end, it kills the group and removes the folder.
pub struct Sandbox {
    pub folder: PathBuf,
    anchor: Child,
    reaper: Child,
}

impl Default for Sandbox {
    fn default() -> Self {
        let folder = tempfile::Builder::new()
            .prefix("daemonset-scale-")
            .tempdir()
            .expect("a scratch folder")
            .keep();
        let waiting = |command: &mut Command| {
            command
                .process_group(0)
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .expect("sh")
        };
        let anchor = waiting(Command::new("sh").args(["-c", "read -r _"]));
        let script = r#"read -r _; kill -9 "-$1"; [ -n "$TESTBED_KEEP" ] || rm -rf "$2" || { sleep 1; rm -rf "$2"; }"#;
        let reaper = waiting(
            Command::new("sh")
                .args(["-c", script, "reaper", &anchor.id().to_string()])
                .arg(&folder),
        );
        Self {
            folder,
            anchor,
            reaper,
        }
    }
}

impl Sandbox {
    /// Nothing of the caller's own kubeconfig, proxy or home reaches the command.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .process_group(self.anchor.id().cast_signed())
            .current_dir(crate::root())
            .stdin(Stdio::null());
        command
            .env_clear()
            .env("HOME", &self.folder)
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.folder.join(name);
        let staged = path.with_added_extension("new");
        std::fs::create_dir_all(path.parent().expect("a folder")).expect("a scratch folder");
        std::fs::write(&staged, content)
            .and_then(|()| std::fs::rename(&staged, &path))
            .expect("a scratch file");
        path.display().to_string()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.reaper.wait();
        let _ = self.anchor.wait();
    }
}

pub struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let log = || {
            File::options()
                .create(true)
                .append(true)
                .open(log)
                .expect("a log file")
        };
        Self(
            command
                .stdout(log())
                .stderr(log())
                .spawn()
                .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")),
        )
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// `None` while it runs, and -1 after a signal.
    pub fn exit_code(&mut self) -> Option<i32> {
        self.0
            .try_wait()
            .expect("our own child")
            .map(|status| status.code().unwrap_or(-1))
    }

    pub fn signal(&mut self, name: &str) {
        if self.exit_code().is_none() {
            run(Command::new("sh").args([
                "-c",
                r#"kill -s "$0" "$1""#,
                name,
                &self.id().to_string(),
            ]))
            .success();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn success(self) -> String {
        assert!(
            self.code == 0,
            "exit code {}:\n{}{}",
            self.code,
            self.stdout,
            self.stderr
        );
        self.stdout
    }

    #[track_caller]
    pub fn failure(self) -> String {
        assert!(
            self.code != 0,
            "expected a failure, and got:\n{}",
            self.stdout
        );
        self.stderr
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

pub fn run(command: &mut Command) -> Outcome {
    run_with_input(command, "")
}

pub fn run_with_input(command: &mut Command, input: &str) -> Outcome {
    let started = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    let mut child = started.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    // A command that ends without reading its input says why in its output.
    let _ = child
        .stdin
        .take()
        .expect("a pipe")
        .write_all(input.as_bytes());
    let output = child.wait_with_output().expect("our own child");
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Outcome {
        code: output.status.code().unwrap_or(-1),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}
