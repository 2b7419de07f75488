//! The limits on what a client may take. `docs/security.md` states them.

use std::{fmt::Display, time::Duration};

use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

use super::StatusError;

pub const CONNECTIONS: usize = 256;
pub const HEALTH_CONNECTIONS: usize = 32;
/// In progress at once, for the API and for the webhooks each.
pub const REQUESTS: usize = 256;
/// A list holds its whole answer in memory.
pub const LISTS: usize = 4;
pub const HEADER_BYTES: u32 = 64 * 1024;
/// The front proxy sends one header for each group of the user.
pub const HEADERS: usize = 1024;
const BODY_BYTES: usize = 1024 * 1024;
/// Decoded, a JSON value takes far more memory than its shortest text.
const BODY_VALUES: usize = 50_000;
const BYTES_PER_VALUE: usize = 128;
const ALL_BODIES_BYTES: usize = 8 * BODY_BYTES;

pub const HANDSHAKE_TIME: Duration = Duration::from_secs(5);
pub const FIRST_REQUEST_TIME: Duration = Duration::from_secs(10);
const BODY_TIME: Duration = Duration::from_secs(5);
/// The disruption controller has one worker and no deadline, so every PDB in the cluster waits for this read.
pub const SCALE_TIME: Duration = Duration::from_millis(1500);
pub const REQUEST_TIME: Duration = Duration::from_secs(60);
/// Longer than the 90 s of Go's clients, so that they close first and never send into a closing connection.
pub const IDLE_TIME: Duration = Duration::from_secs(120);
pub const DRAIN_TIME: Duration = Duration::from_secs(20);

/// From a connection, or from the simulation.
pub trait RequestBody: hyper::body::Body<Data = Bytes, Error: Display> + Unpin {}

impl<T: hyper::body::Body<Data = Bytes, Error: Display> + Unpin> RequestBody for T {}

/// Reads request bodies within one shared allowance of memory.
pub struct BodyReader(Semaphore);

/// It takes its share of the allowance until it is dropped.
pub struct Body<'a> {
    pub bytes: Vec<u8>,
    _share: SemaphorePermit<'a>,
}

impl Default for BodyReader {
    fn default() -> Self {
        Self(Semaphore::new(ALL_BODIES_BYTES))
    }
}

impl BodyReader {
    pub async fn read(&self, mut body: impl RequestBody) -> Result<Body<'_>, StatusError> {
        let too_large = |what: String| {
            StatusError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body {what}"))
        };
        let too_long = || too_large(format!("is larger than {BODY_BYTES} bytes"));
        let size = body
            .size_hint()
            .exact()
            .map_or(Ok(BODY_BYTES), usize::try_from)
            .ok()
            .filter(|size| *size <= BODY_BYTES);
        let size = size.ok_or_else(too_long)?;
        let mut share = self.reserve(size)?;
        let read = async {
            let mut bytes = Vec::with_capacity(size);
            while let Some(frame) = body.frame().await {
                let unreadable = |error| {
                    StatusError::new(
                        StatusCode::BAD_REQUEST,
                        format!("cannot read the body: {error}"),
                    )
                };
                let data = frame.map_err(unreadable)?.into_data().unwrap_or_default();
                if bytes.len() + data.len() > size {
                    return Err(too_long());
                }
                bytes.extend_from_slice(&data);
            }
            Ok(bytes)
        };
        let too_slow = format!("the body took longer than {} s", BODY_TIME.as_secs());
        let bytes = timeout(BODY_TIME, read)
            .await
            .map_err(|_| StatusError::new(StatusCode::REQUEST_TIMEOUT, too_slow))??;
        let values = bytes
            .iter()
            .filter(|byte| matches!(byte, b',' | b'{'))
            .count();
        if values > BODY_VALUES {
            return Err(too_large(format!("has more than {BODY_VALUES} values")));
        }
        share.merge(self.reserve(values * BYTES_PER_VALUE)?);
        Ok(Body {
            bytes,
            _share: share,
        })
    }

    fn reserve(&self, bytes: usize) -> Result<SemaphorePermit<'_>, StatusError> {
        let share = u32::try_from(bytes)
            .ok()
            .and_then(|bytes| self.0.try_acquire_many(bytes).ok());
        share.ok_or_else(StatusError::too_many_requests)
    }
}
