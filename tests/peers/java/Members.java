import java.util.HashMap;
import java.util.Map;
import java.util.stream.Stream;

/** Many members of a group in one JVM, which join and leave as standard input says. */
final class Members {
    static void run(String[] arguments) throws Exception {
        Map<String, Consume> members = new HashMap<>();
        var input = Peer.input();
        for (String line; (line = input.readLine()) != null; ) {
            String name = line.substring(line.indexOf(' ') + 1);
            if (line.startsWith("join ") && !members.containsKey(name)) {
                var own = Stream.concat(Stream.of(arguments), Stream.of("--instance", name));
                members.put(name, new Consume(new Options(own.toArray(String[]::new))));
                members.get(name).start();
                members.get(name).announce();
            } else if (line.startsWith("leave ") && members.containsKey(name)) {
                members.remove(name).stop();
            } else {
                throw new Options.Mistake("expected 'join NEW_NAME' or 'leave NAME', found '" + line + "'");
            }
        }
        members.values().forEach(Consume::stop);
    }
}
