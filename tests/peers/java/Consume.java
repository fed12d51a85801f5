import java.lang.reflect.Field;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.Lock;
import java.util.stream.Stream;
import org.apache.rocketmq.acl.common.AclClientRPCHook;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.MessageSelector;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragelyByCircle;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueConsistentHash;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/** A member of a group that reports its queues and every delivery. */
final class Consume {
    private final DefaultMQPushConsumer consumer;
    private final String topic;
    private final MessageSelector filter;
    private final int failAttempts;
    private final int waitMs;
    private final boolean pops;
    private final CountDownLatch announced = new CountDownLatch(1);
    private final ScheduledExecutorService watcher = Executors.newSingleThreadScheduledExecutor();
    private List<MessageQueue> owned = List.of();

    Consume(Options options) throws ReflectiveOperationException {
        String nameServer = options.nameServer();
        // With the stock timers of 30 s and 20 s, a new group would find its retry topic that late.
        System.setProperty("rocketmq.client.rebalance.waitInterval", "1000");
        // An orderly 4.9 member begins on a new queue only at its next renewal of locks, 20 s apart.
        System.setProperty("rocketmq.client.rebalance.lockInterval", "1000");
        String accessKey = options.text("--access-key", null);
        AclClientRPCHook signer = accessKey == null
                ? null
                : new AclClientRPCHook(new SessionCredentials(accessKey, options.required("--secret-key")));
        consumer = new DefaultMQPushConsumer(options.required("--group"), signer, new AllocateMessageQueueAveragely());
        consumer.setPollNameServerInterval(1000);
        // A heartbeat that the client skips at its start would otherwise cost 30 s behind the proxy.
        consumer.setHeartbeatBrokerInterval(1000);
        consumer.setNamesrvAddr(nameServer);
        topic = options.required("--topic");
        String sql = options.text("--sql", null);
        filter = sql == null ? MessageSelector.byTag(options.text("--tags", "*")) : MessageSelector.bySql(sql);
        failAttempts = options.number("--fail-attempts", 0);
        waitMs = options.number("--wait-ms", 0);

        // Broadcasting members would otherwise all be named DEFAULT, and share an offset file.
        consumer.setInstanceName(options.text("--instance", ProcessHandle.current().pid() + "#" + System.nanoTime()));
        if (options.flag("--broadcast")) {
            // The enum is in different packages in 4.9 and 5.x, so it cannot be imported.
            consumer.setMessageModel(Enum.valueOf(consumer.getMessageModel().getDeclaringClass(), "BROADCASTING"));
        }
        consumer.setConsumeFromWhere(options.choice("--start-from", "first", "last").equals("first")
                ? ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET
                : ConsumeFromWhere.CONSUME_FROM_LAST_OFFSET);
        consumer.setAllocateMessageQueueStrategy(
                switch (options.choice("--strategy", "average", "circle", "consistent_hash")) {
                    case "circle" -> new AllocateMessageQueueAveragelyByCircle();
                    case "consistent_hash" -> new AllocateMessageQueueConsistentHash();
                    default -> new AllocateMessageQueueAveragely();
                });
        consumer.setMaxReconsumeTimes(options.number("--max-retries", consumer.getMaxReconsumeTimes()));
        consumer.setAwaitTerminationMillisWhenShutdown(options.number("--grace-ms", 10_000));
        pops = options.flag("--pop");
        if (pops) {
            PopMode.enable(consumer);
            PopMode.retryAfterOneSecond(consumer);
        }
        Listener.register(consumer, options.flag("--orderly"), this::deliver);
        options.refuseUnread();
    }

    void run() throws Exception {
        start();
        Peer.atExit(this::stop);
        announce();
        Peer.awaitEndOfInput();
    }

    void start() throws Exception {
        consumer.subscribe(topic, filter);
        consumer.start();
        stopSecondLockRenewal();
    }

    /**
     * A 5.x orderly client also renews its locks from its POP service, which it never shuts down. With
     * a renewal every second, a member that leaves would often take its locks again for a minute.
     */
    @SuppressWarnings("deprecation")
    private void stopSecondLockRenewal() throws ReflectiveOperationException {
        Object client = consumer.getDefaultMQPushConsumerImpl();
        try {
            Object service = field(client, "consumeMessagePopService").get(client);
            field(service, "stopped").set(service, true);
        } catch (NoSuchFieldException absent) {
            // 4.9 has no such service, and an unordered one takes no locks.
        }
    }

    static Field field(Object owner, String name) throws NoSuchFieldException {
        Field field = owner.getClass().getDeclaredField(name);
        field.setAccessible(true);
        return field;
    }

    /** Lets events flow, with `started` as the first. */
    void announce() {
        event("started").with("client_id", consumer.buildMQClientId()).print();
        announced.countDown();
        // 4.9's push consumer has no listener for its queues.
        watcher.scheduleWithFixedDelay(this::reportQueues, 0, 20, TimeUnit.MILLISECONDS);
    }

    void stop() {
        watcher.shutdown();
        // A heartbeat that overtakes the leave can keep the member listed for two minutes.
        Lock heartbeats = heartbeatLock();
        heartbeats.lock();
        try {
            consumer.shutdown();
        } finally {
            heartbeats.unlock();
        }
        event("stopped").print();
    }

    @SuppressWarnings("deprecation")
    private Lock heartbeatLock() {
        Object client = consumer.getDefaultMQPushConsumerImpl().getmQClientFactory();
        try {
            return (Lock) field(client, "lockHeartbeat").get(client);
        } catch (ReflectiveOperationException error) {
            throw new IllegalStateException(error);
        }
    }

    private Event event(String name) {
        return new Event(name).with("member", consumer.getInstanceName());
    }

    @SuppressWarnings("deprecation")
    private void reportQueues() {
        var table = consumer.getDefaultMQPushConsumerImpl().getRebalanceImpl().getProcessQueueTable();
        var pulled = table.entrySet().stream().filter(entry -> !entry.getValue().isDropped()).map(Map.Entry::getKey);
        List<MessageQueue> queues = Stream.concat(pulled, pops ? PopMode.queues(consumer).stream() : Stream.empty())
                .filter(queue -> queue.getTopic().equals(topic))
                .sorted()
                .toList();
        if (!queues.equals(owned)) {
            owned = queues;
            var described = queues.stream()
                    .map(queue -> Map.of("broker", queue.getBrokerName(), "queue", queue.getQueueId()));
            event("assigned").with("queues", described.toList()).print();
        }
    }

    private boolean deliver(MessageExt message) throws InterruptedException {
        announced.await();
        long began = System.currentTimeMillis();
        Thread.sleep(waitMs);
        boolean failed = message.getReconsumeTimes() < failAttempts;
        event("delivery")
                .with("id", message.getMsgId())
                .with("topic", message.getTopic())
                .with("broker", message.getBrokerName())
                .with("queue", message.getQueueId())
                .with("offset", message.getQueueOffset())
                .with("tag", message.getTags())
                .with("keys", message.getKeys() == null ? List.of() : List.of(message.getKeys().split(" ")))
                .with("body", new String(message.getBody(), StandardCharsets.UTF_8))
                .with("properties", message.getProperties())
                .with("reconsume_times", message.getReconsumeTimes())
                .with("failed", failed)
                .with("began_ms", began)
                .with("ended_ms", System.currentTimeMillis())
                .print();
        return !failed;
    }
}
