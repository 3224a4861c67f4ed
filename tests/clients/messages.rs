//! Message bodies, from AWS and from ourselves.

use crate::support::objects::{self, in_sns, merged};
use nodeclaim_reaper::message::{Body, MAX_BYTES, encode, open};
use nodeclaim_reaper::model::{Cause, Hint, InstanceState, Reason, Record, Task, mins};
use serde::Deserialize;
use serde_json::{Value, json};

const ID: &str = "i-0123456789abcdef0";

fn read(event: &Value) -> Body {
    open(event.to_string().as_bytes()).1
}

fn at_noon(event: Value) -> Value {
    merged(event, &json!({"time": "2027-01-01T12:00:00Z"}))
}

fn time(text: &str) -> jiff::Timestamp {
    text.parse().unwrap()
}

#[test]
fn a_state_change_reads_the_same_bare_wrapped_or_saved_by_windows() {
    let event = at_noon(objects::state_change(ID, "shutting-down"));
    let hint = Hint::StateChange {
        instance: ID.parse().unwrap(),
        state: InstanceState::ShuttingDown,
        at: Some(time("2027-01-01T12:00:00Z")),
    };
    let saved = format!("\u{feff}{event:#}").replace('\n', "\r\n");
    for message in [read(&event), read(&in_sns(&event)), open(saved.as_bytes()).1] {
        assert_eq!(message, Body::News(vec![hint.clone()]));
    }
}

#[test]
fn warnings_say_when_the_instance_ends_whatever_their_resources_look_like() {
    let warning = |cause, ends_at| {
        Body::News(vec![Hint::Warning { instance: ID.parse().unwrap(), cause, ends_at: time(ends_at) }])
    };
    let spot = merged(
        at_noon(objects::spot_warning(ID)),
        &json!({"resources": [format!("arn:aws:ec2:us-west-2a:instance/{ID}")]}),
    );
    assert_eq!(read(&spot), warning(Cause::SpotInterruption, "2027-01-01T12:02:00Z"));
    let odd = json!({"resources": "arn", "detail": {"instance-termination-time": "2027-01-01T12:01:30Z"}});
    let reservation = merged(objects::reservation_warning(ID, 0), &odd);
    assert_eq!(read(&reservation), warning(Cause::CapacityReservationInterruption, "2027-01-01T12:01:30Z"));
}

#[test]
fn a_health_event_names_its_instances_in_either_list() {
    let base = merged(
        objects::maintenance(&[], 0, "upcoming"),
        &json!({"detail": {"startTime": "Tue, 5 Jan 2027 08:00:00 GMT"}}),
    );
    let starts = |patch: Value| match read(&merged(base.clone(), &patch)) {
        Body::News(hints) => hints.iter().map(|hint| json!(hint)["start"].clone()).collect(),
        other => vec![other.kind().into()],
    };
    let start = json!("2027-01-05T08:00:00Z");
    assert_eq!(starts(json!({"resources": [ID], "detail": {"affectedEntities": null}})), std::slice::from_ref(&start));
    let entities = json!([{"entityValue": "vol-0123456789abcdef0"}, {"entityValue": ID}, {"entityValue": "i-0fffffff", "status": "RESOLVED"}]);
    assert_eq!(starts(json!({"resources": [ID], "detail": {"affectedEntities": entities}})), [start, Value::Null]);
    assert_eq!(
        starts(json!({"resources": [ID], "detail": {"statusCode": "closed", "startTime": null}})),
        [Value::Null]
    );
    assert_eq!(starts(json!({})), ["other"]);
    assert_eq!(starts(json!({"resources": [ID], "detail": {"eventTypeCategory": "issue"}})), ["other"]);
    assert_eq!(starts(json!({"resources": [ID], "detail": {"startTime": "soon"}})), ["malformed"]);
}

#[test]
fn a_bad_message_says_what_is_wrong() {
    let change = |patch: Value| merged(objects::state_change(ID, "stopped"), &patch).to_string().into_bytes();
    for (body, why) in [
        (b"{".to_vec(), "not JSON"),
        (vec![0xff, 0xfe], "not UTF-8"),
        (b"[1]".to_vec(), "not an EventBridge event"),
        (vec![b' '; MAX_BYTES + 1], "over the limit"),
        (format!("{}{}", "[".repeat(33), "]".repeat(33)).into_bytes(), "nested deeper than 32"),
        (b"[".repeat(100_000), "not JSON"),
        (change(json!({"detail": {"instance-id": "i-*"}})), "detail.instance-id"),
        (change(json!({"detail": {"state": "\u{1b}[2J"}})), r"\u{1b}[2J"),
        (change(json!({"time": 5})), "time is missing"),
    ] {
        let message = open(&body).1;
        assert!(matches!(&message, Body::Malformed(reason) if reason.contains(why)), "{message:?}");
    }
}

