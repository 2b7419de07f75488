//! What is wrong or risky, each with its remedy.

mod design;
mod finding;
mod guard;
mod install;
mod pdb;
mod pods;

pub use self::{
    design::selects_nothing,
    finding::{CODES, Finding, Severity, write},
    guard::{COST_OF_GUARDING, of_guard, open_nodes, set_aside},
    install::of_install,
    pdb::of_pdb,
};
