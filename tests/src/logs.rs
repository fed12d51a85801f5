//! The framework's log events, kept for each group. `RUST_LOG=debug` also prints them.
//!
//! The subscriber is global because the events come from the framework's own thread.

use std::collections::BTreeMap;
use std::fmt::Debug;

use parking_lot::Mutex;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{EnvFilter, LevelFilter};
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, fmt};

use crate::Journal;

static GROUPS: Mutex<BTreeMap<String, Journal<Log>>> = Mutex::new(BTreeMap::new());

/// One log event.
#[derive(Debug, Clone)]
pub struct Log {
    /// How grave it is.
    pub level: Level,
    fields: BTreeMap<&'static str, String>,
}

impl Log {
    /// A field's text without quotes, which is empty if it is absent. `message` is a field too.
    pub fn field(&self, name: &str) -> &str {
        self.fields.get(name).map_or("", |value| value.trim_matches('"'))
    }

    /// Whether it is a warning or an error in which some field contains `text`.
    pub fn warns_of(&self, text: &str) -> bool {
        self.level <= Level::WARN && self.fields.values().any(|value| value.contains(text))
    }
}

impl Visit for Log {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.insert(field.name(), value.to_owned());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.fields.insert(field.name(), format!("{value:?}"));
    }
}

/// The events whose `group` field is `group`. Those that have none are under `""`.
pub fn logs(group: &str) -> Journal<Log> {
    GROUPS.lock().entry(group.to_owned()).or_default().clone()
}

struct Capture;

impl<S: Subscriber> Layer<S> for Capture {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut log = Log { level: *event.metadata().level(), fields: BTreeMap::new() };
        event.record(&mut log);
        logs(log.field("group")).push(log);
    }
}

pub(crate) fn install() {
    let printed = EnvFilter::builder().with_default_directive(Level::INFO.into()).from_env_lossy();
    tracing_subscriber::registry()
        .with(Capture.with_filter(LevelFilter::DEBUG))
        .with(fmt::layer().with_test_writer().with_filter(printed))
        .try_init()
        // A test program may bring a subscriber of its own.
        .ok();
}
