//! The macros' output needs only `rocketmq-actors`, and trips none of a strict crate's lints.

#![no_implicit_prelude]
#![deny(warnings, unreachable_pub, unused_qualifications, missing_debug_implementations)]
#![deny(clippy::pedantic)]

use ::rocketmq_actors::{Batch, Bytes, Outcome, State, consumer, handlers};
use ::std::future::ready;

/// Takes one message.
#[consumer(topic = "orders", tag = "paid", timeout = "1s", retry(attempts = 2))]
pub async fn input(_: Bytes, _: State<u8>) {
    ready(()).await;
}

#[consumer(topic = "clicks", batch(size = 100_000, bytes = "4MiB"))]
async fn declaration(_: State<u8>, _: Batch<Bytes>) -> Outcome {
    ready(Outcome::Done).await
}

#[consumer(topic = "orders")]
#[expect(dead_code, reason = "the warning is how a user learns that a handler is in no list")]
async fn unlisted() {
    ready(()).await;
}

#[derive(::std::fmt::Debug)]
struct Service;

impl Service {
    #[consumer(topic = ["orders", "refunds"])]
    async fn service(&self, _: Bytes) {
        ready(self).await;
    }
}

/// Its error cannot cross threads.
#[consumer(topic = "orders")]
async fn returns(_ignored: Bytes) -> ::std::result::Result<(), ::std::rc::Rc<str>> {
    ready(()).await;
    ::std::result::Result::Ok(())
}

#[::std::prelude::v1::test]
fn handlers_build_without_the_prelude_whatever_their_names() {
    let service = ::std::sync::Arc::new(Service);
    let listed = handlers![
        input,
        declaration,
        returns,
        service.service,
        #[cfg(any())]
        absent,
        #[cfg(any())]
        service.absent
    ];
    ::std::assert_eq!([listed[0].name(), listed[1].name()], ["input", "declaration"]);
}
