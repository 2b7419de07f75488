//! What the mechanisms run on: HTTP, TLS and admission for their webhooks, and the Lease and a driver for their loops.

pub mod admission;
pub mod driver;
pub mod events;
pub mod gate;
pub mod http;
pub mod lease;
mod refusals;
pub mod scheduler;
pub mod tls;
