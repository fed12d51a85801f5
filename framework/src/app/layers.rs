//! The app's middleware, and the methods that add to it.

use std::sync::Arc;

use super::App;
use crate::Handler;
use crate::config::{GroupPlan, Problem};
#[cfg(feature = "tower")]
use crate::middleware::tower::{Call, HandlerService};
use crate::middleware::{BatchMiddleware, Chain, Layer, Middleware};

/// A layer, and the one handler that it is for, if any.
pub(super) struct Added {
    /// With the method that named it.
    only_for: Option<(String, &'static str)>,
    layer: Layer,
}

impl App {
    /// Runs `middleware` around every handler, once for each message.
    ///
    /// Of all middleware and layers, what is added first is outermost.
    pub fn middleware(self, middleware: impl Middleware) -> Self {
        self.add(None, Layer::message(middleware))
    }

    /// Like [`middleware`](Self::middleware), for the handler of this name.
    pub fn middleware_for(self, handler: impl Into<String>, middleware: impl Middleware) -> Self {
        self.add(Some((handler.into(), "App::middleware_for")), Layer::message(middleware))
    }

    /// Runs `middleware` around every handler that takes a [`Batch`](crate::Batch), once for each call.
    pub fn batch_middleware(self, middleware: impl BatchMiddleware) -> Self {
        self.add(None, Layer::batch(middleware))
    }

    /// Like [`batch_middleware`](Self::batch_middleware), for the handler of this name.
    pub fn batch_middleware_for(
        self,
        handler: impl Into<String>,
        middleware: impl BatchMiddleware,
    ) -> Self {
        self.add(Some((handler.into(), "App::batch_middleware_for")), Layer::batch(middleware))
    }

    /// Puts a tower layer around every call of every handler. A batch is one call. It needs the
    /// cargo feature `tower`.
    ///
    /// The layer makes one service, so all handlers share a limit that it sets. An error of that
    /// service counts as the handler's. [`middleware::tower`](crate::middleware::tower) has an example.
    #[cfg(feature = "tower")]
    pub fn layer<L>(self, layer: L) -> Self
    where
        L: tower_layer::Layer<HandlerService, Service: Send + 'static>,
        L::Service: tower_service::Service<
                Call,
                Response = Vec<crate::Outcome>,
                Error: std::fmt::Display + Send + Sync + 'static,
                Future: Send,
            >,
    {
        self.add(None, Layer::service(layer.layer(HandlerService)))
    }

    /// Like [`layer`](Self::layer), for the handler of this name.
    #[cfg(feature = "tower")]
    pub fn layer_for<L>(self, handler: impl Into<String>, layer: L) -> Self
    where
        L: tower_layer::Layer<HandlerService, Service: Send + 'static>,
        L::Service: tower_service::Service<
                Call,
                Response = Vec<crate::Outcome>,
                Error: std::fmt::Display + Send + Sync + 'static,
                Future: Send,
            >,
    {
        let layer = Layer::service(layer.layer(HandlerService));
        self.add(Some((handler.into(), "App::layer_for")), layer)
    }

    fn add(mut self, only_for: Option<(String, &'static str)>, layer: Layer) -> Self {
        self.layers.push(Added { only_for, layer });
        self
    }

    /// The layers that would never run although they name a handler.
    pub(super) fn misplaced_layers(&self) -> impl Iterator<Item = Problem> {
        self.layers.iter().filter_map(|Added { only_for, layer }| {
            let (name, method) = only_for.as_ref()?;
            let Some(handler) = self.handler(name) else {
                let names = Vec::from_iter(self.handlers.iter().map(Handler::name));
                return Some(Problem::unknown_handler(method, name, &names));
            };
            let text = format!("{name:?} takes one message at a time; use App::middleware_for");
            (!layer.applies_to(handler)).then(|| Problem::new(*method, text))
        })
    }

    pub(super) fn chain(&self, group: &GroupPlan, handler: &Handler) -> Arc<Chain> {
        let applies = |added: &&Added| {
            added.layer.applies_to(handler)
                && added.only_for.as_ref().is_none_or(|(name, _)| name == handler.name())
        };
        let layers = self.layers.iter().filter(applies).map(|added| added.layer.clone()).collect();
        let mut handler = handler.clone();
        handler.inbox_key = self.inbox_keys.get(handler.name()).cloned();
        Arc::new(Chain::new(group, handler, self.states.clone(), layers))
    }
}
