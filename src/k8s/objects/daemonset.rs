use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::{Deserialize, Serialize};

use super::{
    labels::Labels,
    meta::{Condition, Meta, object},
    pod::PodSpec,
    selector::Selector,
};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct DaemonSet {
    pub metadata: Meta,
    pub spec: DaemonSetSpec,
    pub status: DaemonSetStatus,
}
object!(DaemonSet, DAEMONSETS);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DaemonSetSpec {
    pub selector: Option<Selector>,
    pub min_ready_seconds: i32,
    update_strategy: UpdateStrategy,
    template: Template,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct UpdateStrategy {
    r#type: Box<str>,
    rolling_update: RollingUpdate,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RollingUpdate {
    max_unavailable: Option<IntOrString>,
    max_surge: Option<IntOrString>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: TemplateMeta,
    spec: PodSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct TemplateMeta {
    labels: Labels,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DaemonSetStatus {
    pub desired_number_scheduled: i32,
    pub current_number_scheduled: i32,
    pub number_ready: i32,
    pub number_misscheduled: i32,
    pub observed_generation: i64,
    #[serde(skip_serializing)]
    pub updated_number_scheduled: i32,
    #[serde(skip_serializing)]
    pub number_unavailable: i32,
    #[serde(skip_serializing)]
    conditions: Vec<Condition>,
}

impl DaemonSet {
    pub fn pod_labels(&self) -> &Labels {
        &self.spec.template.metadata.labels
    }

    pub fn pod_spec(&self) -> &PodSpec {
        &self.spec.template.spec
    }

    pub fn template_generation(&self) -> i64 {
        let stated = self.metadata.annotations.template_generation.as_ref();
        stated.and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    /// Whether its controller has pods left to replace.
    pub fn is_rolling(&self) -> bool {
        let status = &self.status;
        self.rolling_update().is_some()
            && status.observed_generation >= self.metadata.generation
            && status.updated_number_scheduled < status.current_number_scheduled
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        Condition::find(&self.status.conditions, kind)
    }

    /// These two are `None` if it has no rolling update.
    pub fn rollout_max_unavailable(&self) -> Option<IntOrString> {
        Some(
            self.rolling_update()?
                .max_unavailable
                .clone()
                .unwrap_or(IntOrString::Int(1)),
        )
    }

    pub fn rollout_max_surge(&self) -> Option<IntOrString> {
        self.rolling_update()?.max_surge.clone()
    }

    fn rolling_update(&self) -> Option<&RollingUpdate> {
        let strategy = &self.spec.update_strategy;
        (&*strategy.r#type != "OnDelete").then_some(&strategy.rolling_update)
    }

    pub fn selector_text(&self) -> String {
        self.spec
            .selector
            .as_ref()
            .map(Selector::to_string)
            .unwrap_or_default()
    }
}
