use tower_reprise::{
    BoxError, Budget, Config, Hedge, Jitter, Policy, PolicyBuilder, Routes, Verdict,
};

use crate::support::rig::*;

const V1: &str = include_str!("../../data/config-v1.toml");

fn load(text: &str) -> Result<Routes, BoxError> {
    Ok(toml::from_str::<Config>(text)?.build()?)
}

#[track_caller]
fn assert_policy(routes: &Routes, uri: &str, expected: PolicyBuilder) {
    let (_, found) = routes.find(&request("GET", uri, ""));
    assert_eq!(
        format!("{found:#?}"),
        format!("{:#?}", expected.build().unwrap())
    );
}

#[test]
fn a_file_in_the_first_format_means_what_it_did() {
    let routes = load(V1).unwrap();
    let search = Policy::builder()
        .attempt_timeout(ms(300))
        .total_timeout(secs(2));
    assert_policy(
        &routes,
        "http://a.example.com/search/x",
        search.hedge(Hedge::After(ms(50))),
    );
    assert_policy(
        &routes,
        "/v1/completions",
        Policy::builder().idempotent(true),
    );
    assert_policy(&routes, "/search/x", Policy::builder());
    assert_policy(&load("").unwrap(), "/", Policy::builder());
    let (_, default) = routes.find(&get());
    assert_eq!(
        default.simulate(&[503]).unwrap().delays,
        [0.2, 0.4, 4.8, 9.6]
    );
}

#[test]
fn the_files_in_the_manual_and_the_examples_load() {
    let manual = include_str!("../../../docs/config.md")
        .split("```toml")
        .nth(1)
        .unwrap();
    for text in [
        manual.split("```").next().unwrap(),
        include_str!("../../../examples/reprise.toml"),
    ] {
        let search = request("GET", "http://a.example.com/search", "");
        assert_eq!(load(text).unwrap().find(&search).0, "search");
    }
}

#[test]
fn every_setting_can_be_set_inherited_and_unset() {
    let routes = load(
        r#"
        [default]
        max_attempts = 7
        backoff = { base = "1.5s", factor = 1.5, cap = "2 min", jitter = "full" }
        deadline = "1h 30m"
        attempt_timeout = "3s"
        total_timeout = "2M"
        statuses = [408, "425", "502 - 504", "1XX"]
        grpc_codes = ["unavailable", "ResourceExhausted", 10]
        idempotent = true
        trust_keys = false
        generate_key = true
        sends_once = true
        replay_limit = "2 MiB"
        buffer_responses = 4096
        hedge = { after = "P99.9" }
        cooldown = true
        budget = { tokens = 4, per_answer = 0.1, per_second = 2, patience = "9s", max_waiters = 8 }

        [[route]]
        path = "/partly"
        backoff = { base = "0s" }
        budget = { tokens = 5 }

        [[route]]
        path = "/unset"
        deadline = "none"
        attempt_timeout = "None"
        total_timeout = "none"
        buffer_responses = "none"
        hedge = "none"
        budget = "none"
        "#,
    );
    let budget = Budget::default().tokens(4).per_answer(0.1).per_second(2.0);
    let budget = budget.patience(secs(9)).max_waiters(8);
    let all = (Policy::builder()
        .max_attempts(7)
        .base(ms(1500))
        .factor(1.5)
        .cap(secs(120)))
    .jitter(Jitter::Full)
    .deadline(secs(5400))
    .attempt_timeout(secs(3))
    .total_timeout(secs(120))
    .statuses((100..200).chain([408, 425, 502, 503, 504]))
    .grpc_codes([14, 8, 10])
    .idempotent(true)
    .trust_keys(false)
    .generate_key(true)
    .sends_once(true)
    .replay_limit(2 << 20)
    .buffer_responses(4096)
    .hedge(Hedge::Percentile(99.9))
    .cooldown(true)
    .budget(budget);
    let routes = routes.unwrap();
    assert_policy(&routes, "/", all.clone());
    assert_policy(
        &routes,
        "/partly",
        all.clone().base(ms(0)).budget(budget.tokens(5)),
    );
    let unset = all.deadline(None).attempt_timeout(None).total_timeout(None);
    assert_policy(
        &routes,
        "/unset",
        unset.buffer_responses(None).hedge(None).budget(None),
    );
}

#[test]
fn a_file_as_people_save_or_type_it_reads_like_the_clean_one() {
    let typed = [
        ("\"GET\"", "\" get\""),
        ("*.example", " *.EXAMPLE"),
        ("300ms", " 300 MS "),
        ("equal", "Equal "),
        ("5xx", "5XX"),
        ("\"2s\"", "\"2 seconds\""),
    ];
    let typed = typed
        .into_iter()
        .fold(V1.to_owned(), |text, (from, to)| text.replace(from, to));
    for text in [
        V1.replace('\n', "\r\n"),
        format!("\u{feff}{V1}"),
        V1.replace('\n', " \t\n  "),
        typed,
    ] {
        let routes = load(&text).unwrap();
        assert_eq!(format!("{routes:?}"), format!("{:?}", load(V1).unwrap()));
        assert_eq!(
            routes
                .find(&request("GET", "http://a.example.com/search", ""))
                .0,
            "search"
        );
    }
}

