use std::time::Duration;

use super::*;
use crate::config::StrategyPlan;

#[test]
fn a_variable_finds_its_group_whatever_the_case_or_punctuation() {
    for (group, part) in [
        ("billing", "BILLING"),
        ("OrderService", "ORDERSERVICE"),
        ("OrderService", "ORDER_SERVICE"),
        ("my-group", "MY_GROUP"),
        ("eu|billing%2", "EU_BILLING_2"),
        ("a__b", "A__B"),
        ("a_", "A_"),
    ] {
        let text = format!("[groups.'{group}']\nhandlers = ['bill']\nconcurrency = 1");
        let config = read_in(&text, &[(&format!("RMQA__GROUPS__{part}__CONCURRENCY"), "7")]);
        let groups = join(config, &[handler("bill")]).unwrap().groups;
        let found: Vec<_> =
            groups.iter().map(|it| (it.name.as_str(), it.concurrency.max)).collect();
        assert_eq!(found, [(group, 7)]);
    }
}

#[test]
fn groups_that_differ_only_in_case_need_the_exact_name() {
    let text = "groups.Pay.handlers = ['bill']\ngroups.pay.handlers = ['bill']";
    let variable = "RMQA__GROUPS__PAY__CONCURRENCY";
    assert_mistakes(read_in(text, &[(variable, "7")]), &[(variable, r#"["Pay", "pay"]"#)]);

    let groups = read_in(text, &[("RMQA__GROUPS__Pay__CONCURRENCY", "7")]).unwrap().settings.groups;
    assert_eq!([groups["Pay"].plan.concurrency.max, groups["pay"].plan.concurrency.max], [7, 64]);
}

#[test]
fn variables_reach_handlers_that_the_file_has_no_table_for() {
    let variables = [
        ("RMQA__GROUPS__BILLING__HANDLERS", "billEu"),
        ("RMQA__HANDLERS__BILL_EU__RETRY__BACKOFF", "3s"),
        ("RMQA__HANDLERS__BILL_EU__TAG", "007"),
        ("RMQA__HANDLERS__BILL__ENABLED", "false"),
    ];
    let plan = join(read_in(BILLING, &variables), &[handler("bill"), handler("billEu")]).unwrap();
    let [bill] = &plan.groups[0].handlers[..] else { panic!("{plan:?}") };
    assert_eq!((bill.name.as_str(), bill.tags.to_string().as_str()), ("billEu", "007"));
    assert_eq!(bill.retry.backoff, Some(Duration::from_secs(3)));
}

#[test]
fn a_variable_gives_parameters_to_a_strategy_that_the_file_only_names() {
    let text = format!("{BILLING}strategy = 'consistent_hash'");
    let config =
        read_in(&text, &[("RMQA__GROUPS__BILLING__STRATEGY__VIRTUAL_NODES", "3")]).unwrap();
    let strategy = &config.settings.groups["billing"].plan.strategy;
    assert_eq!(*strategy, StrategyPlan::ConsistentHash { virtual_nodes: 3 });
}

#[test]
fn a_variable_holds_a_list_in_either_form() {
    for value in ["a:1,b:2", r#"["a:1", "b:2"]"#] {
        let config = read_in("", &[("RMQA__CLIENT__NAME_SERVERS", value)]).unwrap();
        assert_eq!(config.client().unwrap().name_servers, ["a:1", "b:2"]);
    }
}

#[test]
fn a_mistake_in_a_variable_names_the_variable() {
    for (variable, value, key, cause) in [
        ("RMQA__GROUPS__BILLING__CONCURRENCY", "2.7", "groups.billing.concurrency", "whole"),
        ("RMQA__CLIENT__MEMORY", "", "client.memory", "is empty"),
        ("RMQA__CLIENT__MEMROY", "1GiB", "client.memroy", r#"did you mean "memory"?"#),
        ("RMQA__CLEINT__MEMORY", "1GiB", "cleint", r#"did you mean "client"?"#),
        ("RMQA__HANDLERS__BIL__TIMEOUT", "1s", "handlers.bil", r#"did you mean "bill"?"#),
        ("RMQA__HANDLERS__BILL__ENABLED", "no", "handlers.bill.enabled", "skip its messages"),
        ("RMQA__GROUPS__BILING__ORDER", "key", "", r#"did you mean "billing"?"#),
        ("RMQA__GROUPS__BILLING__HANDLERS__0", "a", "", "is not a table"),
        ("RMQA_CLIENT__MEMORY", "1GiB", "", "two underscores"),
    ] {
        let place = if key.is_empty() { variable.into() } else { format!("{variable} ({key})") };
        let result = join(read_in(BILLING, &[(variable, value)]), &[handler("bill")]);
        assert_mistakes(result, &[(&place, cause)]);
    }
}

#[test]
fn two_variables_for_one_key_are_refused() {
    assert_mistakes(
        read_in("", &[("RMQA__CLIENT__ID", "a"), ("rmqa__client__id", "b")]),
        &[("rmqa__client__id", "RMQA__CLIENT__ID sets client.id too")],
    );
}

#[test]
fn text_takes_only_the_name_servers_from_the_environment() {
    let variables = [("NAMESRV_ADDR", "a:1;b:2"), ("RMQA__CLIENT__ID", "x")];
    let mut environment = Environment::new(variables);
    environment.take_overrides();
    let client = Config::read("", &environment, Origins::default()).unwrap().client().unwrap();
    assert_eq!((client.name_servers, client.id), (vec!["a:1".into(), "b:2".into()], None));
}

#[test]
fn name_servers_come_from_code_then_the_file_then_namesrv_addr() {
    let read = |text, variable| read_in(text, &[("NAMESRV_ADDR", variable)]).unwrap();
    let file = read("client.name_servers = 'file:1'", "broken");
    assert_eq!(file.client().unwrap().name_servers, ["file:1"]);
    for config in [file, read("", "broken")] {
        assert_eq!(config.with_name_servers(["code:1"]).client().unwrap().name_servers, ["code:1"]);
    }
    assert_mistakes(read("", "broken").client(), &[("NAMESRV_ADDR", "has no port")]);
    assert_mistakes(read("", " ").client(), &[("client.name_servers", "or set NAMESRV_ADDR")]);
    assert_mistakes(
        read("", "a:1").with_name_servers(["code"]).client(),
        &[("Config::with_name_servers", "has no port")],
    );
}
