//! Waits on what an app says of itself.

use rocketmq_actors::{AppHandle, QueueStatus, Status};

use crate::eventually;

/// Waits until the status is `wanted`.
pub async fn until_status(app: &AppHandle, wanted: impl Fn(&Status) -> bool) -> Status {
    eventually("the status", async || app.status().await, wanted).await
}

/// Waits until some queue is not moving for a reason that contains `text`.
pub async fn until_reason(app: &AppHandle, text: &str) -> QueueStatus {
    let gives_it = |queue: &&QueueStatus| queue.reason.as_ref().is_some_and(|it| it.contains(text));
    let status = until_status(app, |status| status.queues().any(|it| gives_it(&it))).await;
    status.queues().find(gives_it).unwrap().clone()
}
