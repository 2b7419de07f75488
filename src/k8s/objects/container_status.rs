//! What the kubelet says about one container.

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    pub name: String,
    ready: bool,
    state: State,
    last_state: State,
}

/// With neither, it runs.
#[derive(Clone, Debug, Default, Deserialize)]
struct State {
    waiting: Option<Box<Detail>>,
    terminated: Option<Box<Detail>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Detail {
    reason: String,
    message: String,
    exit_code: i32,
}

impl ContainerStatus {
    pub fn is_crashing(&self) -> bool {
        self.state
            .waiting
            .as_ref()
            .is_some_and(|waiting| waiting.reason == "CrashLoopBackOff")
    }

    /// Why it keeps its pod from being Ready, if it does.
    pub fn trouble(&self, pod: &str) -> Option<String> {
        let name = &self.name;
        let ended = |end: &Detail| format!("{} (exit code {})", end.reason, end.exit_code);
        Some(
            match (
                &self.state.waiting,
                &self.state.terminated,
                &self.last_state.terminated,
            ) {
                _ if self.ready => return None,
                (Some(_), _, Some(last)) if self.is_crashing() => {
                    format!(
                        "container {name} is in CrashLoopBackOff after {}",
                        ended(last)
                    )
                }
                (Some(waiting), ..)
                    if waiting.message.is_empty() || waiting.message.contains(pod) =>
                {
                    format!("container {name} is waiting with {}", waiting.reason)
                }
                (Some(waiting), ..) => format!(
                    "container {name} is waiting with {}: {}",
                    waiting.reason, waiting.message
                ),
                (None, Some(end), _) => format!("container {name} has ended with {}", ended(end)),
                (None, None, _) => {
                    format!("container {name} is running, but is not ready or has not finished")
                }
            },
        )
    }
}
