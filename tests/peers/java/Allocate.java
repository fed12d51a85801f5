import com.alibaba.fastjson.JSON;
import com.alibaba.fastjson.JSONObject;
import java.io.IOException;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import org.apache.rocketmq.client.consumer.AllocateMessageQueueStrategy;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMachineRoomNearby;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragelyByCircle;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueByConfig;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueByMachineRoom;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueConsistentHash;
import org.apache.rocketmq.common.message.MessageQueue;

/** Asks Apache's strategies for one member's share, for each line of standard input. It needs no server. */
final class Allocate {
    Allocate(Options options) {
        options.refuseUnread();
    }

    void run() throws IOException {
        var input = Peer.input();
        for (String line; (line = input.readLine()) != null; ) {
            JSONObject question = JSON.parseObject(line);
            var strategy = strategy(question.getJSONObject("strategy"));
            List<MessageQueue> queues = queues(question).stream().sorted().toList();
            List<String> members = texts(question, "members").stream().sorted().toList();
            try {
                var share = strategy.allocate("group", question.getString("me"), queues, members).stream()
                        .map(queue -> Map.of(
                                "topic", queue.getTopic(), "broker", queue.getBrokerName(), "id", queue.getQueueId()));
                new Event("share").with("queues", share.toList()).print();
            } catch (IllegalArgumentException refusal) {
                new Event("refused").with("reason", refusal.getMessage()).print();
            }
        }
    }

    private static AllocateMessageQueueStrategy strategy(JSONObject plan) {
        return switch (plan.getString("name")) {
            case "average" -> new AllocateMessageQueueAveragely();
            case "circle" -> new AllocateMessageQueueAveragelyByCircle();
            case "consistent_hash" -> new AllocateMessageQueueConsistentHash(plan.getIntValue("virtual_nodes"));
            case "fixed" -> {
                var fixed = new AllocateMessageQueueByConfig();
                fixed.setMessageQueueList(queues(plan));
                yield fixed;
            }
            case "machine_room" -> {
                var rooms = new AllocateMessageQueueByMachineRoom();
                rooms.setConsumeridcs(new HashSet<>(texts(plan, "rooms")));
                yield rooms;
            }
            case "nearby" -> new AllocateMachineRoomNearby(
                    strategy(plan.getJSONObject("inner")), new Prefixes(texts(plan, "rooms")));
            default -> throw new Options.Mistake("there is no strategy '" + plan.getString("name") + "'");
        };
    }

    /** A name is in the first of the rooms that it begins with. */
    private record Prefixes(List<String> rooms) implements AllocateMachineRoomNearby.MachineRoomResolver {
        @Override
        public String brokerDeployIn(MessageQueue queue) {
            return consumerDeployIn(queue.getBrokerName());
        }

        @Override
        public String consumerDeployIn(String name) {
            return rooms.stream().filter(name::startsWith).findFirst().orElse(null);
        }
    }

    private static List<String> texts(JSONObject object, String key) {
        return object.getJSONArray(key).toJavaList(String.class);
    }

    private static List<MessageQueue> queues(JSONObject object) {
        var listed = object.getJSONArray("queues");
        List<MessageQueue> queues = new ArrayList<>();
        for (int index = 0; index < listed.size(); index++) {
            var queue = listed.getJSONObject(index);
            queues.add(new MessageQueue(queue.getString("topic"), queue.getString("broker"), queue.getIntValue("id")));
        }
        return queues;
    }
}
