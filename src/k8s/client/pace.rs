//! Bounds the load that calls to a webhook, forged or not, can put on kube-apiserver.

use std::{
    sync::{Mutex, PoisonError},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

/// 100 requests a second.
const INTERVAL: Duration = Duration::from_millis(10);

pub struct Pace {
    burst: u32,
    /// The moment at which the requests so far are paid for.
    paid_until: Mutex<Instant>,
}

impl Pace {
    pub fn after_burst_of(burst: u32) -> Self {
        Self {
            burst,
            paid_until: Mutex::new(Instant::now()),
        }
    }

    /// Waits until that many requests may be made. Returns false at once if that would be after `deadline`.
    pub async fn admits(&self, requests: usize, deadline: Instant) -> bool {
        let now = Instant::now();
        let turn = {
            let mut paid_until = self
                .paid_until
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            let start = now.max(*paid_until);
            let turn = now + (start - now).saturating_sub(INTERVAL * self.burst);
            if turn > deadline {
                return false;
            }
            *paid_until = start + INTERVAL * u32::try_from(requests).unwrap_or(self.burst);
            turn
        };
        if turn > now {
            sleep_until(turn).await;
        }
        true
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_passes_then_the_rate_holds_and_a_flood_is_refused() {
    let pace = Pace::after_burst_of(50);
    let start = Instant::now();
    let wait = async |_| {
        pace.admits(1, start + Duration::from_secs(2))
            .await
            .then(|| start.elapsed())
    };
    let waits = futures::future::join_all((0..1000).map(wait)).await;
    assert_eq!(
        [waits[50], waits[150], waits[251]],
        [Some(Duration::ZERO), Some(Duration::from_secs(1)), None]
    );
}
