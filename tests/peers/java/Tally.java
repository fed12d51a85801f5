import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicIntegerArray;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.atomic.LongAdder;
import java.util.concurrent.locks.LockSupport;

/** The benchmark's handler. It does the same work for each message as the Rust one in tests/bench. */
final class Tally {
    private static final int NUMBER_AT = "{\"n\":".length();
    private static final PrintStream OUTPUT = new PrintStream(new FileOutputStream(FileDescriptor.out));

    final boolean orderly;
    private final int messages;
    private final int waitMs;
    private final int slowMs;
    private final String failingKey;
    private final boolean echo;
    private final AtomicIntegerArray seen;
    private final AtomicIntegerArray lastOfKey;
    private final AtomicInteger distinct = new AtomicInteger();
    private final LongAdder duplicates = new LongAdder();
    private final LongAdder outOfOrder = new LongAdder();
    private final LongAdder busyNanos = new LongAdder();
    private final AtomicLong leadNanos = new AtomicLong();

    Tally(Options options) {
        messages = options.number("--messages", 1);
        waitMs = options.number("--wait-ms", 0);
        slowMs = options.number("--slow-ms", 0);
        failingKey = options.text("--failing-key", null);
        orderly = options.flag("--orderly");
        echo = options.flag("--echo");
        seen = new AtomicIntegerArray(messages / Integer.SIZE + 1);
        lastOfKey = new AtomicIntegerArray(options.number("--keys", 1));
    }

    /** Returns whether the message is done. */
    boolean handle(byte[] body, String key) throws InterruptedException {
        if (failingKey != null && failingKey.equals(key)) {
            return false;
        }
        int wait = slowMs > 0 && number(body) % 100 == 0 ? slowMs : waitMs;
        if (wait > 0) {
            busyNanos.add(waitFor(wait * 1_000_000L));
        }
        if (echo) {
            OUTPUT.print(Peer.nowInMicros() + " " + new String(body, StandardCharsets.UTF_8).trim() + "\n");
        } else {
            record(number(body));
        }
        return true;
    }

    /** Makes up for the timer's lateness as tests/bench/src/timer.rs does. Returns the true time. */
    private long waitFor(long nanos) throws InterruptedException {
        long began = System.nanoTime();
        LockSupport.parkNanos(nanos - leadNanos.get());
        if (Thread.interrupted()) {
            throw new InterruptedException();
        }
        long took = System.nanoTime() - began;
        leadNanos.updateAndGet(lead -> Math.max(0, Math.min(lead + (took - nanos) / 256, 2_000_000)));
        return took;
    }

    void record(int n) {
        int bit = 1 << n % Integer.SIZE;
        if ((seen.getAndAccumulate(n / Integer.SIZE, bit, (word, set) -> word | set) & bit) != 0) {
            duplicates.increment();
            return;
        }
        if (orderly && lastOfKey.getAndSet(n % lastOfKey.length(), n) > n) {
            outOfOrder.increment();
        }
        int count = distinct.incrementAndGet();
        if (count == 1 || count == messages / 2 || count == messages) {
            print(count);
        }
    }

    /** Prints the totals for each line of standard input, until that ends. */
    void answerUntilEndOfInput() throws IOException {
        for (var input = Peer.input(); input.readLine() != null; ) {
            print(distinct.get());
        }
    }

    private void print(int count) {
        new Event("progress")
                .with("distinct", count)
                .with("duplicates", duplicates.sum())
                .with("out_of_order", outOfOrder.sum())
                .with("busy_ns", busyNanos.sum())
                .print();
    }

    private static int number(byte[] body) {
        int n = 0;
        for (int at = NUMBER_AT; body[at] != ','; at++) {
            n = n * 10 + body[at] - '0';
        }
        return n;
    }
}
