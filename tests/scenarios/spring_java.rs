//! Messages from rocketmq-spring.
