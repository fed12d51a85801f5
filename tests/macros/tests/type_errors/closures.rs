use rocketmq_actors::middleware::Next;
use rocketmq_actors::{App, Handler, Message};

struct Order;

fn forgets_the_outcome(app: App) -> App {
    app.middleware(async |_: Message, next: Next| {
        next.run().await;
    })
}

fn main() {
    let _ = Handler::from_fn("a", async |_: Order| ());
    let _ = Handler::from_fn("b", async |_: Message| true);
    let _ = Handler::from_fn("c", |_: Message| ());
}
