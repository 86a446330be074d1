//! What the soak's user submits. Each attempt keeps its own record on a disk that no fault touches.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::{
    Runtime,
    lab::Lab,
    process::{until, within},
};

/// Above it, the user waits.
const MAX_UNFINISHED: usize = 8;

/// A lock is held by every process of the job, so it is free only once the last has gone.
const LOCKS: &str = r#"hold() { eval "exec $1>>$OUT/lock.$2"; flock -n $1 || echo "$record shares $2" >>$OUT/clashes; }
hold 5 $BERTH_JOB_ID
n=6; for gpu in $(echo $CUDA_VISIBLE_DEVICES | tr , ' '); do hold $n $(hostname).$gpu; n=$((n+1)); done"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Task,
    OnGpus,
    Gang,
    Array,
}

const KINDS: [(Shape, Runtime); 7] = [
    (Shape::Task, Runtime::Docker),
    (Shape::Task, Runtime::Host),
    (Shape::OnGpus, Runtime::Host),
    (Shape::Gang, Runtime::Docker),
    (Shape::Gang, Runtime::Host),
    (Shape::Array, Runtime::Docker),
    (Shape::Array, Runtime::Host),
];
pub const ITEMS: usize = 3;

#[derive(Debug)]
pub struct Order {
    pub name: String,
    pub shape: Shape,
    pub runtime: Runtime,
    pub lines: usize,
    pub exit_code: i32,
    /// A command that failed may still have got through.
    pub is_accepted: bool,
    pub is_stop_asked: bool,
}

fn submit(lab: &Lab, random: &mut Rng, name: String, (shape, runtime): (Shape, Runtime)) -> Order {
    let (lines, exit_code) = (random.usize(1..60), if shape == Shape::Task && random.bool() { 3 } else { 0 });
    // The containers' busybox has no flock.
    let locks = if runtime == Runtime::Host { LOCKS } else { "" };
    let script = format!(
        "record=$OUT/record.$BERTH_JOB_ID.$BERTH_ATTEMPT; echo began >>$record\n{locks}
        i=0; while [ $i -lt {lines} ]; do i=$((i+1)); echo $i; echo $i >>$record; sleep 0.2; done
        echo ended >>$record; exit {exit_code}"
    );
    let mut keys = json!({"resources": {"cpu": "0.25.."}, "retry": {"on_events": ["interruption"], "max_attempts": 100},
        "tty": random.bool(), "stop_duration": 5});
    match shape {
        Shape::Task => {}
        Shape::OnGpus => keys["resources"]["gpu"] = random.u32(1..3).into(),
        Shape::Gang => keys["nodes"] = random.u32(2..4).into(),
        Shape::Array => keys["array"] = ITEMS.into(),
    }
    let file = lab.berth.task(runtime, &name, &script, lab.task(runtime, keys));
    let is_accepted = lab.berth.run(&["apply", "-y", "-d", "-f", &file]).code == Some(0);
    Order { name, shape, runtime, lines, exit_code, is_accepted, is_stop_asked: false }
}

pub fn one_of_each(lab: &Lab, random: &mut Rng) -> Vec<Order> {
    KINDS.into_iter().enumerate().map(|(number, kind)| submit(lab, random, format!("calm-{number}"), kind)).collect()
}

fn unfinished(lab: &Lab) -> Option<Vec<Value>> {
    serde_json::from_slice(&lab.berth.run(&["ps", "--json"]).stdout).ok()
}

pub fn keep_submitting(lab: &Lab, random: &mut Rng, is_over: &AtomicBool) -> Vec<Order> {
    let mut orders: Vec<Order> = Vec::new();
    while !is_over.load(Relaxed) {
        std::thread::sleep(Duration::from_secs(1));
        if unfinished(lab).is_some_and(|runs| runs.len() > MAX_UNFINISHED) {
            continue;
        }
        if let Some(last) = orders.last_mut().filter(|_| random.u8(..10) == 0) {
            last.is_stop_asked = true;
            lab.berth.run(&["stop", "-y", &last.name]);
        }
        let kind = random.choice(KINDS).unwrap();
        orders.push(submit(lab, random, format!("run-{}", orders.len()), kind));
    }
    orders
}

pub fn await_endings(lab: &Lab, orders: &[Order]) {
    let left = || unfinished(lab).unwrap().into_iter().filter(|run| run["type"] == "task").collect::<Vec<_>>();
    assert!(within(Duration::from_secs(300), || left().is_empty()), "these never ended: {}", json!(left()));
    assert!(orders.iter().filter(|order| order.is_accepted).count() * 2 > orders.len(), "most were refused");
}

pub fn start_service(lab: &Lab) {
    let keys = json!({"type": "service", "port": 8000, "auth": false, "replicas": 2, "retry": true, "stop_duration": 1,
        "resources": {"cpu": "0.25.."}});
    let script = "mkdir /www; echo served >/www/page; exec httpd -f -p 8000 -h /www";
    lab.berth.submit(Runtime::Docker, "web", script, lab.task(Runtime::Docker, keys));
    lab.berth.ok(&["wait", "--ready", "web"]);
}

pub fn call_and_stop_service(lab: &Lab) {
    until("the service has both replicas", || lab.berth.replicas("web").len() == 2);
    until("it answers", || lab.berth.http("GET", "/proxy/services/main/web/page", "", "").1 == b"served\n");
    lab.berth.ok(&["stop", "-y", "web"]);
}
