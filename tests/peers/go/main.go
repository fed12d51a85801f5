// The benchmark's consumer on Apache's Go client. tests/bench/src/lib.rs says what it must do.
package main

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/rlog"
)

var (
	nameServer  = flag.String("name-server", "", "host:port")
	group       = flag.String("group", "", "the consumer group")
	topic       = flag.String("topic", "", "the topic")
	messages    = flag.Int64("messages", 1, "how many to expect")
	keys        = flag.Int64("keys", 1, "how many keys they have")
	waitMs      = flag.Int64("wait-ms", 0, "time spent on each")
	slowMs      = flag.Int64("slow-ms", 0, "time spent on each hundredth instead")
	failingKey  = flag.String("failing-key", "", "the key whose messages always fail")
	concurrency = flag.Int("concurrency", 20, "calls at once")
	batch       = flag.Int("batch", 1, "messages in a call")
	queueCount  = flag.Int("queue-messages", 0, "messages buffered for a queue; 0 is the client's default")
	topicMiB    = flag.Int("topic-mib", 0, "MiB buffered for the topic; 0 is the client's default")
	orderly     = flag.Bool("orderly", false, "keep each queue's order")
	echo        = flag.Bool("echo", false, "print each message instead of the progress")
	typed       = flag.Bool("typed", false, "read bodies as JSON, choose a handler by tag, and record metrics")

	seen, lastOfKey                             []atomic.Int64
	distinct, duplicates, outOfOrder, busyNanos atomic.Int64
	leadNanos                                   atomic.Int64
)

type listener = func(context.Context, ...*primitive.MessageExt) (consumer.ConsumeResult, error)

func main() {
	flag.Parse()
	if *nameServer == "" {
		log.Fatal("go-peer needs --name-server")
	}
	rlog.SetLogLevel("fatal")
	seen, lastOfKey = make([]atomic.Int64, *messages/64+1), make([]atomic.Int64, *keys)

	member, err := consumer.NewPushConsumer(
		consumer.WithNameServer([]string{*nameServer}),
		consumer.WithGroupName(*group),
		consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset),
		consumer.WithConsumerOrder(*orderly),
		consumer.WithConsumeGoroutineNums(*concurrency),
		consumer.WithConsumeMessageBatchMaxSize(*batch),
		// Its limit on a queue's count is a share of 102,400, so only the span holds it back.
		consumer.WithConsumeConcurrentlyMaxSpan(*queueCount),
		consumer.WithPullThresholdSizeForTopic(*topicMiB),
	)
	must(err)
	if *typed {
		must(subscribeTyped(member.Subscribe))
	} else {
		must(member.Subscribe(*topic, consumer.MessageSelector{}, listen))
	}
	running, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	must(member.Start())
	go func() {
		_, err := io.Copy(io.Discard, os.Stdin)
		must(err)
		stop()
	}()
	<-running.Done()
	must(member.Shutdown())
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func listen(_ context.Context, batch ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
	for _, message := range batch {
		if *failingKey != "" && message.GetKeys() == *failingKey {
			if *orderly {
				return consumer.SuspendCurrentQueueAMoment, nil
			}
			return consumer.ConsumeRetryLater, nil
		}
		wait := *waitMs
		if *slowMs > 0 && number(message.Body)%100 == 0 {
			wait = *slowMs
		}
		if wait > 0 {
			busyNanos.Add(waitFor(wait * int64(time.Millisecond)))
		}
		if *echo {
			fmt.Printf("%d %s\n", time.Now().UnixMicro(), bytes.TrimSpace(message.Body))
		} else {
			record(number(message.Body))
		}
	}
	return consumer.ConsumeSuccess, nil
}

// waitFor makes up for the timer's lateness as tests/bench/src/timer.rs does. It returns the true time.
func waitFor(nanos int64) int64 {
	began := time.Now()
	time.Sleep(time.Duration(nanos - leadNanos.Load()))
	took := int64(time.Since(began))
	leadNanos.Store(max(0, min(leadNanos.Load()+(took-nanos)/256, 2_000_000)))
	return took
}

func number(body []byte) (n int64) {
	for at := len(`{"n":`); body[at] != ','; at++ {
		n = n*10 + int64(body[at]-'0')
	}
	return n
}

func record(n int64) {
	bit := int64(1) << (n % 64)
	if seen[n/64].Or(bit)&bit != 0 {
		duplicates.Add(1)
		return
	}
	if *orderly && lastOfKey[n%*keys].Swap(n) > n {
		outOfOrder.Add(1)
	}
	if count := distinct.Add(1); count == 1 || count == *messages/2 || count == *messages {
		fmt.Printf(`{"distinct":%d,"duplicates":%d,"out_of_order":%d,"busy_ns":%d}`+"\n",
			count, duplicates.Load(), outOfOrder.Load(), busyNanos.Load())
	}
}
