//! Handlers that are made at run time.

use super::arguments::{Argument, BesideBatch};
use super::declaration::Declaration;
use super::returns::{BatchReturn, MessageReturn, for_batch, for_message};
use super::{Batch, Handler};

impl Handler {
    /// Makes a handler of a closure or a function. It takes and returns what one marked
    /// [`#[consumer]`](crate::consumer) does, and needs a [`topic`](Self::topic).
    ///
    /// The closure is cloned for every call, so put a large value that it captures in an `Arc`.
    ///
    /// ```
    /// use rocketmq_actors::{Handler, Json};
    ///
    /// fn orders_of(tenant: String) -> Handler {
    ///     let (name, topic) = (format!("orders-{tenant}"), format!("{tenant}_orders"));
    ///     let bill = async move |Json(id): Json<u64>| println!("{tenant} bills order {id}");
    ///     Handler::from_fn(name, bill).topic(topic).retry_attempts(5)
    /// }
    /// ```
    pub fn from_fn<Signature>(
        name: impl Into<String>,
        function: impl HandlerFn<Signature>,
    ) -> Self {
        function.into_handler().named(name)
    }
}

/// A closure or function that [`Handler::from_fn`] takes. The compiler infers `Signature`.
#[diagnostic::on_unimplemented(
    message = "this cannot be a handler",
    label = "its arguments, its return type or what it captures do not fit",
    note = "write `async move |a: A, b: B| ..` with up to 12 extractors, such as `Json<T>`, \
            `Message` or `State<T>`, and name their types",
    note = "a `Batch<T>` comes first or last, and only `State<T>`, `Extension<T>` and `Tx<DB>` \
            stand beside it",
    note = "return `()`, `Outcome`, `Reply`, for a batch `Vec<Outcome>`, or a `Result` of one of \
            these whose error is `Display + Send + Sync`",
    note = "what it captures must be `Clone + Send + Sync + 'static`, and its future `Send`"
)]
pub trait HandlerFn<Signature> {
    #[doc(hidden)]
    fn into_handler(self) -> Handler;
}

/// Parts of a `Signature`, which keep the implementations apart.
pub struct BatchFirst;
pub struct BatchLast;

/// Nests expressions or patterns as `Extractors` has them.
macro_rules! nested {
    () => { () };
    ($first:tt $($rest:tt)*) => { ($first, nested!($($rest)*)) };
}

macro_rules! batch_fn {
    ($place:ident, $batch:ident, [$($other:ident)*], $types:tt, $values:tt) => {
        #[diagnostic::do_not_recommend]
        #[allow(non_snake_case, reason = "each value is named after its type")]
        impl<Call, Running, R, T, Kind, $($other,)*>
            HandlerFn<($place, T, Kind, ($($other,)*))> for Call
        where
            Call: FnOnce $types -> Running + Clone + Send + Sync + 'static,
            Running: Future<Output = R> + Send + 'static,
            R: BatchReturn + Send + Sync,
            T: Argument<Kind>,
            $($other: BesideBatch,)*
        {
            fn into_handler(self) -> Handler {
                let mut declaration = Declaration::default();
                let element = declaration.argument::<T, Kind>();
                $(let $other = declaration.beside_batch::<$other>();)*
                let (others, returns) = (nested!($($other)*), for_batch::<R>().with_error());
                declaration.batch(element, others, returns, move |$batch, nested!($($other)*)| {
                    self.clone() $values
                })
            }
        }
    };
}

macro_rules! handler_fn {
    (@one $($argument:ident $kind:ident)*) => {
        #[diagnostic::do_not_recommend]
        #[allow(non_snake_case, reason = "each value is named after its type")]
        impl<Call, Running, R, $($argument, $kind,)*> HandlerFn<(($(($argument, $kind),)*),)> for Call
        where
            Call: FnOnce($($argument),*) -> Running + Clone + Send + Sync + 'static,
            Running: Future<Output = R> + Send + 'static,
            R: MessageReturn + Send + Sync,
            $($argument: Argument<$kind>,)*
        {
            fn into_handler(self) -> Handler {
                #[allow(unused_mut, reason = "a handler may have no arguments")]
                let mut declaration = Declaration::default();
                $(let $argument = declaration.argument::<$argument, $kind>();)*
                let (all, returns) = (nested!($($argument)*), for_message::<R>().with_error());
                declaration.single(all, returns, move |nested!($($argument)*)| {
                    self.clone()($($argument),*)
                })
            }
        }

        batch_fn!(
            BatchFirst, batch, [$($argument)*], (Batch<T>, $($argument),*), (batch, $($argument),*)
        );
    };
    () => { handler_fn!(@one); };
    ($first:ident $first_kind:ident $($rest:ident $kind:ident)*) => {
        handler_fn!(@one $first $first_kind $($rest $kind)*);
        batch_fn!(
            BatchLast, batch, [$first $($rest)*],
            ($first, $($rest,)* Batch<T>), ($first, $($rest,)* batch)
        );
        handler_fn!($($rest $kind)*);
    };
}

handler_fn!(A KA B KB C KC D KD E KE F KF G KG H KH I KI J KJ K KK L KL);
