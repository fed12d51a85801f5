//! Makes the requests of the offset store that the queue's position asks for.

use std::rc::Rc;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::time::Instant;

use super::QueueContext;
use crate::BoxError;
use crate::flow::position::{Held, QueuePosition, StoreRequest};
use crate::trouble::Trouble;

/// Only a load finds anything.
type Answer = Result<Held, BoxError>;

#[derive(Default)]
pub struct Committer {
    in_flight: Option<(StoreRequest, LocalBoxFuture<'static, Answer>)>,
    pub trouble: Trouble,
}

impl Committer {
    /// Starts the request that is due.
    pub fn start(
        &mut self,
        context: &Rc<QueueContext>,
        position: &mut QueuePosition,
        now: Instant,
    ) {
        let Some(request) = position.next_store_request(now) else { return };
        let (context, expected) = (context.clone(), position.stored());
        let record = match request {
            StoreRequest::SaveGaps { stamp, .. } => position.record(stamp),
            _ => Vec::new(),
        };
        let answer = async move {
            let (store, group, queue) =
                (&context.group.offsets.store, context.group.name(), &context.queue);
            match request {
                StoreRequest::Load => return load(&context, expected).await,
                StoreRequest::SaveFingerprint(fingerprint) => {
                    store.save_fingerprint(group, queue, fingerprint.to_numbers()).await?;
                }
                StoreRequest::SaveOffset(offset) => store.save(group, queue, offset).await?,
                StoreRequest::SaveGaps { slot, .. } => {
                    store.save_gaps(group, queue, slot, &record).await?
                }
            }
            Ok(Held::default())
        };
        self.in_flight = Some((request, answer.boxed_local()));
    }

    /// Ready when a request has ended, with the stored offset if that is someone else's.
    pub fn poll(
        &mut self,
        context: &QueueContext,
        position: &mut QueuePosition,
        cx: &mut Context<'_>,
        now: Instant,
    ) -> Poll<Option<u64>> {
        let Some((request, answer)) = &mut self.in_flight else { return Poll::Pending };
        let (request, answer) = (*request, ready!(answer.poll_unpin(cx)));
        self.in_flight = None;
        let (QueueContext { group, queue, .. }, offset) = (context, position.offset());
        let mut foreign = None;
        match (request, answer) {
            (StoreRequest::Load, Ok(held)) => {
                let from = position.received();
                foreign = position.loaded(held, context.has_master());
                if position.received() < from {
                    let (offset, back) = (position.received(), from - position.received());
                    group.meters.rewinds.increment(1);
                    queue_event!(
                        warn,
                        group,
                        queue,
                        offset,
                        back,
                        "the broker has lost recent commits, and maybe recent retries; going back \
                         to their originals"
                    );
                }
            }
            (_, Ok(_)) => position.saved(),
            (_, Err(error)) => {
                position.store_failed(now);
                group.meters.failed_commits.increment(1);
                self.trouble.fail(&error, now);
                context.log_failure("commit", Some(offset), &error.to_string(), now);
                return Poll::Ready(None);
            }
        }
        if !position.is_committing() && self.trouble.clear(now).is_some() {
            context.log_success("commit", now);
        }
        Poll::Ready(foreign)
    }
}

/// The fingerprint is read only to explain an offset other than the `expected` one.
async fn load(context: &QueueContext, expected: Option<u64>) -> Answer {
    let offset = context.group.offsets.store.load(context.group.name(), &context.queue).await?;
    let fingerprint = match offset.filter(|_| offset != expected) {
        Some(offset) => context.load_fingerprint(expected.unwrap_or(offset)).await?,
        None => None,
    };
    Ok(Held { offset, fingerprint })
}
