//! The name server. It reads what each broker has registered, which happens without delay.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::json;

use super::broker::{Broker, CLUSTER_NAME};
use super::codes;
use super::request::{Answer, BareKeys, Refusal, Request, success, success_with};
use crate::protocol::{QueueData, request, response};

/// Clients from this version on (4.9.4) get routes in standard JSON.
const STANDARD_JSON_SINCE: i32 = 401;

/// What clients have stored, by namespace and key.
pub(super) type Values = BTreeMap<(String, String), String>;

pub(super) fn answer(brokers: &mut [Broker], values: &mut Values, request: &Request) -> Answer {
    match request.frame.code {
        request::ROUTE
            if request.frame.version >= STANDARD_JSON_SINCE
                || request.frame.field("acceptStandardJsonOnly") == Some("true") =>
        {
            route(brokers, request, |addresses| addresses)
        }
        request::ROUTE => route(brokers, request, BareKeys),
        request::CLUSTER_INFO => cluster_info(brokers),
        request::TOPIC_LIST => {
            let topics: BTreeSet<_> = brokers.iter().flat_map(|at| at.registered.keys()).collect();
            success_with(&json!({ "topicList": topics }))
        }
        codes::DELETE_ROUTE => {
            let topic: String = request.required("topic")?;
            brokers.iter_mut().for_each(|broker| _ = broker.registered.remove(&topic));
            Ok(success())
        }
        request::PUT_VALUE => {
            let key = (request.required("namespace")?, request.required("key")?);
            values.insert(key, request.required("value")?);
            Ok(success())
        }
        request::GET_VALUE => {
            let value = values.get(&(request.required("namespace")?, request.required("key")?));
            let missing = || Refusal::new(response::QUERY_NOT_FOUND, "no value has this key");
            Ok(success().with("value", value.ok_or_else(missing)?))
        }
        code => Err(Refusal::unsupported(code)),
    }
}

type Addresses = BTreeMap<u32, String>;

/// A broker's entry, with its addresses in either form of JSON.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Listing<'a, A> {
    broker_addrs: A,
    broker_name: &'a str,
    cluster: &'a str,
}

fn listing<A>(broker: &Broker, form: fn(Addresses) -> A) -> Listing<'_, A> {
    let broker_addrs = form([(0, broker.address.to_string())].into());
    Listing { broker_addrs, broker_name: &broker.name, cluster: CLUSTER_NAME }
}

fn route<A: Serialize>(brokers: &[Broker], request: &Request, form: fn(Addresses) -> A) -> Answer {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Route<'a, A> {
        broker_datas: Vec<Listing<'a, A>>,
        filter_server_table: BTreeMap<String, ()>,
        queue_datas: Vec<QueueData>,
    }

    let name: String = request.required("topic")?;
    let (broker_datas, queue_datas): (Vec<_>, _) = (brokers.iter())
        .filter_map(|broker| {
            let topic = broker.registered.get(&name).filter(|_| broker.is_up)?;
            let queues = QueueData {
                broker_name: broker.name.clone(),
                read_queue_nums: topic.read_queues as i32,
                write_queue_nums: topic.write_queues as i32,
                perm: broker.routed_permissions(topic),
                topic_sys_flag: 0,
            };
            Some((listing(broker, form), queues))
        })
        .unzip();
    if broker_datas.is_empty() {
        return Err(Refusal::no_topic(&name));
    }
    success_with(&Route { broker_datas, filter_server_table: BTreeMap::new(), queue_datas })
}

fn cluster_info(brokers: &[Broker]) -> Answer {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Info<'a> {
        broker_addr_table: BTreeMap<&'a str, Listing<'a, BareKeys<String>>>,
        cluster_addr_table: BTreeMap<&'a str, Vec<&'a str>>,
    }

    let up = || brokers.iter().filter(|broker| broker.is_up);
    let names = || up().map(|broker| broker.name.as_str());
    success_with(&Info {
        broker_addr_table: names().zip(up().map(|at| listing(at, BareKeys))).collect(),
        cluster_addr_table: [(CLUSTER_NAME, names().collect())].into(),
    })
}
