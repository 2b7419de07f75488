//! The public names. Clusters store them and programs depend on them, so none may change.

/// The Service, the webhook configurations, the Lease and our field manager.
pub const APP: &str = "daemonset-scale";
pub const GROUP: &str = "daemonset-scale.io";
pub const VERSION: &str = "v1";
pub const API_VERSION: &str = "daemonset-scale.io/v1";
pub const KIND: &str = "DaemonSet";
pub const RESOURCE: &str = "daemonsets";
pub const SHORT_NAME: &str = "dsscale";
pub const API_SERVICE: &str = "v1.daemonset-scale.io";
pub const EVICTION_WEBHOOK: &str = "eviction.daemonset-scale.io";
pub const FALLBACK_WEBHOOK: &str = "fallback.daemonset-scale.io";
pub const CORDON_WEBHOOK: &str = "cordon.daemonset-scale.io";
pub const GUARD_WEBHOOK: &str = "guard.daemonset-scale.io";
pub const ROLLOUT_WEBHOOK: &str = "rollout.daemonset-scale.io";
/// On a DaemonSet, while a guarded PDB holds its rollout.
pub const ROLLOUT_CONDITION: &str = "daemonset-scale.io/RolloutWaiting";
/// The drain guard's ConfigMap, DaemonSet, PriorityClass and webhook configuration, and how the name of each guard pod begins.
pub const GUARD: &str = "daemonset-scale-guard";
/// The namespace in which each kubelet renews a Lease.
pub const NODE_LEASES: &str = "kube-node-lease";
pub const NAME_LABEL: &str = "app.kubernetes.io/name";
pub const GUARD_ANNOTATION: &str = "daemonset-scale.io/guard-drains";
pub const FLOOR_ANNOTATION: &str = "daemonset-scale.io/min-replicas";
pub const ONE_AT_A_TIME_ANNOTATION: &str = "daemonset-scale.io/one-at-a-time";
pub const LIMIT_PER_ANNOTATION: &str = "daemonset-scale.io/limit-per";
pub const REPLACEMENT_TIMEOUT_ANNOTATION: &str = "daemonset-scale.io/replacement-timeout";
pub const IGNORE_UNTIL_ANNOTATION: &str = "daemonset-scale.io/ignore-until";
/// On a guard pod: the node that it is for, the uid of that node, and the generation of the template that it was made from.
pub const NODE_ANNOTATION: &str = "daemonset-scale.io/node";
pub const NODE_UID_ANNOTATION: &str = "daemonset-scale.io/node-uid";
pub const GENERATION_LABEL: &str = "daemonset-scale.io/template-generation";
/// On a guard pod: the uid that the ConfigMap with the reservations had when the pod was made.
pub const CONFIG_MAP_ANNOTATION: &str = "daemonset-scale.io/config-map";
/// On a guard pod that was made for a node that is being removed. A policy keeps its kubelet from failing it.
pub const HOLDS_REMOVAL_LABEL: &str = "daemonset-scale.io/holds-removal";
/// The scheduling gate of a guard pod that must finish before it is bound.
pub const FINISH_GATE: &str = "daemonset-scale.io/finish";
/// On the guard pod that is to prove a node back: when that node had settled.
pub const SETTLED_ANNOTATION: &str = "daemonset-scale.io/settled-at";
/// A replica writes it on its own pod, to prove its cache.
pub const BARRIER_ANNOTATION: &str = "daemonset-scale.io/barrier";
pub const TLS_SECRET: &str = "daemonset-scale-tls";
pub const LINK_ANNOTATION: &str = "daemonset-scale.io/link";
pub const NUDGE_ANNOTATION: &str = "daemonset-scale.io/nudged-at";
pub const GUARDED_BY_ANNOTATION: &str = "daemonset-scale.io/guarded-by";
/// `check` sets it in a dry run, to see whether the eviction check answers.
pub const PROBE_ANNOTATION: &str = "daemonset-scale.io/probe";
