//! How `handlers![..]` finds what `#[consumer]` has declared. Only their output names these.
//!
//! A function's declaration travels in the type of its future. An item beside the function would
//! be missed by `use`, unless it had the same name, and then it would collide with a module.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::Either;

use super::Handler;

/// Implemented by the future of a function that is marked `#[consumer]`.
#[diagnostic::on_unimplemented(
    message = "this function is not a handler",
    label = "it has no `#[consumer]` attribute",
    note = "write `#[consumer(topic = \"..\")]` above the function",
    note = "list a method with the `Arc` of its service, as in `handlers![billing.bill]`"
)]
pub trait Consumer {
    /// The function, with its types erased.
    fn handler() -> Handler;
}

/// A future that cannot exist. It only adds `D` to a type.
pub struct Mark<D, R>(Infallible, PhantomData<fn(D) -> R>);

impl<D, R> Future for Mark<D, R> {
    type Output = R;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<R> {
        match self.0 {}
    }
}

#[diagnostic::do_not_recommend]
impl<F, D: Consumer, R> Consumer for Either<F, Mark<D, R>> {
    fn handler() -> Handler {
        D::handler()
    }
}

/// The same future, which is now a [`Consumer`] as `D` is.
pub fn marked<D: Consumer, F: Future>(_: D, future: F) -> Either<F, Mark<D, F::Output>> {
    Either::Left(future)
}

/// A function of any arguments.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a function marked `#[consumer]`",
    label = "not a function of up to 32 arguments",
    note = "give a `Handler` to `App::handlers` as it is, in an array"
)]
pub trait Listed<Arguments> {
    /// What it returns.
    type Output;

    /// Only the type matters.
    fn output(&self) -> PhantomData<Self::Output> {
        PhantomData
    }
}

macro_rules! listed {
    ($($first:ident $($rest:ident)*)?) => {
        #[diagnostic::do_not_recommend]
        impl<Call, R, $($first, $($rest,)*)?> Listed<($($first, $($rest,)*)?)> for Call
        where
            Call: Fn($($first, $($rest,)*)?) -> R,
        {
            type Output = R;
        }

        $(listed!($($rest)*);)?
    };
}

listed!(
    A0 A1 A2 A3 A4 A5 A6 A7 B0 B1 B2 B3 B4 B5 B6 B7 C0 C1 C2 C3 C4 C5 C6 C7 D0 D1 D2 D3 D4 D5 D6 D7
);

/// The handler of the function whose [`Listed::output`] this is.
pub fn function<Output: Consumer>(_: PhantomData<Output>) -> Handler {
    Output::handler()
}

/// What holds the service whose methods are handlers.
#[diagnostic::on_unimplemented(
    message = "the service must be in an `Arc`, since its calls run at the same time",
    label = "this is `{Self}`",
    note = "write `let service = Arc::new(service);` first"
)]
pub trait SharedService {
    /// The service's own type.
    type Service;

    /// Another handle to it.
    fn share(&self) -> Arc<Self::Service>;
}

#[diagnostic::do_not_recommend]
impl<T> SharedService for Arc<T> {
    type Service = T;

    fn share(&self) -> Arc<T> {
        self.clone()
    }
}

#[diagnostic::do_not_recommend]
impl<T> SharedService for &Arc<T> {
    type Service = T;

    fn share(&self) -> Arc<T> {
        Arc::clone(self)
    }
}

/// Another handle to the service.
pub fn share<S: SharedService>(service: &S) -> Arc<S::Service> {
    service.share()
}

/// What the method that `#[consumer]` has put beside another returns.
#[diagnostic::on_unimplemented(
    message = "this method is not a handler",
    label = "it has no `#[consumer]` attribute, or is private, or does not exist",
    note = "write `#[consumer(topic = \"..\")]` above the method"
)]
pub trait Method {
    /// The method and its service, with their types erased.
    fn into_handler(self) -> Handler;
}

#[diagnostic::do_not_recommend]
impl Method for Handler {
    fn into_handler(self) -> Handler {
        self
    }
}

/// The handler of a method.
pub fn method(companion: impl Method) -> Handler {
    companion.into_handler()
}
