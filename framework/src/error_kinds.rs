//! The questions that code can ask of every error that may hold a [`RequestError`].

use crate::pull::PullError;
use crate::{
    AdminError, ConnectError, ControlError, RecallError, RequestError, RunError, SendError,
    StartError,
};

macro_rules! kinds {
    ($($error:ty { $($pattern:pat => $request:expr),+ $(; $drain:pat => $timed_out:expr)? })+) => {$(
        impl $error {
            /// The request that has failed, if that is the cause.
            pub fn request_error(&self) -> Option<&RequestError> {
                match self {
                    $($pattern => $request,)+
                    _ => None,
                }
            }

            /// Whether a server, a drain or the reply to a request took too long.
            pub fn is_timeout(&self) -> bool {
                $(if let $drain = self {
                    return $timed_out;
                })?
                self.request_error().is_some_and(RequestError::is_timeout)
            }

            /// See [`RequestError::is_unreachable`].
            pub fn is_unreachable(&self) -> bool {
                self.request_error().is_some_and(RequestError::is_unreachable)
            }

            /// See [`RequestError::is_busy`].
            pub fn is_busy(&self) -> bool {
                self.request_error().is_some_and(RequestError::is_busy)
            }

            /// See [`RequestError::is_denied`].
            pub fn is_denied(&self) -> bool {
                self.request_error().is_some_and(RequestError::is_denied)
            }
        }
    )+};
}

kinds! {
    AdminError { Self::Request(error) => Some(error) }
    ConnectError { Self::Request(error) => Some(error) }
    PullError { Self::Request(error) => Some(error) }
    StartError { Self::Request(error) => Some(error) }
    SendError { Self::Request(error) => Some(error), Self::Partial { cause, .. } => cause.request_error(); Self::NoReply { .. } => true }
    RecallError { Self::Request(error) => Some(error) }
    ControlError { Self::Request(error) => Some(error); Self::Drain(error) => error.is_timeout() }
    RunError { Self::Start(error) => error.request_error(); Self::Drain(error) => error.is_timeout() }
}
