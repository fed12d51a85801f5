import java.nio.charset.StandardCharsets;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;

/** Replies to each request with its body in upper case, until the end of standard input. */
final class Answer {
    static void run(Options options) throws Exception {
        System.setProperty("rocketmq.client.rebalance.waitInterval", "1000");
        String nameServer = options.nameServer();
        DefaultMQPushConsumer consumer = new DefaultMQPushConsumer(options.required("--group"));
        consumer.subscribe(options.required("--topic"), "*");
        options.refuseUnread();
        DefaultMQProducer producer = new DefaultMQProducer("java-peer");
        producer.setNamesrvAddr(nameServer);
        producer.setSendMsgTimeout(30_000);
        // A second try on another broker would hide that the asker is not known on the first.
        producer.setRetryTimesWhenSendFailed(0);
        producer.start();
        consumer.setNamesrvAddr(nameServer);
        // A heartbeat that the client skips at its start would otherwise cost 30 s.
        consumer.setHeartbeatBrokerInterval(500);
        // Each thread begins at a random queue, so only a single one is sure to use every broker.
        consumer.setConsumeThreadMin(1);
        consumer.setConsumeThreadMax(1);
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.registerMessageListener((MessageListenerConcurrently) (requests, context) -> {
            requests.forEach(request -> reply(producer, request));
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        consumer.start();
        Peer.awaitEndOfInput();
        consumer.shutdown();
        producer.shutdown();
    }

    private static void reply(DefaultMQProducer producer, Message request) {
        try {
            String text = new String(request.getBody(), StandardCharsets.UTF_8).toUpperCase();
            Message reply = MessageUtil.createReplyMessage(request, text.getBytes(StandardCharsets.UTF_8));
            new Event("replied").with("broker", producer.send(reply).getMessageQueue().getBrokerName()).print();
        } catch (Exception failure) {
            failure.printStackTrace();
        }
    }
}
