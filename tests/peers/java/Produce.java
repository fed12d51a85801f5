import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.StringJoiner;
import java.util.concurrent.locks.LockSupport;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.common.message.MessageClientIDSetter;
import org.apache.rocketmq.common.message.MessageQueue;

/** Sends numbered messages, in order within each queue. */
final class Produce {
    private record Numbered(int n, Message message) {}

    private static final int SYSTEM_BUSY = 2;
    private static final String ITEMS = "{items}";
    private static final String[] WORDS =
            "green black steel cotton small large folding wireless kettle lamp jacket cable chair filter bottle case".split(" ");

    private final DefaultMQProducer producer;
    private final String topic;
    private final int count;
    private final String[] tags;
    private final String body;
    private final int size;
    private final int keys;
    /** For each key, its weight plus those of the keys before it. Empty if keys are taken in turn. */
    private final double[] weights;
    private final Random random = new Random(1);
    private final int batchSize;
    private final int rate;
    private final boolean quiet;
    private final Map<String, String> properties = new LinkedHashMap<>();

    Produce(Options options) {
        String nameServer = options.nameServer();
        topic = options.required("--topic");
        count = options.number("--count", 1);
        tags = options.text("--tag", "").split(",", -1);
        body = options.text("--body", "{n}");
        size = options.number("--size", 0);
        keys = options.number("--keys", 0);
        weights = new double[options.flag("--skewed") ? keys : 0];
        Arrays.setAll(weights, key -> (key > 0 ? weights[key - 1] : 0) + 1.0 / (key + 1));
        batchSize = options.number("--batch", 1);
        rate = options.number("--rate", 0);
        quiet = options.flag("--quiet");
        for (String property : options.all("--property")) {
            String[] parts = property.split("=", 2);
            if (parts.length < 2) {
                throw new Options.Mistake("--property must be name=value, not '" + property + "'");
            }
            properties.put(parts[0], parts[1]);
        }
        String compression = options.choice("--compression", "none", "zlib", "lz4", "zstd");
        options.refuseUnread();

        boolean compress = !compression.equals("none");
        if (compress && batchSize > 1) {
            throw new Options.Mistake("Apache's client does not compress batches: drop --batch or --compression");
        } else if (compress) {
            // The setter is on different classes in 4.9 and 5.x; both read this property.
            System.setProperty("rocketmq.message.compressType", compression.toUpperCase());
        }
        producer = new DefaultMQProducer("java-peer");
        producer.setNamesrvAddr(nameServer);
        producer.setCompressMsgBodyOverHowmuch(compress ? 0 : Integer.MAX_VALUE);
        producer.setSendMsgTimeout(30_000);
    }

    void run() throws Exception {
        producer.start();
        List<MessageQueue> queues = awaitQueues();
        Map<MessageQueue, List<Numbered>> unsent = new LinkedHashMap<>();
        long start = System.nanoTime();
        for (int n = 0; n < count; n++) {
            if (rate > 0) {
                LockSupport.parkNanos(start + n * 1_000_000_000L / rate - System.nanoTime());
            }
            int key = keyOf(n);
            MessageQueue queue = queues.get(key % queues.size());
            List<Numbered> batch = unsent.computeIfAbsent(queue, absent -> new ArrayList<>());
            batch.add(new Numbered(n, message(n, keys > 0 ? "key-" + key : "")));
            if (batch.size() >= batchSize) {
                send(unsent.remove(queue), queue);
            }
        }
        for (var rest : unsent.entrySet()) {
            send(rest.getValue(), rest.getKey());
        }
        new Event("done").with("count", count).print();
    }

    /** A topic that was just created takes a moment to reach the name server. */
    private List<MessageQueue> awaitQueues() throws Exception {
        for (int attempt = 1; ; attempt++) {
            try {
                return producer.fetchPublishMessageQueues(topic).stream().sorted().toList();
            } catch (MQClientException missing) {
                if (attempt == 25) {
                    throw new IllegalStateException("no route to topic " + topic + ": create it first", missing);
                }
                Thread.sleep(200);
            }
        }
    }

    private int keyOf(int n) {
        if (weights.length == 0) {
            return keys > 0 ? n % keys : n;
        }
        int found = Arrays.binarySearch(weights, random.nextDouble() * weights[keys - 1]);
        return found >= 0 ? found : -found - 1;
    }

    private Message message(int n, String key) {
        String filled = fill(body, n, key);
        if (filled.contains(ITEMS)) {
            filled = filled.replace(ITEMS, items(size - filled.length() + ITEMS.length()));
        }
        byte[] text = filled.getBytes(StandardCharsets.UTF_8);
        byte[] padded = Arrays.copyOf(text, Math.max(size, text.length));
        Arrays.fill(padded, text.length, padded.length, (byte) ' ');
        Message message = new Message(topic, tags[n % tags.length], key, padded);
        properties.forEach((name, value) -> MessageAccessor.putProperty(message, name, fill(value, n, key)));
        return message;
    }

    /** As many items of an order as fit, in JSON. They are random, so they compress as real ones do. */
    private String items(int length) {
        StringJoiner items = new StringJoiner(",");
        while (true) {
            String item = "{\"sku\":\"SKU-" + random.nextInt(10_000_000, 100_000_000)
                    + "\",\"name\":\"" + word() + " " + word() + " " + word()
                    + "\",\"quantity\":" + random.nextInt(1, 10)
                    + ",\"cents\":" + random.nextInt(100, 100_000) + "}";
            if (items.length() + 1 + item.length() > length) {
                return items.toString();
            }
            items.add(item);
        }
    }

    private String word() {
        return WORDS[random.nextInt(WORDS.length)];
    }

    private static String fill(String template, int n, String key) {
        return template.replace("{n}", Integer.toString(n))
                .replace("{key}", key)
                .replace("{micros}", Long.toString(Peer.nowInMicros()));
    }

    private void send(List<Numbered> batch, MessageQueue queue) throws Exception {
        long offset = store(batch.stream().map(Numbered::message).toList(), queue).getQueueOffset();
        if (quiet) {
            return;
        }
        for (Numbered sent : batch) {
            new Event("sent")
                    .with("n", sent.n())
                    .with("id", MessageClientIDSetter.getUniqID(sent.message()))
                    .with("broker", queue.getBrokerName())
                    .with("queue", queue.getQueueId())
                    .with("offset", offset++)
                    .print();
        }
    }

    /** A busy broker has stored nothing, so sending again makes no duplicate. */
    private SendResult store(List<Message> messages, MessageQueue queue) throws Exception {
        for (int attempt = 1; ; attempt++) {
            try {
                return batchSize > 1 ? producer.send(messages, queue) : producer.send(messages.get(0), queue);
            } catch (MQBrokerException refusal) {
                if (refusal.getResponseCode() != SYSTEM_BUSY || attempt == 100) {
                    throw refusal;
                }
                Thread.sleep(100);
            }
        }
    }
}
