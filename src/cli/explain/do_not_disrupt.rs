//! Karpenter's `karpenter.sh/do-not-disrupt` on a pod: "true", or a duration from the pod's start.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use crate::k8s::objects::Pod;

#[derive(Debug, PartialEq)]
pub enum Protection {
    Lasting,
    Until(Timestamp),
}

/// `None` if the pod is not protected now. Karpenter ignores a value that it cannot read.
pub fn protection(pod: &Pod, now: Timestamp) -> Option<Protection> {
    if pod.is_finished() || pod.is_terminating() {
        return None;
    }
    let value = pod.metadata.annotations.do_not_disrupt.as_deref()?;
    if value == "true" {
        return Some(Protection::Lasting);
    }
    let duration: kube::core::Duration = value.parse().ok()?;
    if duration.is_negative() || duration == Duration::ZERO {
        return None;
    }
    match pod.start_time() {
        Some(start) => start
            .checked_add(Duration::from(duration))
            .ok()
            .filter(|end| *end > now)
            .map(Protection::Until),
        None => Some(Protection::Lasting),
    }
}

#[test]
fn it_lasts_from_the_pods_start() {
    let start: Timestamp = "2026-01-01T00:00:00Z".parse().unwrap();
    let of = |value: &str, start: Option<Timestamp>, now| {
        let pod = serde_json::json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": value}}, "status": {"startTime": start}});
        protection(&serde_json::from_value(pod).unwrap(), now)
    };
    let (later, end) = (
        start + Duration::from_hours(1),
        start + Duration::from_mins(90),
    );
    assert_eq!(
        ["1.5h", "1h30m"].map(|value| of(value, Some(start), later)),
        [(); 2].map(|()| Some(Protection::Until(end)))
    );
    assert_eq!(
        [of("true", Some(start), later), of("1s", None, later)],
        [(); 2].map(|()| Some(Protection::Lasting))
    );
    assert!(
        ["1h", "2d", "-2h", "2", "1h 30m", "false", "True", ""]
            .iter()
            .all(|value| of(value, Some(start), later).is_none())
    );
}
