import com.alibaba.fastjson2.JSON;
import io.opentelemetry.api.common.AttributeKey;
import io.opentelemetry.api.common.Attributes;
import io.opentelemetry.api.metrics.DoubleHistogram;
import io.opentelemetry.api.metrics.LongCounter;
import io.opentelemetry.api.metrics.Meter;
import io.opentelemetry.exporter.prometheus.PrometheusMetricReader;
import io.opentelemetry.sdk.metrics.SdkMeterProvider;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;
import org.apache.rocketmq.common.message.MessageExt;

/** The benchmark's consumer for `typed`. It needs the JSON and metrics libraries that come with 5.x. */
public final class TypedPeer {
    public static final class Order {
        public int n;
        public long at;
        public List<Item> items;
    }

    public static final class Item {
        public String sku;
        public String name;
        public int quantity;
        public long cents;
    }

    private record Handler(Consumer<Order> function, Attributes labels) {}

    private final Map<String, Handler> handlers;
    private final DoubleHistogram duration;
    private final LongCounter done;

    private TypedPeer(Tally tally) {
        Meter meter = SdkMeterProvider.builder()
                .registerMetricReader(new PrometheusMetricReader(false, null))
                .build()
                .get("benchmark");
        duration = meter.histogramBuilder("handler_duration_seconds").build();
        done = meter.counterBuilder("messages_total").build();
        Consumer<Order> count = order -> {
            if (order.items.stream().mapToLong(item -> item.quantity * item.cents).sum() > 0) {
                tally.record(order.n);
            }
        };
        handlers = Map.of(
                "created", handler("created", count),
                "paid", handler("paid", count),
                "shipped", handler("shipped", count));
    }

    public static void main(String[] arguments) {
        Peer.runAndExit(() -> {
            Options options = new Options(arguments);
            Tally tally = new Tally(options);
            TypedPeer peer = new TypedPeer(tally);
            new Bench(options, tally, peer::handle).run(String.join(" || ", peer.handlers.keySet()));
        });
    }

    private static Handler handler(String name, Consumer<Order> function) {
        return new Handler(function, Attributes.of(AttributeKey.stringKey("handler"), name));
    }

    private boolean handle(MessageExt message) {
        Handler handler = handlers.get(message.getTags());
        long began = System.nanoTime();
        handler.function.accept(JSON.parseObject(message.getBody(), Order.class));
        duration.record((System.nanoTime() - began) / 1e9, handler.labels);
        done.add(1, handler.labels);
        return true;
    }
}
