//! The manifests and the chart.

pub mod chart;
pub mod fence;
pub mod providers;
pub mod rights;
pub mod scope;
mod stored;
pub mod uninstall;
mod webhook_only;
