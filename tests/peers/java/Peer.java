import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.nio.charset.StandardCharsets;
import java.time.Instant;

/** Apache's Java client behind a command line. Compiles against the 4.9 and the 5.x jars. */
public final class Peer {
    interface Work {
        void run() throws Exception;
    }

    public static void main(String[] arguments) {
        runAndExit(() -> {
            Options options = new Options(arguments);
            switch (options.command) {
                case "produce" -> new Produce(options).run();
                case "consume" -> new Consume(options).run();
                case "ask" -> Ask.run(options);
                case "answer" -> Answer.run(options);
                case "members" -> Members.run(arguments);
                case "allocate" -> new Allocate(options).run();
                case "bench" -> Bench.counting(options).run("*");
                default -> throw new Options.Mistake("the command must be produce, consume, ask, answer, members, allocate or bench");
            }
        });
    }

    static void runAndExit(Work work) {
        // Standard output carries only events, whatever a library prints.
        System.setOut(System.err);
        try {
            work.run();
        } catch (Options.Mistake mistake) {
            System.err.println("java-peer: " + mistake.getMessage());
            System.exit(2);
        } catch (Throwable failure) {
            failure.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
        System.exit(0);
    }

    /** Runs at SIGTERM and at the end of the command. */
    static void atExit(Work stop) {
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            try {
                stop.run();
            } catch (Exception failure) {
                failure.printStackTrace();
                Runtime.getRuntime().halt(1);
            }
            // SIGTERM is a normal way to stop, so it should not end in status 143.
            Runtime.getRuntime().halt(0);
        }));
    }

    static long nowInMicros() {
        Instant now = Instant.now();
        return now.getEpochSecond() * 1_000_000 + now.getNano() / 1000;
    }

    static BufferedReader input() {
        return new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    }

    /** Ties the peer's life to its parent's: the pipe closes even if the parent is killed. */
    static void awaitEndOfInput() throws IOException {
        System.in.transferTo(OutputStream.nullOutputStream());
    }
}
