//! Background tasks that must run for as long as the process does.

use std::{convert::Infallible, future::pending};

use tokio::{
    task::{Id, JoinSet},
    time::{Instant, sleep_until},
};

use crate::collections::HashMap;

#[derive(Default)]
pub struct Tasks {
    running: JoinSet<Infallible>,
    names: HashMap<Id, &'static str>,
}

impl Tasks {
    pub fn spawn(
        &mut self,
        name: &'static str,
        task: impl Future<Output = Infallible> + Send + 'static,
    ) {
        self.names.insert(self.running.spawn(task).id(), name);
    }

    /// Waits for a task to die. The process must then end, so that the kubelet starts a whole one.
    pub async fn failure(&mut self) -> anyhow::Error {
        let Some(Err(death)) = self.running.join_next().await else {
            return pending().await;
        };
        anyhow::anyhow!(
            "the {} stopped: {death}",
            self.names.get(&death.id()).unwrap_or(&"task")
        )
    }
}

pub async fn sleep_until_or_forever(alarm: Option<Instant>) {
    match alarm {
        Some(alarm) => sleep_until(alarm).await,
        None => pending().await,
    }
}

pub fn earliest<T: Ord>(first: Option<T>, second: Option<T>) -> Option<T> {
    first.into_iter().chain(second).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_death_is_reported_by_name() {
        let mut tasks = Tasks::default();
        tasks.spawn("healthy one", pending());
        tasks.spawn("pod watch", async { panic!("a bug") });
        assert!(
            tasks
                .failure()
                .await
                .to_string()
                .starts_with("the pod watch stopped: ")
        );
    }
}
