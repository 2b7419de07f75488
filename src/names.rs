//! The public names. Clusters store them and programs depend on them, so none may change.

/// The Service, the webhook configuration, the Lease and our field manager.
pub const APP: &str = "daemonset-scale";
pub const GROUP: &str = "daemonset-scale.io";
pub const VERSION: &str = "v1";
pub const API_VERSION: &str = "daemonset-scale.io/v1";
pub const KIND: &str = "DaemonSet";
pub const RESOURCE: &str = "daemonsets";
pub const SHORT_NAME: &str = "dsscale";
pub const API_SERVICE: &str = "v1.daemonset-scale.io";
pub const WEBHOOK: &str = "link.daemonset-scale.io";
pub const WEBHOOK_PATH: &str = "/link";
pub const TLS_SECRET: &str = "daemonset-scale-tls";
pub const LINK_ANNOTATION: &str = "daemonset-scale.io/link";
pub const NUDGE_ANNOTATION: &str = "daemonset-scale.io/nudged-at";
