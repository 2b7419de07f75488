use std::{error::Error, fmt, time::Duration};

use http::{StatusCode, header, response::Parts};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::client::AuthError;

use crate::text::printable;

const LONGEST_RETRY_AFTER: u64 = 60;
const MOST_RETRIES: u32 = 4;
const FIRST_RETRY: Duration = Duration::from_millis(100);
/// A refusal can quote a whole selector or object.
const LONGEST_MESSAGE: usize = 2000;

/// A request that kube-apiserver refused, or did not answer. kube's own error drops `Retry-After`.
#[derive(Clone, Debug)]
pub struct ApiError {
    /// `None` if no answer came.
    pub code: Option<StatusCode>,
    pub status: Option<Box<Status>>,
    pub retry_after: Option<Duration>,
    message: String,
}

impl ApiError {
    pub(super) fn refused(head: &Parts, body: &[u8]) -> Self {
        let stated = head
            .headers
            .get(header::RETRY_AFTER)
            .and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
        let seconds = stated.or((head.status == StatusCode::TOO_MANY_REQUESTS).then_some(1));
        let status: Option<Box<Status>> = serde_json::from_slice(body).ok();
        // The aggregator says in plain text why it cannot reach a server, as when it rejects the certificate.
        let text = String::from_utf8_lossy(body);
        let plain = (status.is_none() && !text.trim().is_empty())
            .then(|| format!("HTTP {}: {}", head.status, text.trim()));
        let message = status
            .as_ref()
            .and_then(|status| status.message.clone())
            .or(plain);
        Self {
            code: Some(head.status),
            retry_after: seconds
                .map(|seconds| Duration::from_secs(seconds.min(LONGEST_RETRY_AFTER))),
            status,
            ..Self::without_answer(&message.unwrap_or_else(|| format!("HTTP {}", head.status)))
        }
    }

    /// From the `ERROR` event that ends a watch.
    pub(super) fn in_stream(status: Status) -> Self {
        let code = status
            .code
            .and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok());
        Self {
            code,
            ..Self::without_answer(&status.message.unwrap_or_default())
        }
    }

    pub fn without_answer(message: &str) -> Self {
        let message = printable(&message.chars().take(LONGEST_MESSAGE).collect::<String>());
        Self {
            code: None,
            status: None,
            retry_after: None,
            message,
        }
    }

    /// kube's words for a failed exec plugin quote its standard output, which can hold a token.
    pub(super) fn of_transport(error: kube::Error) -> Self {
        let is_auth = |cause: &&(dyn Error + 'static)| cause.is::<AuthError>();
        let auth = causes(&error)
            .find(is_auth)
            .and_then(|cause| cause.downcast_ref());
        match auth {
            Some(AuthError::AuthExecRun { cmd, out }) => {
                let said = String::from_utf8_lossy(&out.stderr);
                Self::without_answer(
                    format!(
                        "the exec plugin {cmd} failed ({}). {}",
                        out.status,
                        said.trim()
                    )
                    .trim(),
                )
            }
            Some(AuthError::AuthExecParse(_) | AuthError::ParseTokenKey(_)) => {
                Self::without_answer("the exec plugin did not print an ExecCredential")
            }
            Some(AuthError::AuthExec(_)) => Self::without_answer("the auth provider gave no token"),
            Some(other) => Self::without_answer(&other.to_string()),
            None => Self::other(error),
        }
    }

    /// Keeps the innermost cause; the layers above it only name the libraries that it passed through.
    pub(super) fn other(error: impl Error + 'static) -> Self {
        Self::without_answer(
            &causes(&error)
                .last()
                .map(ToString::to_string)
                .unwrap_or_default(),
        )
    }

    pub fn is(&self, code: StatusCode) -> bool {
        self.code == Some(code)
    }

    /// Whether validation, admission or authorization said no, so that trying again at once would not help.
    pub fn is_refusal(&self) -> bool {
        [
            StatusCode::BAD_REQUEST,
            StatusCode::FORBIDDEN,
            StatusCode::UNPROCESSABLE_ENTITY,
        ]
        .into_iter()
        .any(|code| self.is(code))
    }

    /// The ResourceQuota admission plugin gives no other sign than these words.
    pub fn exceeds_a_quota(&self) -> bool {
        self.is_refusal() && self.message.contains("exceeded quota")
    }

    /// A refusal, or a webhook that is down and fails closed.
    pub fn is_from_admission(&self) -> bool {
        self.is_refusal()
            || self.message.contains("admission webhook")
            || self.message.contains("failed calling webhook")
    }

    /// A bare 404 is not enough: a proxy, or a kube-apiserver that is still starting, sends those too.
    pub fn denies_existence_of(&self, plural: &str, name: &str) -> bool {
        let details = self
            .status
            .as_ref()
            .and_then(|status| status.details.as_ref());
        self.is(StatusCode::NOT_FOUND)
            && details.is_some_and(|of| {
                of.kind.as_deref() == Some(plural) && of.name.as_deref() == Some(name)
            })
    }

    /// Waits before another try. A refusal, and one failure too many, is handed back.
    pub(super) async fn wait_unless_refused(self, tries: &mut u32) -> Result<(), Self> {
        if self.is_refusal() || *tries >= MOST_RETRIES {
            return Err(self);
        }
        tokio::time::sleep(self.retry_after.unwrap_or(FIRST_RETRY * 2u32.pow(*tries))).await;
        *tries += 1;
        Ok(())
    }

    /// Waits out a 429. Any other error, and one 429 too many, is handed back.
    pub(super) async fn wait_if_throttled(self, tries: &mut u32) -> Result<(), Self> {
        if !self.is(StatusCode::TOO_MANY_REQUESTS) || *tries >= MOST_RETRIES {
            return Err(self);
        }
        *tries += 1;
        tokio::time::sleep(self.retry_after.unwrap_or_default()).await;
        Ok(())
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |error| (*error).source())
}

impl fmt::Display for ApiError {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl Error for ApiError {}