#[test]
fn damaged_events_never_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let events = [
        objects::spot_warning(ID),
        objects::maintenance(&[ID], 60, "upcoming"),
        in_sns(&objects::state_change(ID, "stopped")),
    ];
    let mut malformed = 0;
    for event in events.iter().cycle().take(3000) {
        let mut body = event.to_string().into_bytes();
        let position = random.usize(..body.len());
        body[position] = *random.choice(b"9-{\"\\\xff").unwrap();
        malformed += usize::from(open(&body).1.kind() == "malformed");
    }
    assert!((1000..3000).contains(&malformed), "{malformed}");
}

fn stored_tasks() -> Vec<Value> {
    let stored = std::fs::read_to_string(crate::support::repository("tests/formats/tasks-v1.jsonl")).unwrap();
    stored.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn encoded(task: &Task) -> Value {
    serde_json::from_slice(&encode(task, &"blue".parse().unwrap())).unwrap()
}

/// Whatever one or two fields of a task or an event are replaced by, what we hold and send on is small and ends.
#[test]
fn no_value_in_a_body_gives_a_large_or_endless_task() {
    let (mut random, now) = (fastrand::Rng::with_seed(2), time("2027-01-05T08:00:00Z"));
    let odd = [
        json!("x".repeat(100_000)),
        json!("\u{202e}".repeat(30_000)),
        json!(vec!["Stalled"; 10_000]),
        json!("9999-12-30T00:00:00Z"),
        json!("9999-12-31T23:59:59Z"),
        json!("0000-01-01T00:00:00Z"),
        json!(u64::MAX),
        json!(-1.5),
        json!({}),
        json!(""),
        Value::Null,
    ];
    let events =
        [objects::spot_warning(ID), objects::maintenance(&[ID], 60, "upcoming"), objects::reservation_warning(ID, 9)];
    let (bodies, mut accepted) = ([stored_tasks(), events.into()].concat(), 0);
    for body in bodies.iter().cycle().take(1500) {
        let mut body = body.clone();
        for _ in 0..random.usize(1..=2) {
            let pointer = random.choice(objects::leaves(&body)).unwrap();
            *body.pointer_mut(&pointer).unwrap() = random.choice(&odd).unwrap().clone();
        }
        let tasks = match read(&body) {
            Body::Task(task) => vec![task.capped(now, &nodeclaim_reaper::fixtures::policy())],
            Body::News(hints) => hints.into_iter().map(|hint| Task::of_event(hint, now)).collect(),
            Body::Malformed(text) => {
                assert!(text.len() < 8192);
                continue;
            }
            Body::Post(_) | Body::Lifecycle | Body::Other | Body::Newer(_) => continue,
        };
        for task in tasks {
            assert!(task.expires <= now + mins(15 * 24 * 60), "{}", task.expires);
            assert!(encoded(&task).to_string().len() < 16_384, "{:.200}", encoded(&task).to_string());
            assert!(matches!(read(&encoded(&task)), Body::Task(_)), "we cannot read what we would send");
            accepted += 1;
        }
    }
    assert!(accepted > 300, "{accepted}");
}

#[test]
fn a_task_goes_out_as_format_2_and_one_that_a_later_release_has_added_to_is_left_to_it() {
    let Body::Task(mut task) = read(&stored_tasks()[0]) else { panic!() };
    assert_eq!(encoded(&task)["detail"]["formatVersion"], 2);
    task.memory.blocked = Some(Reason::ZonalShift);
    assert_eq!(read(&encoded(&task)), Body::Task(task.clone()));
    let later = merged(encoded(&task), &json!({"detail": {"task": {"memory": {"blocked": "NotYetInvented"}}}}));
    assert_eq!(read(&later), Body::Newer(2));
}

/// These are in queues. Every later release must read them whole.
#[test]
fn format_version_1_is_read_whole() {
    let mut kinds = vec![];
    for original in stored_tasks() {
        let Body::Task(task) = read(&original) else { panic!("{original}") };
        assert_eq!(encoded(&task)["detail"], merged(original["detail"].clone(), &json!({"formatVersion": 2})));
        kinds.push(<&str>::from(&task.hint));
    }
    assert_eq!(kinds, <Hint as strum::VariantNames>::VARIANTS);
}

#[test]
fn the_documented_record_is_what_we_write() {
    let page = std::fs::read_to_string(crate::support::repository("docs/records.md")).unwrap();
    let example: Value =
        serde_json::from_str(page.split("```json").nth(1).unwrap().split("```").next().unwrap()).unwrap();
    assert_eq!(json!(Record::deserialize(&example).unwrap()), example);
}
