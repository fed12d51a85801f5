import com.alibaba.fastjson.JSON;
import com.alibaba.fastjson.serializer.SerializerFeature;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.LinkedHashMap;
import java.util.Map;

/** One line of JSON on standard output. */
final class Event {
    private static final PrintStream OUT = new PrintStream(new FileOutputStream(FileDescriptor.out));

    private final Map<String, Object> fields = new LinkedHashMap<>();

    Event(String name) {
        fields.put("event", name);
    }

    Event with(String key, Object value) {
        fields.put(key, value);
        return this;
    }

    void print() {
        String line = JSON.toJSONString(
                fields, SerializerFeature.WriteMapNullValue, SerializerFeature.DisableCircularReferenceDetect);
        OUT.writeBytes((line + "\n").getBytes(StandardCharsets.UTF_8));
    }
}
