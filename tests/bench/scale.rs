//! Ten thousand simulated hosts on a real coordinator and store. They and the clients are in this process, and it is in its own.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use berth_simulator::Model;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};

use crate::{
    median, mib, scheduler,
    support::{
        Berth, Daemon,
        phantoms::{Phantoms, ready_hosts},
        process::{kill, tool, until},
    },
};

const HOSTS: usize = 10_000;
const JOBS: usize = 100_000;
const CLIENTS: usize = 128;
const PAGE: [&str; 3] = ["ps", "-n", "50"];

/// Each client keeps its connection, and has one submission under way.
fn submit(berth: &Berth, bodies: &[String], count: usize) {
    let (taken, port, token) = (AtomicUsize::new(0), berth.port(), berth.token());
    let client = || {
        let mut socket = BufReader::new(TcpStream::connect(("127.0.0.1", port)).unwrap());
        socket.get_ref().set_nodelay(true).unwrap();
        while let number = taken.fetch_add(1, Ordering::Relaxed)
            && number < count
        {
            let body = &bodies[number % bodies.len()];
            let head =
                format!("POST /api/v1/projects/main/runs HTTP/1.1\r\nHost: berth\r\nAuthorization: Bearer {token}");
            socket
                .get_mut()
                .write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
                .unwrap();
            let lines: Vec<_> = (&mut socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let length = lines.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
            let mut answer = vec![0; length.parse().unwrap()];
            socket.read_exact(&mut answer).unwrap();
            assert!(lines[0].contains(" 200 "), "{}", String::from_utf8_lossy(&answer));
        }
    };
    std::thread::scope(|scope| (0..CLIENTS).for_each(|_| drop(scope.spawn(client))));
}

fn cpu_seconds(pid: impl std::fmt::Display) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.rsplit(") ")
        .next()
        .unwrap()
        .split(' ')
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<f64>().unwrap() / 100.0)
        .sum()
}

fn has_none(berth: &Berth, statuses: &str) -> bool {
    berth.cluster(&format!("runs?limit=1&status={statuses}"), &berth.token())["runs"] == json!([])
}

fn time_page(berth: &Berth) -> Duration {
    let since = Instant::now();
    assert!(berth.command(&PAGE).output().unwrap().stdout.split(|byte| *byte == b'\n').count() > 50);
    since.elapsed()
}

fn idle_page(berth: &Berth) -> Duration {
    median((0..41).map(|_| time_page(berth)))
}

fn page_row(work: &str, times: [Duration; 2]) {
    let [ours, idle] = times.map(|span| span.as_secs_f64() * 1000.0);
    println!("| {work} | {ours:.1} ms | {idle:.1} ms | {:.2} | at most 3 |", ours / idle);
}

fn throughput(berth: &Berth, bodies: &[String], idle: Duration) {
    let (coordinator, is_over) = (berth.pid(Daemon::Coordinator), AtomicBool::new(false));
    let cpu = || [cpu_seconds(coordinator), cpu_seconds("self")];
    let (since, before) = (Instant::now(), cpu());
    let (took, pages) = std::thread::scope(|scope| {
        let pause = || (!is_over.load(Ordering::Relaxed)).then(|| std::thread::sleep(Duration::from_millis(250)));
        let pages = scope.spawn(move || std::iter::from_fn(pause).map(|()| time_page(berth)).collect::<Vec<_>>());
        submit(berth, bodies, JOBS);
        until("all have ended", || has_none(berth, "queued,starting,running"));
        is_over.store(true, Ordering::Relaxed);
        (since.elapsed(), pages.join().unwrap())
    });
    assert!(has_none(berth, "failed,stopped,unreachable"));
    let [own, simulated] = [0, 1].map(|side| cpu()[side] - before[side]);
    println!(
        "| 100,000 jobs on 10,000 hosts | {:.0} a second | | | at least 1,500 |",
        JOBS as f64 / took.as_secs_f64()
    );
    println!("| … CPU time of the coordinator; of the hosts and clients | {own:.0} s | {simulated:.0} s | | |");
    println!("| … the coordinator's peak memory | {:.0} MiB | | | at most 1024 MiB |", mib(coordinator, "VmHWM"));
    page_row("… `berth ps -n 50` meanwhile; with no load and no host", [median(pages), idle]);
}

/// From the kill. Each host has a job that must go on.
fn restart(berth: &Berth) {
    let held =
        json!({"spec": {"image": "none", "env": {"HOLD": "1"}, "resources": {"gpu": {"count": {"min": 7, "max": 7}}}}});
    submit(berth, &[held.to_string()], HOSTS);
    until("they have started", || has_none(berth, "queued,starting"));
    let attempts = || {
        let runs = berth.json(&["ps"]);
        runs.as_array().unwrap().iter().map(|run| json!([run["status"], run["jobs"]])).collect::<Vec<Value>>()
    };
    let (before, coordinator) = (attempts(), berth.pid(Daemon::Coordinator));
    let since = Instant::now();
    kill(coordinator);
    berth.ok(&["run", "--image", "none", "--gpu", "1", "true"]);
    let first = since.elapsed().as_secs_f64();
    while ready_hosts(berth) < HOSTS as u64 {
        assert!(since.elapsed().as_secs() < 300);
        std::thread::sleep(Duration::from_millis(100));
    }
    let all = since.elapsed().as_secs_f64();
    assert!(before.len() == HOSTS && before == attempts(), "a job was disturbed");
    println!(
        "| From a killed coordinator to a new job's exit code, and to all 10,000 hosts being ready | {first:.1} s, {all:.1} s | | | at most 15 s |"
    );
}

/// Submitting them would take ten minutes more, so the rows of the finished runs are copied.
fn million(berth: &Berth, idle: Duration) {
    berth.ok(&["server", "stop"]);
    let script = "import sqlite3, sys
store = sqlite3.connect(sys.argv[1])
store.executescript('PRAGMA cache_size = -4000000; PRAGMA synchronous = OFF')
same = ', '.join(row[1] for row in store.execute('PRAGMA table_info(runs)') if row[1] not in ('sequence', 'id'))
while (count := store.execute('SELECT count(*) FROM runs WHERE finished').fetchone()[0]) < 1e6:
    store.execute(f'INSERT INTO runs (id, {same}) SELECT lower(hex(randomblob(16))), {same} FROM runs WHERE finished LIMIT {10**6 - count}')
    store.commit()";
    let mut python = std::process::Command::new("python3");
    assert!(python.args(["-c", script]).arg(berth.home.join("coordinator/berth.db")).status().unwrap().success());
    tool("sync", &[]);
    berth.ok(&PAGE);
    page_row("`berth ps -n 50` with a million finished runs; with 50", [idle_page(berth), idle]);
}

pub fn run(_: &Berth) {
    let Some((_, mut jobs)) = scheduler::trace("default") else { return };
    let most = getrlimit(Resource::RLIMIT_NOFILE).unwrap().1;
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    fastrand::Rng::with_seed(0).shuffle(&mut jobs);
    let model = Model::new(&[]).unwrap();
    let body = |job| json!({"spec": {"image": "none", "resources": model.spec_of(job).resources}}).to_string();
    let (berth, bodies) = (Berth::with_settings("local_host: false"), jobs.iter().map(body).collect::<Vec<_>>());
    berth.ok(&["fleet", "token", "rack"]);
    submit(&berth, &bodies, 50);
    let (idle, hosts) = (idle_page(&berth), Phantoms::join(&berth, "rack", HOSTS));
    throughput(&berth, &bodies, idle);
    restart(&berth);
    drop(hosts);
    million(&berth, idle);
}
