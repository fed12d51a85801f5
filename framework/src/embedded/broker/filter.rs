//! Which messages a pull takes.

use serde::Deserialize;

use crate::embedded::request::{Answer, Refusal, Request, success};
use crate::protocol::{ExpressionKind, Subscription, response, tag_code};

/// A broker compares the codes of tags, never their text.
pub(super) enum Filter {
    Everything,
    Codes(Vec<i32>),
}

impl Filter {
    /// The filter that a heartbeat registered. Its codes are taken as sent.
    pub fn registered(subscription: &Subscription) -> Result<Self, Refusal> {
        match (subscription.kind, subscription.expression.as_str()) {
            (ExpressionKind::Sql92, _) => Err(no_sql()),
            (ExpressionKind::Tag, "*") => Ok(Self::Everything),
            (ExpressionKind::Tag, _) => Ok(Self::Codes(subscription.codes.clone())),
        }
    }

    /// The filter that a pull carries.
    pub fn carried_by(request: &Request) -> Result<Self, Refusal> {
        if request.frame.field("expressionType").is_some_and(|kind| kind != "TAG") {
            return Err(no_sql());
        }
        match request.frame.field("subscription").unwrap_or_default() {
            "" | "*" => Ok(Self::Everything),
            text if text.split("||").all(str::is_empty) => {
                Err(Refusal::new(response::SUBSCRIPTION_PARSE_FAILED, "the expression has no tag"))
            }
            text => {
                let tags = text.split("||").map(str::trim).filter(|tag| !tag.is_empty());
                Ok(Self::Codes(tags.map(tag_code).collect()))
            }
        }
    }

    pub fn matches(&self, tag_code: i32) -> bool {
        match self {
            Self::Everything => true,
            Self::Codes(codes) => codes.contains(&tag_code),
        }
    }
}

/// Tells a client whether its subscription can be served.
pub(super) fn check(request: &Request) -> Answer {
    #[derive(Deserialize)]
    struct Check {
        #[serde(rename = "subscriptionData")]
        subscription: Subscription,
    }

    Filter::registered(&request.body::<Check>()?.subscription).map(|_| success())
}

/// The words are those of a broker without `enablePropertyFilter`, since clients look for them.
fn no_sql() -> Refusal {
    let remark = "The broker does not support consumer to filter message by SQL92";
    Refusal::new(response::SYSTEM_ERROR, remark)
}
