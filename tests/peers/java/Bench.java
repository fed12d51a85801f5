import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageExt;

/** The benchmark's consumer on the remoting protocol. */
final class Bench {
    private final DefaultMQPushConsumer consumer;
    private final String topic;
    private final boolean pops;
    private final Tally tally;
    private final Listener listener;

    static Bench counting(Options options) throws ReflectiveOperationException {
        Tally tally = new Tally(options);
        return new Bench(options, tally, message -> tally.handle(message.getBody(), message.getKeys()));
    }

    Bench(Options options, Tally tally, Listener listener) throws ReflectiveOperationException {
        String nameServer = options.nameServer();
        consumer = new DefaultMQPushConsumer(options.required("--group"));
        consumer.setNamesrvAddr(nameServer);
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        topic = options.required("--topic");
        this.tally = tally;
        this.listener = listener;
        consumer.setConsumeMessageBatchMaxSize(options.number("--batch", 1));
        consumer.setPullThresholdForQueue(options.number("--queue-messages", consumer.getPullThresholdForQueue()));
        consumer.setConsumeConcurrentlyMaxSpan(
                Math.max(consumer.getConsumeConcurrentlyMaxSpan(), consumer.getPullThresholdForQueue()));
        consumer.setPullThresholdSizeForTopic(options.number("--topic-mib", consumer.getPullThresholdSizeForTopic()));
        consumer.setAwaitTerminationMillisWhenShutdown(options.number("--grace-ms", 0));
        int threads = options.number("--concurrency", consumer.getConsumeThreadMin());
        consumer.setConsumeThreadMin(threads);
        consumer.setConsumeThreadMax(threads);
        pops = options.flag("--pop");
        if (pops) {
            PopMode.enable(consumer);
            PopMode.tune(consumer, options.number("--lease-ms", 60_000), consumer.getPullThresholdForQueue());
        }
        Listener.register(consumer, tally.orderly, this::handle);
        options.refuseUnread();
    }

    void run(String tags) throws Exception {
        consumer.subscribe(topic, tags);
        Peer.atExit(consumer::shutdown);
        consumer.start();
        tally.answerUntilEndOfInput();
    }

    private boolean handle(MessageExt message) throws InterruptedException {
        if (pops) {
            PopMode.insistOnLease(message);
        }
        return listener.handle(message);
    }
}
