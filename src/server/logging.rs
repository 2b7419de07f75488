//! Logs go to standard error. Libraries' logs are left out, because they can quote headers and bodies.

use tracing::Level;
use tracing_subscriber::{
    Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt,
};

#[derive(clap::Args)]
#[group(id = "logging")]
pub struct Options {
    /// The form of log lines
    #[arg(long, value_enum, value_name = "FORMAT", default_value = "text")]
    log_format: Format,
    /// The least severe level to log: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: Level,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Options {
    pub fn start(&self) {
        let lines = fmt::layer().with_writer(std::io::stderr).with_target(false);
        let lines = match self.log_format {
            Format::Text => lines.boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), self.log_level);
        tracing_subscriber::registry().with(lines).with(ours).init();
    }
}
