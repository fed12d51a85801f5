import java.io.BufferedReader;
import java.nio.charset.StandardCharsets;
import org.apache.rocketmq.client.exception.RequestTimeoutException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.Message;

/** Sends each line of standard input as a request, and prints its reply. */
final class Ask {
    static void run(Options options) throws Exception {
        DefaultMQProducer producer = new DefaultMQProducer("java-peer");
        producer.setNamesrvAddr(options.nameServer());
        String topic = options.required("--topic");
        options.refuseUnread();
        producer.setHeartbeatBrokerInterval(500);
        producer.start();
        awaitFirstReply(producer, topic);
        BufferedReader input = Peer.input();
        for (String line; (line = input.readLine()) != null; ) {
            Message reply = producer.request(new Message(topic, line.getBytes(StandardCharsets.UTF_8)), 30_000);
            new Event("reply")
                    .with("body", new String(reply.getBody(), StandardCharsets.UTF_8))
                    .with("properties", reply.getProperties())
                    .print();
        }
        producer.shutdown();
    }

    /** Apache's client skips its first heartbeat if its timer holds the lock, and then gets no reply. */
    private static void awaitFirstReply(DefaultMQProducer producer, String topic) throws Exception {
        while (true) {
            try {
                producer.request(new Message(topic, "hello".getBytes(StandardCharsets.UTF_8)), 8_000);
                return;
            } catch (RequestTimeoutException late) {
                System.err.println("java-peer: no reply yet");
            }
        }
    }
}
