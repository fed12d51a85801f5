import org.apache.rocketmq.spring.autoconfigure.RocketMQAutoConfiguration;
import org.apache.rocketmq.spring.core.RocketMQTemplate;
import org.apache.rocketmq.spring.support.RocketMQHeaders;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.ImportAutoConfiguration;
import org.springframework.context.ConfigurableApplicationContext;
import org.springframework.messaging.support.MessageBuilder;

/** Sends plain, ordered and delayed messages with the template that Spring Boot sets up. */
@ImportAutoConfiguration(RocketMQAutoConfiguration.class)
public class Send {
    private static final int TIMEOUT_MILLIS = 20_000;
    private static final int ONE_SECOND_LEVEL = 1;

    /** A body, which the template turns into JSON. */
    public record Payment(String account, int step) {}

    public static void main(String[] arguments) {
        String topic = arguments[1];
        try (ConfigurableApplicationContext context = SpringApplication.run(
                Send.class,
                "--rocketmq.name-server=" + arguments[0],
                "--rocketmq.producer.group=spring_peer",
                "--rocketmq.producer.send-message-timeout=" + TIMEOUT_MILLIS,
                "--rocketmq.producer.enable-msg-trace=false",
                "--spring.main.banner-mode=off",
                "--logging.level.root=off")) {
            send(context.getBean(RocketMQTemplate.class), topic);
        } catch (RuntimeException failure) {
            failure.printStackTrace();
            System.exit(1);
        }
        System.exit(0);
    }

    private static void send(RocketMQTemplate template, String topic) {
        template.syncSend(topic + ":text", "订单 1");
        template.syncSend(
                topic + ":plain",
                MessageBuilder.withPayload(new Payment("zoë", 7))
                        .setHeader(RocketMQHeaders.KEYS, "order-7")
                        .setHeader("tenant", "acme")
                        .build());
        template.syncSend(
                topic + ":delayed",
                MessageBuilder.withPayload(new Payment("late", 1)).build(),
                TIMEOUT_MILLIS,
                ONE_SECOND_LEVEL);
        for (int step = 0; step < 5; step++) {
            for (String account : new String[] {"a", "b", "c", "d"}) {
                template.syncSendOrderly(topic + ":ordered", new Payment(account, step), account);
            }
        }
    }
}
