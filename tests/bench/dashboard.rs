//! How the dashboard's pages grow with the cluster, and with a log.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::{
    median,
    support::{Berth, phantoms::Phantoms, process::until},
};

const RUNS: usize = 100_000;
const HOSTS: usize = 1000;
const SUBMITTERS: usize = 32;
const SAMPLES: usize = 41;
const PAGES: [&str; 18] = [
    "/",
    "/runs",
    "/runs?status=failed",
    "/runs?user=ann&project=main&sort=duration",
    "/runs?sort=name",
    "/runs?search=train",
    "/runs?search=nowhere",
    "/runs/main/train-1",
    "/runs/main/waits-7",
    "/fleets",
    "/hosts/rack-7",
    "/services",
    "/volumes",
    "/offers",
    "/usage",
    "/events",
    "/members",
    "/tokens",
];

/// Every GPU is held, as many runs wait as there are hosts, and the rest have ended.
fn cluster(runs: usize, hosts: usize) -> (Berth, Phantoms) {
    let berth = Berth::with_settings("{local_host: false, max_requests_per_second: 100000}");
    let (phantoms, tokens) =
        (Phantoms::join(&berth, "rack", hosts), [berth.token(), berth.token_for("ann", &["--role", "user"])]);
    let submit = |name: &str, count: usize, gpus: u32, variable: &str| {
        let lane = |first| {
            for number in (first..count).step_by(SUBMITTERS) {
                let spec = json!({
                    "name": format!("{name}-{number}"), "image": "none", "env": {variable: u8::from(number % 13 == 0).to_string()},
                    "resources": {"gpu": {"count": {"min": gpus, "max": gpus}}},
                });
                let token = &tokens[usize::from(number % 5 == 0)];
                let (status, body) =
                    berth.http("POST", "/api/v1/projects/main/runs", token, json!({"spec": spec}).to_string());
                assert_eq!(status, 200, "{}", String::from_utf8_lossy(&body));
            }
        };
        std::thread::scope(|scope| (0..SUBMITTERS).for_each(|first| drop(scope.spawn(move || lane(first)))));
    };
    let has_none = |statuses: &str| berth.cluster(&format!("runs?status={statuses}"), &tokens[0])["runs"] == json!([]);
    submit("train", runs - 3 * hosts, 1, "EXIT");
    until("they have ended", || has_none("queued,starting,running"));
    submit("holds", 2 * hosts, 4, "HOLD");
    until("they have started", || has_none("queued,starting"));
    submit("waits", hosts, 8, "HOLD");
    (berth, phantoms)
}

/// The two take turns.
fn compare(work: &str, sides: [&dyn Fn(); 2], target: &str) {
    let time = |side: &dyn Fn()| {
        let since = Instant::now();
        side();
        since.elapsed()
    };
    let pairs: Vec<_> = (0..SAMPLES).map(|_| sides.map(time)).collect();
    let [large, small] = [0, 1].map(|side| median(pairs.iter().map(|pair| pair[side])).as_secs_f64() * 1000.0);
    println!("| {work} | {large:.2} ms | {small:.2} ms | {:.2} | {target} |", large / small);
}

fn fetch(berth: &Berth, path: &str) -> Vec<u8> {
    let (status, page) = berth.http("GET", path, &berth.token(), "");
    assert_eq!(status, 200, "{path}");
    page
}

pub fn pages(_: &Berth) {
    let (large, small) = (cluster(RUNS, HOSTS), cluster(RUNS / 10, HOSTS / 10));
    for path in PAGES {
        let sides = [&large.0, &small.0].map(|berth| move || drop(fetch(berth, path)));
        compare(
            &format!("`{path}` with 100,000 runs and 1,000 hosts; with a tenth"),
            [&sides[0], &sides[1]],
            "at most 2",
        );
    }
}

/// What the browser fetches: the page, and then the end of the log.
pub fn log(berth: &Berth) {
    for (name, bytes) in [("large", "1000000000"), ("small", "1000000")] {
        let script = format!("yes 'step 123456: loss 0.123456, 1234 tokens a second' | head -c {bytes}; echo the end");
        berth.ok(&["run", "-d", "-n", name, "--no-tty", "sh", "-c", &script]);
        berth.spawn(&["wait", name]).finish_within(Duration::from_secs(600)).exits(0);
    }
    until("Berth is at rest", || berth.is_idle());
    let open = |name: &str| {
        let page = String::from_utf8(fetch(berth, &format!("/runs/main/{name}"))).unwrap();
        let feed = page.split("data-feed=\"").nth(1).unwrap().split('"').next().unwrap().replace("&amp;", "&");
        let frames = fetch(berth, &feed);
        assert!(frames.windows(7).rev().any(|window| window == b"the end"));
    };
    compare(
        "A run's page and the end of its log of 1 GB; of 1 MB",
        [&|| open("large"), &|| open("small")],
        "at most 2",
    );
}
