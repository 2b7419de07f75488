//! Kubernetes itself: slim forms of its objects, and the client that reads, watches and writes them.

pub mod client;
pub mod objects;
pub mod patches;
