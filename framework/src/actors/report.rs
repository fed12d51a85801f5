//! Answers what operators and other members ask about a group, in the form of Apache's client.

use super::Group;
use crate::client::Inquiry;
use crate::protocol::RunningInfo;

pub async fn answer_inquiries(group: &Group) {
    let mut inquiries = group.client.inquiries(group.name());
    while let Some(inquiry) = inquiries.recv().await {
        match inquiry {
            Inquiry::RunningInfo(responder) => responder.answer(&running_info(group)),
        }
    }
}

fn running_info(group: &Group) -> RunningInfo {
    // `mqadmin consumerStatus` throws without the first two.
    let properties = [
        ("PROP_CONSUME_TYPE", "CONSUME_PASSIVELY".to_owned()),
        ("PROP_CONSUMER_START_TIMESTAMP", group.started_millis.to_string()),
        ("PROP_CONSUMEORDERLY", group.is_ordered().to_string()),
        ("PROP_THREADPOOL_CORE_SIZE", group.plan.concurrency.min.to_string()),
        ("PROP_NAMESERVER_ADDR", group.client.plan().name_servers.join(";")),
        ("PROP_CLIENT_VERSION", "V4_9_8".to_owned()),
    ];
    RunningInfo {
        properties: properties.map(|(name, value)| (name.to_owned(), value.into())).into(),
        subscriptions: group.registration().subscriptions,
    }
}
