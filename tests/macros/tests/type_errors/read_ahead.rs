use futures::StreamExt;
use rocketmq_actors::pull::StreamBuilder;

// Reading ahead would finish messages that are still being handled.
async fn commits_by_itself(builder: StreamBuilder) {
    let stream = builder.start().await.unwrap();
    let _ = stream.map(async |message| drop(message)).buffered(10);
}

async fn explicit(builder: StreamBuilder) {
    let stream = builder.explicit_commit().start().await.unwrap();
    let _ = stream.map(async |message| drop(message)).buffered(10);
}

fn main() {}
