//! Karpenter's `karpenter.sh/do-not-disrupt` on a pod: "true", or a duration from the pod's start.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::k8s::objects::Pod;

#[derive(Debug, PartialEq)]
pub enum Protection {
    Lasting,
    Until(Timestamp),
}

/// `None` if the pod is not protected now. Karpenter ignores a value that it cannot read.
pub fn protection(pod: &Pod, now: Timestamp) -> Option<Protection> {
    let value =
        pod.metadata.annotations.do_not_disrupt.as_deref().filter(|_| !pod.is_finished() && !pod.is_terminating())?;
    if value == "true" {
        return Some(Protection::Lasting);
    }
    let duration = go_duration(value).filter(SignedDuration::is_positive)?;
    match pod.start_time() {
        Some(start) => start.checked_add(duration).ok().filter(|end| *end > now).map(Protection::Until),
        None => Some(Protection::Lasting),
    }
}

/// As in "1.5h" or "1h30m". Go knows no days and no spaces, unlike the parsers at hand.
fn go_duration(text: &str) -> Option<SignedDuration> {
    let is_number = |letter: char| letter.is_ascii_digit() || letter == '.';
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    let mut seconds = 0.0;
    while !rest.is_empty() {
        let (number, after) = rest.split_at_checked(rest.find(|letter| !is_number(letter))?)?;
        let (unit, after) = after.split_at_checked(after.find(is_number).unwrap_or(after.len()))?;
        let unit = match unit {
            "ns" => 1e-9,
            "us" | "µs" | "μs" => 1e-6,
            "ms" => 1e-3,
            "s" => 1.0,
            "m" => 60.0,
            "h" => 3600.0,
            _ => return None,
        };
        seconds += number.parse::<f64>().ok()? * unit;
        rest = after;
    }
    SignedDuration::try_from_secs_f64(seconds).ok()
}

#[test]
fn it_lasts_from_the_pods_start() {
    let start: Timestamp = "2026-01-01T00:00:00Z".parse().unwrap();
    let of = |value: &str, start: Option<Timestamp>, now| {
        let pod = serde_json::json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": value}}, "status": {"startTime": start}});
        protection(&serde_json::from_value(pod).unwrap(), now)
    };
    let (later, end) = (start + SignedDuration::from_hours(1), start + SignedDuration::from_mins(90));
    assert_eq!(
        ["1.5h", "1h30m"].map(|value| of(value, Some(start), later)),
        [(); 2].map(|()| Some(Protection::Until(end)))
    );
    assert_eq!([of("true", Some(start), later), of("1s", None, later)], [(); 2].map(|()| Some(Protection::Lasting)));
    assert!(
        ["1h", "2d", "-2h", "2", "1h 30m", "false", "True", ""]
            .iter()
            .all(|value| of(value, Some(start), later).is_none())
    );
}
