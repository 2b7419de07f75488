//! The manifests and the chart.

pub mod chart;
pub mod fence;
pub mod providers;
pub mod rights;
pub mod scope;
pub mod uninstall;
pub mod upgrade;
pub mod webhook_only;
