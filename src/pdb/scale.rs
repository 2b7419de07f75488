//! A DaemonSet's scale.

use k8s_openapi::{
    api::autoscaling::v1::{Scale, ScaleSpec, ScaleStatus},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use crate::k8s::objects::DaemonSet;

/// Far above any cluster, and low enough that the disruption controller's sums cannot overflow.
pub const HIGHEST_FLOOR: i32 = 1_000_000;

pub fn desired(daemonset: &DaemonSet) -> i32 {
    daemonset.status.desired_number_scheduled
}

/// The least that its scale may be. A value that is no count is ignored.
pub fn floor(daemonset: &DaemonSet) -> Option<i32> {
    let value = daemonset.metadata.annotations.min_replicas.as_deref()?;
    value
        .parse()
        .ok()
        .filter(|floor| (0..=HIGHEST_FLOOR).contains(floor))
}

/// What is wrong with its `min-replicas` annotation, if anything.
pub fn floor_mistake(daemonset: &DaemonSet) -> Option<String> {
    if floor(daemonset).is_some() {
        return None;
    }
    let value = daemonset.metadata.annotations.min_replicas.as_deref()?;
    let value: String = value.chars().take(40).collect();
    let name = crate::names::FLOOR_ANNOTATION;
    Some(format!(
        "{name} is {value:?}, which is no count from 0 to {HIGHEST_FLOOR}, so it is ignored"
    ))
}

/// The Scale's `spec.replicas`.
pub fn replicas(daemonset: &DaemonSet) -> i32 {
    desired(daemonset).max(floor(daemonset).unwrap_or(0))
}

pub fn scale(daemonset: &DaemonSet) -> Scale {
    let meta = &daemonset.metadata;
    Scale {
        metadata: ObjectMeta {
            name: Some(meta.name.clone()),
            namespace: Some(meta.namespace.clone()),
            uid: Some(meta.uid.clone()),
            resource_version: Some(meta.resource_version.clone()),
            creation_timestamp: meta.creation_timestamp.clone(),
            ..Default::default()
        },
        spec: Some(ScaleSpec {
            replicas: Some(replicas(daemonset)),
        }),
        status: Some(ScaleStatus {
            replicas: daemonset.status.current_number_scheduled,
            selector: Some(daemonset.selector_text()),
        }),
    }
}

#[test]
fn only_a_floor_that_is_a_count_raises_the_scale() {
    let with = |floor: &str| {
        let metadata =
            serde_json::json!({"annotations": {"daemonset-scale.io/min-replicas": floor}});
        let status = serde_json::json!({"desiredNumberScheduled": 2, "numberMisscheduled": 3});
        replicas(
            &serde_json::from_value(serde_json::json!({"metadata": metadata, "status": status}))
                .unwrap(),
        )
    };
    assert_eq!(["1", "4"].map(with), [2, 4]);
    assert_eq!(
        ["-4", "4.0", "four", "50%", "99999999999"].map(with),
        [2; 5]
    );
}
