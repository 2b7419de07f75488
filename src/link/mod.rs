//! The link: a second owner reference on a pod, which leads the disruption controller to our scale.
//!
//! It changes the owner references of DaemonSet pods, and nothing else. The linker keeps them right, a webhook takes
//! the link off a node that is cordoned, and another keeps the garbage collector from orphaning a linked pod.

mod announcer;
pub mod cordon;
pub mod linker;
pub mod owners_webhook;
pub mod writes;
