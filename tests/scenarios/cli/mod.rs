//! The command line.

pub mod accounting;
pub mod agreement;
pub mod causes;
pub mod check;
pub mod check_files;
pub mod command_line;
pub mod explain;
pub mod kubeconfig;
pub mod like_kubectl;
pub mod previews;
