//! What the framework shares with the `next` that it has given to one layer.

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::Chain;

/// One call of one layer. `T` is how its messages end, and `W` is where they go next.
pub(super) struct Visit<T, W> {
    pub chain: Arc<Chain>,
    /// The layer's place in the chain.
    pub depth: usize,
    pub way: W,
    /// What came out of `run`. The layer returns only outcomes, so the failures wait here.
    pub inner: Mutex<Option<T>>,
    is_over: SetOnce<()>,
}

impl<T, W> Visit<T, W> {
    pub fn is_over(&self) -> bool {
        self.is_over.initialized()
    }

    /// Middleware may spawn `run`. A handler that outlived its call could then run beside its own
    /// retry, or after its queue has moved.
    pub async fn unless_over<R>(&self, work: impl Future<Output = R>) -> Option<R> {
        tokio::select! {
            biased;
            _ = self.is_over.wait() => None,
            result = work => Some(result),
        }
    }
}

/// Ends the visit when the layer returns or is cancelled.
pub(super) struct VisitGuard<T, W>(Arc<Visit<T, W>>);

impl<T, W> VisitGuard<T, W> {
    pub fn new(chain: &Arc<Chain>, depth: usize, way: W) -> Self {
        let (chain, inner, is_over) = (chain.clone(), Mutex::new(None), SetOnce::new());
        Self(Arc::new(Visit { chain, depth, way, inner, is_over }))
    }

    /// Whether the layer has dropped its `next`.
    pub fn is_alone(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// Makes it a visit that has just begun, if it [is alone](Self::is_alone).
    pub fn renew(&mut self) -> Option<&mut W> {
        let visit = Arc::get_mut(&mut self.0)?;
        if visit.inner.get_mut().is_some() {
            *visit.inner.get_mut() = None;
        }
        Some(&mut visit.way)
    }
}

impl<T, W> Deref for VisitGuard<T, W> {
    type Target = Arc<Visit<T, W>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T, W> Drop for VisitGuard<T, W> {
    fn drop(&mut self) {
        // Nearly always the `next` is gone by now, and there is nobody to tell.
        if !self.is_alone() {
            let _ = self.0.is_over.set(());
        }
    }
}
