//! The time of day, as one replica has it.

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

/// It is set once, and then follows the monotonic clock. So no step of the system's clock cuts a wait short.
#[derive(Clone, Copy)]
pub struct Clock {
    set_to: Timestamp,
    set_at: Instant,
}

impl Clock {
    pub fn set_to(time: Timestamp) -> Self {
        Self {
            set_to: time,
            set_at: Instant::now(),
        }
    }

    pub fn now(self) -> Timestamp {
        self.set_to
            .checked_add(self.set_at.elapsed())
            .unwrap_or(Timestamp::MAX)
    }
}

impl Default for Clock {
    fn default() -> Self {
        Self::set_to(Timestamp::now())
    }
}
