use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_reprise::{DestinationState, EventKind, Override, Policy};

use crate::support::fleet::*;
use crate::support::rig::*;

#[tokio::test(start_paused = true)]
async fn the_snapshot_and_the_events_follow_a_restart() {
    let events = Arc::new(Mutex::new(Vec::new()));
    let sink = events.clone();
    let layer = layer(Policy::builder()).with_observer(move |event| {
        if let EventKind::DestinationDown(_) | EventKind::DestinationUp(_) = event.kind {
            sink.lock().unwrap().push(format!("{:?}", event.kind));
        }
    });
    let (fleet, handle) = (Fleet::default(), layer.handle());
    fleet.send(&layer, get()).await;
    assert_eq!(handle.snapshot(), []);

    fleet.set("host.test", [503]);
    let waiting = tokio::spawn(join_all((0..300).map(|_| fleet.send(&layer, get()))));
    sleep(ms(500)).await;
    assert_eq!(
        (handle.snapshot()[0].state, events.lock().unwrap().len()),
        (DestinationState::Failing, 0)
    );
    sleep(secs(3)).await;
    let [line] = &handle.snapshot()[..] else {
        panic!()
    };
    assert_eq!(
        (&*line.name, line.state, line.waiters, line.pace),
        ("host.test:80", DestinationState::Down, 300, None)
    );
    let age = line.since.elapsed().unwrap();
    assert!(
        line.tokens.unwrap() < 5.0 && age >= ms(3500) && age < secs(60),
        "{line:?}"
    );

    fleet.set("host.test", [200]);
    waiting.await.unwrap();
    assert_eq!(handle.snapshot(), []);
    assert_eq!(
        *events.lock().unwrap(),
        [
            r#"DestinationDown("host.test:80")"#,
            r#"DestinationUp("host.test:80")"#
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_destination_stays_down_until_it_answers_even_if_it_is_never_retried() {
    let (fleet, layer) = (
        Fleet::default().with("host.test", [503]),
        layer(exact().max_attempts(1)),
    );
    for _ in 0..4 {
        fleet.send(&layer, get()).await;
        sleep(ms(500)).await;
    }
    sleep(secs(3600)).await;
    let line = layer.handle().snapshot().remove(0);
    assert_eq!(
        (&*line.name, line.state),
        ("host.test:80", DestinationState::Down)
    );
    fleet.set("host.test", [200]);
    fleet.send(&layer, get()).await;
    assert_eq!(layer.handle().snapshot(), []);
}

#[tokio::test(start_paused = true)]
async fn a_pace_shows_and_neither_a_tenants_key_nor_a_login_does() {
    let layer = layer(exact().max_attempts(1));
    let mut request = request("GET", "https://user:secret@API.test/secret?secret", "");
    request
        .extensions_mut()
        .insert(Override::new().budget_key("secret"));
    send(&layer, &script([429]), request).await.0.unwrap();
    let mut lines = serde_json::to_value(layer.handle().snapshot()).unwrap();
    assert!(lines[0]["since"].take().as_f64().unwrap() > 1e9);
    let expected = serde_json::json!([{
        "name": "api.test:443", "has_budget_key": true, "state": "paced", "since": null,
        "tokens": 5.0, "pace": 10.0, "waiters": 0,
    }]);
    assert_eq!(lines, expected);
}

#[tokio::test(start_paused = true)]
async fn a_fallback_has_its_own_line() {
    let fleet = Fleet::default().with("host.test", [503]).with("b", [503]);
    let layer = routed(exact().max_attempts(2), fallbacks(&["b:81"]));
    fleet.send(&layer, get()).await;
    assert_eq!(
        Vec::from_iter(layer.handle().snapshot().into_iter().map(|line| line.name)),
        ["b:81", "host.test:80"]
    );
}