#[test]
fn an_error_names_the_route_the_key_and_the_value() {
    for (line, start, fix) in [
        (
            "attempt_timeout = 'fast'",
            "attempt_timeout = \"fast\"",
            "200ms",
        ),
        ("attempt_timeout = '0s'", "attempt_timeout = 0ns", "none"),
        ("deadline = 30", "deadline = 30", "unit"),
        ("deadline = '1,5s'", "deadline = \"1,5s\"", "1.5s"),
        (
            "deadline = '18446744073709551615s 1000ms'",
            "deadline = \"18446744073709551615s 1000ms\"",
            "duration",
        ),
        ("deadline = '-1s'", "deadline = \"-1s\"", "duration"),
        ("max_attempts = 0", "max_attempts = 0", "at least 1"),
        ("max_attempts = -1", "max_attempts = -1", "negative"),
        (
            "max_attempts = '5'",
            "max_attempts = \"5\"",
            "without quotes",
        ),
        ("max_atempts = 5", "max_atempts = 5", "max_attempts"),
        ("Deadline = '1s'", "Deadline = \"1s\"", "unknown key"),
        (
            "idempotent = 'yes'",
            "idempotent = \"yes\"",
            "true or false",
        ),
        ("backoff = '1s'", "backoff = \"1s\"", "{ base"),
        ("backoff = { max = '1s' }", "backoff.max = \"1s\"", "cap"),
        (
            "backoff = { factor = nan }",
            "backoff.factor = NaN",
            "finite",
        ),
        (
            "backoff = { jitter = true }",
            "backoff.jitter = true",
            "\"equal\"",
        ),
        ("statuses = [503, 600]", "statuses = 600", "100 to 599"),
        ("statuses = ['6xx']", "statuses = \"6xx\"", "5xx"),
        (
            "statuses = ['504-502']",
            "statuses = \"504-502\"",
            "502-504",
        ),
        ("statuses = 503", "statuses = 503", "brackets"),
        (
            "grpc_codes = ['busy']",
            "grpc_codes = \"busy\"",
            "UNAVAILABLE",
        ),
        (
            "methods = ['GET, PUT']",
            "methods = \"GET, PUT\"",
            "one method",
        ),
        (
            "methods = ['GET,PUT']",
            "methods = \"GET,PUT\"",
            "one method",
        ),
        ("hedge = {}", "hedge = {}", "after"),
        (
            "hedge = { after = 'p100' }",
            "hedge.after = 100.0",
            "below 100",
        ),
        ("replay_limit = 'lots'", "replay_limit = \"lots\"", "MiB"),
        ("budget = { tokens = 0 }", "budget.tokens = 0", "at least 1"),
        ("host = 'a.test:80'", "host = \"a.test:80\"", "port"),
    ] {
        let message = load(&format!("[[route]]\nname = 'search'\n{line}"))
            .unwrap_err()
            .to_string();
        assert!(
            message.starts_with(&format!("route \"search\": {start}: ")),
            "{message}"
        );
        assert!(message.contains(fix), "{message}");
    }
    for (text, start) in [
        (
            "[default]\npath = '/'",
            "default: path = \"/\": unknown key",
        ),
        (
            "[[route]]\npath = '/a'\nx = 1",
            "route 1 (\"/a\"): x = 1: unknown key",
        ),
        (
            "[[routes]]",
            "routes = [{}]: unknown key; expected one of default, route",
        ),
        (
            "[route]",
            "route = {}: expected a list; write each route as [[route]]",
        ),
    ] {
        let message = load(text).unwrap_err().to_string();
        assert!(message.starts_with(start), "{message}");
    }
}

#[tokio::test(start_paused = true)]
async fn any_format_serves_and_closures_come_from_the_base() {
    let config: Config =
        serde_json::from_str(r#"{"route": [{"path": "/", "max_attempts": 2}]}"#).unwrap();
    let base = exact().classify_response(|_, _| Some(Verdict::Transient));
    let layer = tower_reprise::RetryLayer::new(config.build_on(base).unwrap());
    assert_eq!(
        send(&layer, &script([200]), get()).await.1.delays(),
        [ms(200)]
    );
}

/// The keys in the manual's table of a policy, each with what its default column says.
fn documented_keys() -> Vec<(&'static str, &'static str)> {
    let manual = include_str!("../../../docs/config.md").lines();
    let table = manual.skip_while(|line| !line.starts_with("| Key | Default"));
    let keys_in = |row: &'static str| {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        let keys = cells[1].split('`').skip(1).step_by(2);
        keys.map(move |key| (key, cells[2]))
    };
    let rows = table.take_while(|line| line.starts_with('|')).skip(2);
    rows.flat_map(keys_in).collect()
}

#[test]
fn writing_down_any_default_or_all_of_them_changes_nothing() {
    let mut all = String::from("[default]");
    for (key, default) in documented_keys() {
        let line = format!("\n{key} = {}", default.split('`').nth(1).expect(key));
        assert_policy(
            &load(&format!("[default]{line}")).unwrap(),
            "/",
            Policy::builder(),
        );
        // TOML cannot give a table and then add keys to it.
        all.extend((key != "budget").then_some(line));
    }
    assert!(all.lines().count() > 25, "{all}");
    assert_policy(&load(&all).unwrap(), "/", Policy::builder());
}

#[test]
fn the_manual_lists_exactly_the_keys_that_are_read() {
    let mut read = Vec::new();
    for prefix in ["", "backoff.", "budget."] {
        let error = load(&format!("[default]\n{prefix}unknown = 1")).unwrap_err();
        let error = error.to_string();
        let keys = error.split_once("one of ").unwrap().1.split(", ");
        read.extend(keys.map(|key| format!("{prefix}{key}")));
    }
    let mut documented: Vec<_> = documented_keys().into_iter().map(|row| row.0).collect();
    documented.push("backoff");
    documented.sort();
    read.sort();
    assert_eq!(read, documented);
}
