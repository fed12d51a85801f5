//! Users' code that drops messages before they are buffered.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use metrics::Counter;

use crate::Message;
use crate::config::HandlerPlan;
use crate::error_text::shortened;
use crate::outcome::panic_text;
use crate::telemetry::{self, ByTopic};

type Hook = Arc<dyn Fn(&Message) -> bool + Send + Sync>;

/// An app's filters, each with the one handler that it is for, if any.
#[derive(Clone, Default)]
pub(crate) struct FilterHooks(Vec<(Option<String>, Hook)>);

impl FilterHooks {
    pub fn push(
        &mut self,
        handler: Option<String>,
        keep: impl Fn(&Message) -> bool + Send + Sync + 'static,
    ) {
        self.0.push((handler, Arc::new(keep)));
    }

    /// The handlers that have a filter of their own.
    pub fn named_handlers(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|(handler, _)| handler.as_deref())
    }

    pub(super) fn gate(&self, group: &str, handler: &HandlerPlan) -> Gate {
        let applying = self.0.iter().filter(|(only, _)| only.iter().all(|it| *it == handler.name));
        Gate {
            hooks: applying.map(|(_, hook)| hook.clone()).collect(),
            dropped: ByTopic::new(&handler.topics, |topic| {
                telemetry::messages(group, topic, &handler.name, "filtered")
            }),
            has_warned: Cell::new(false),
        }
    }
}

/// The filters before one handler.
pub(super) struct Gate {
    hooks: Vec<Hook>,
    dropped: ByTopic<Counter>,
    has_warned: Cell<bool>,
}

impl Gate {
    pub fn is_open(&self) -> bool {
        self.hooks.is_empty()
    }

    /// A filter that panics has not decided, so the message is kept.
    pub fn admits(&self, group: &str, message: &Message) -> bool {
        // A filter that reads the body inflates it in this clone, and not in the buffer's.
        let message = &message.clone();
        let keeps = |hook: &Hook| {
            catch_unwind(AssertUnwindSafe(|| hook(message))).unwrap_or_else(|panic| {
                if !self.has_warned.replace(true) {
                    let (id, reason) = (message.id(), shortened(panic_text(&*panic)));
                    tracing::error!(group, id, reason, "a filter panicked; such messages are kept");
                }
                true
            })
        };
        // A body that turns out not to inflate goes on, to become a dead letter.
        let admitted = self.hooks.iter().all(keeps) || message.defect().is_some();
        if !admitted {
            self.dropped.of(message).increment(1);
        }
        admitted
    }
}
