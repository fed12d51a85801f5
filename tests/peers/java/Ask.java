import java.io.BufferedReader;
import java.nio.charset.StandardCharsets;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.Message;

/** Sends each line of standard input as a request, and prints its reply. */
final class Ask {
    static void run(Options options) throws Exception {
        DefaultMQProducer producer = new DefaultMQProducer("java-peer");
        producer.setNamesrvAddr(options.nameServer());
        String topic = options.required("--topic");
        options.refuseUnread();
        producer.start();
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
}
