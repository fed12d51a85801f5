package main

import (
	"context"
	"time"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	jsoniter "github.com/json-iterator/go"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type order struct {
	N     int64 `json:"n"`
	At    int64 `json:"at"`
	Items []struct {
		Sku      string `json:"sku"`
		Name     string `json:"name"`
		Quantity int64  `json:"quantity"`
		Cents    int64  `json:"cents"`
	} `json:"items"`
}

type handler struct {
	function func(*order)
	duration prometheus.Observer
	done     prometheus.Counter
}

func countOrder(order *order) {
	var total int64
	for _, item := range order.Items {
		total += item.Quantity * item.Cents
	}
	if total > 0 {
		record(order.N)
	}
}

// subscribeTyped reads each body into a struct, gives it to the handler of its tag, and records metrics.
func subscribeTyped(subscribe func(string, consumer.MessageSelector, listener) error) error {
	labels := []string{"handler"}
	duration := promauto.NewHistogramVec(prometheus.HistogramOpts{Name: "handler_duration_seconds"}, labels)
	done := promauto.NewCounterVec(prometheus.CounterOpts{Name: "messages_total"}, labels)
	handlers := map[string]handler{}
	for _, tag := range []string{"created", "paid", "shipped"} {
		handlers[tag] = handler{countOrder, duration.WithLabelValues(tag), done.WithLabelValues(tag)}
	}
	selector := consumer.MessageSelector{Type: consumer.TAG, Expression: "created || paid || shipped"}
	return subscribe(*topic, selector, func(_ context.Context, batch ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
		for _, message := range batch {
			handler, began := handlers[message.GetTags()], time.Now()
			var order order
			must(jsoniter.Unmarshal(message.Body, &order))
			handler.function(&order)
			handler.duration.Observe(time.Since(began).Seconds())
			handler.done.Inc()
		}
		return consumer.ConsumeSuccess, nil
	})
}
