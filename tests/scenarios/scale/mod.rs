//! The aggregated API, and the floor.

pub mod api;
pub mod auth;
pub mod floor;
pub mod openapi;
