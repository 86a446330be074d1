//! Berth beside Docker, Nomad and Slurm, on the release build: `cargo bench`, or `cargo bench -- start rate` for some parts.
//!
//! The two take turns within one run, and each sample begins with the machine at rest. No container
//! is made ahead of its job, and durability is as it always is. It prints a Markdown table.
#![allow(clippy::unwrap_used, reason = "a benchmark fails by panicking")]

mod access;
mod dashboard;
mod failover;
mod peers;
mod scale;
mod scheduler;
mod serving;
#[allow(dead_code, reason = "shared with the tests, which use the rest")]
#[path = "../support/mod.rs"]
mod support;
mod watching;

use std::{
    fs,
    io::Read,
    process::{Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use support::{
    Berth, Daemon,
    docker::busybox,
    lab::Lab,
    process::{status, tool, until},
};

const START_SAMPLES: usize = 21;
const JOBS: usize = 100;
const ROUNDS: usize = 3;
const LINE_BYTES: usize = 100;
const FILE_BYTES: usize = 100_000_000;

fn main() {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let parts = [
        ("start", start as fn(&Berth)),
        ("rate", rate),
        ("output", output),
        ("memory", memory),
        ("upload", upload),
        ("onboard", onboard),
        ("packing", scheduler::packing),
        ("placement", scheduler::placement),
        ("handover", scheduler::handover),
        ("watching", watching::run),
        ("exec", access::exec),
        ("forward", access::forward),
        ("proxy", serving::run),
        ("failover", failover::run),
        ("pages", dashboard::pages),
        ("tail", dashboard::log),
        ("nomad", peers::nomad),
        ("slurm", peers::slurm),
        ("scale", scale::run),
    ];
    let engine =
        tool("docker", &["info", "-f", "Docker {{.ServerVersion}} with {{.Driver}}, cgroup v{{.CgroupVersion}}"]);
    println!(
        "{} CPUs, {engine}\n| Work | Berth | Baseline | Ratio | Target |\n| --- | --- | --- | --- | --- |",
        cpus()
    );
    for (_, part) in parts.iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|chosen| chosen == name)) {
        let berth = Berth::with_settings("");
        berth.ok(&["run", "--image", busybox(), "true"]);
        until("Berth is at rest", || berth.is_idle());
        part(&berth);
    }
}

fn cpus() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

fn median(samples: impl IntoIterator<Item = Duration>) -> Duration {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort();
    samples[samples.len() / 2]
}

/// The network of Berth's containers, which its first job makes.
fn bridge(berth: &Berth) -> String {
    berth.ok(&["run", "--image", busybox(), "true"]);
    berth.networks().remove(0)
}

fn docker_run(network: &str, rest: &[&str]) -> Command {
    let mut command = Command::new("docker");
    command.args(["run", "--rm", "--network", network]).args(rest);
    command
}

/// Runs it to its end, and checks that it prints `unit` so many times and nothing else.
fn check(mut command: Command, unit: &[u8], times: usize) {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut pipe, mut buffer) = (child.stdout.take().unwrap(), vec![0; unit.len().min(1 << 16)]);
    for expected in std::iter::repeat_n(unit, times).flat_map(|unit| unit.chunks(1 << 16)) {
        pipe.read_exact(&mut buffer[..expected.len()]).unwrap();
        assert!(buffer[..expected.len()] == *expected, "the output of {command:?} differs");
    }
    assert_eq!(pipe.read(&mut [0]).unwrap(), 0);
    assert!(child.wait().unwrap().success());
}

/// How long the work took, and how long until Berth had also stored and removed everything.
fn timed(berth: &Berth, work: impl FnOnce()) -> (Duration, Duration) {
    let since = Instant::now();
    work();
    let returned = since.elapsed();
    while !berth.is_idle() {
        std::thread::sleep(Duration::from_micros(500));
    }
    (returned, since.elapsed())
}

fn compare(berth: &Berth, work: &str, target: &str, samples: usize, ours: impl Fn(), baseline: impl Fn()) {
    compare_resting(berth, work, target, samples, [&ours, &baseline, &|| ()]);
}

/// `rest` follows each turn of the baseline, and is not timed.
fn compare_resting(berth: &Berth, work: &str, target: &str, samples: usize, [ours, baseline, rest]: [&dyn Fn(); 3]) {
    let pairs: Vec<_> =
        (0..samples).map(|_| (timed(berth, ours), timed(berth, baseline).0)).inspect(|_| rest()).collect();
    let theirs = median(pairs.iter().map(|(_, theirs)| *theirs));
    let row = |work: &str, ours: Duration, target: &str| {
        let [ours_ms, theirs_ms] = [ours, theirs].map(|span| span.as_secs_f64() * 1000.0);
        println!("| {work} | {ours_ms:.0} ms | {theirs_ms:.0} ms | {:.2} | {target} |", ours_ms / theirs_ms);
    };
    row(work, median(pairs.iter().map(|((returned, _), _)| *returned)), target);
    row("… until cleaned up", median(pairs.iter().map(|((_, at_rest), _)| *at_rest)), "");
}

fn start(berth: &Berth) {
    let (container, bridge) = (["--image", busybox()], bridge(berth));
    let cases: [(&str, &[&str], &str, &str); 4] = [
        ("One container job; Docker on the same bridge", &container, &bridge, "at most 0.9"),
        ("One container job; Docker on its default bridge", &container, "bridge", "at most 0.9"),
        (
            "One container job; both on the host's network",
            &["--image", busybox(), "--network", "host"],
            "host",
            "at most 0.9",
        ),
        ("One host job; Docker on the host's network", &[], "host", "at most 0.25"),
    ];
    for (work, flags, network, target) in cases {
        let ours = || check(berth.command(&[&["run"], flags, &["--", "echo", "hi"]].concat()), b"hi\n", 1);
        compare(berth, work, target, START_SAMPLES, ours, || {
            check(docker_run(network, &[busybox(), "echo", "hi"]), b"hi\n", 1)
        });
    }
}

/// Berth's time includes its clean-up, as Docker's does.
fn rate(berth: &Berth) {
    let in_parallel = |command: &(dyn Fn() -> Command + Sync)| {
        let taken = AtomicUsize::new(0);
        let work = || {
            while taken.fetch_add(1, Ordering::Relaxed) < JOBS {
                check(command(), b"hi\n", 1);
            }
        };
        timed(berth, || std::thread::scope(|scope| (0..cpus()).for_each(|_| drop(scope.spawn(work))))).1
    };
    let ours = || berth.command(&["run", "--image", busybox(), "echo", "hi"]);
    let bridge = bridge(berth);
    let theirs = || docker_run(&bridge, &[busybox(), "echo", "hi"]);
    let rounds: Vec<_> = (0..ROUNDS).map(|_| [in_parallel(&ours), in_parallel(&theirs)]).collect();
    let [ours, theirs] = [0, 1].map(|side| JOBS as f64 / median(rounds.iter().map(|round| round[side])).as_secs_f64());
    let work = format!("{JOBS} container jobs, {} at a time, with clean-up", cpus());
    println!("| {work} | {ours:.2} a second | {theirs:.2} a second | {:.2} | at least 0.9 |", ours / theirs);
}

/// Numbered lines, so that a piece out of place would show. Also gives the flag that mounts them.
fn lines(berth: &Berth) -> (Vec<u8>, String) {
    let text: String =
        (0..FILE_BYTES / LINE_BYTES).map(|number| format!("{number:0>width$}\n", width = LINE_BYTES - 1)).collect();
    fs::write(berth.out.join("lines"), &text).unwrap();
    fs::File::open(berth.out.join("lines")).unwrap().sync_all().unwrap();
    (text.into(), format!("--volume={}:/data:ro", berth.out.display()))
}

fn output(berth: &Berth) {
    let (text, mount) = lines(berth);
    let bridge = bridge(berth);
    let theirs = || check(docker_run(&bridge, &[&mount, busybox(), "cat", "/data/lines"]), &text, 1);
    for (kind, flags, target) in [("a terminal", &[][..], "at most 0.5"), ("`tty: false`", &["--no-tty"], "")] {
        let arguments = [&["run", "-n", "cat", "--image", busybox(), &mount], flags, &["cat", "/data/lines"]].concat();
        let work = format!("`cat` of 100 MB with {kind}; Docker with its default log driver");
        compare(berth, &work, target, 5, || check(berth.command(&arguments), &text, 1), theirs);
        check(berth.command(&["logs", "cat"]), &text, 1);
    }
    let ours =
        || check(berth.command(&["run", "--image", busybox(), &mount, "--no-tty", "cat", "/data/lines"]), &text, 1);
    let bare = || check(docker_run(&bridge, &["--log-driver=none", &mount, busybox(), "cat", "/data/lines"]), &text, 1);
    compare(berth, "`cat` of 100 MB with `tty: false`; Docker with no log driver", "at most 1.5", 9, ours, bare);
}

fn mib(pid: i32, key: &str) -> f64 {
    status(pid, key).unwrap().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
}

fn memory(berth: &Berth) {
    let daemons = [berth.pid(Daemon::Coordinator), berth.pid(Daemon::Shim)];
    let [coordinator, shim] = daemons.map(|pid| mib(pid, "VmRSS"));
    println!(
        "| Idle coordinator and shim | {coordinator:.1} + {shim:.1} = {:.1} MiB | | | at most 40 MiB |",
        coordinator + shim
    );

    let (text, mount) = lines(berth);
    for copies in [0, 1, 10] {
        let script = format!("for i in $(seq {copies}); do cat /data/lines; done; echo end; sleep 900");
        let mut command = berth.command(&["run", "-n", "cat", "--image", busybox(), &mount, "sh", "-c", &script]);
        let mut attached = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let (mut pipe, mut received) = (attached.stdout.take().unwrap(), vec![0; text.len()]);
        for _ in 0..copies {
            pipe.read_exact(&mut received).unwrap();
            assert!(received == text, "the output differs");
        }
        pipe.read_exact(&mut [0; 4]).unwrap();
        let runner = runner(berth);
        if copies == 0 {
            println!("| Idle runner | {:.1} MiB | | | at most 5 MiB |", mib(runner, "VmRSS"));
        } else {
            let peaks = [daemons[0], daemons[1], runner, attached.id().cast_signed()]
                .map(|pid| format!("{:.1}", mib(pid, "VmHWM")));
            println!(
                "| Peak of coordinator, shim, runner and `berth` over {copies}00 MB | {} MiB | | | flat |",
                peaks.join(", ")
            );
        }
        berth.ok(&["stop", "-x", "-y", "cat"]);
        attached.wait().unwrap();
        until("Berth is at rest", || berth.is_idle());
    }
    std::thread::sleep(Duration::from_secs(2));
    let at_rest: f64 = daemons.iter().map(|pid| mib(*pid, "VmRSS")).sum();
    println!("| Idle coordinator and shim 2 s after that | {at_rest:.1} MiB | | | at most 40 MiB |");
}

/// The baseline is Docker's own way to get a file in: `docker cp` to a container, which is then run.
fn upload(berth: &Berth) {
    let (file, round) = (berth.out.join("big"), AtomicUsize::new(0));
    tool("sh", &["-c", "head -c 1000000000 /dev/urandom >\"$0\"; sync", file.to_str().unwrap()]);
    let bridge = bridge(berth);
    let arguments = ["run", "--image", busybox(), "--files", "big:/big", "stat", "-c", "%s", "/big"];
    let theirs = || {
        let script = "id=$(docker create --network $2 $0 stat -c %s /big); docker cp $1 $id:/big >&2; docker start -a $id; docker rm $id >/dev/null";
        assert_eq!(tool("sh", &["-c", script, busybox(), file.to_str().unwrap(), &bridge]), "1000000000\n");
    };
    let changed = || {
        let first_byte = [round.fetch_add(1, Ordering::Relaxed).to_le_bytes()[0]];
        std::os::unix::fs::FileExt::write_all_at(&fs::File::options().write(true).open(&file).unwrap(), &first_byte, 0)
            .unwrap();
        check(berth.command(&arguments), b"1000000000\n", 1);
    };
    compare(berth, "A job with a new file of 1 GB; Docker with `docker cp`", "", ROUNDS, changed, theirs);
    compare(berth, "The same file again", "", ROUNDS, || check(berth.command(&arguments), b"1000000000\n", 1), theirs);

    std::os::unix::fs::FileExt::write_all_at(&fs::File::options().write(true).open(&file).unwrap(), b"last", 0)
        .unwrap();
    let attached = berth.spawn(&["run", "--image", busybox(), "--files", "big:/big", "sh", "-c", "echo up; sleep 900"]);
    attached.await_output(b"up\n");
    let peaks = [berth.pid(Daemon::Coordinator), berth.pid(Daemon::Shim), runner(berth), attached.pid()]
        .map(|pid| format!("{:.1}", mib(pid, "VmHWM")));
    println!(
        "| Peak of coordinator, shim, runner and `berth` over that upload | {} MiB | | | flat |",
        peaks.join(", ")
    );
}

fn runner(berth: &Berth) -> i32 {
    berth.docker(&["inspect", "-f", "{{.State.Pid}}", &berth.containers()[0]]).text().trim().parse().unwrap()
}

/// Three fresh test hosts each round, the last behind the first. `scp` copies to all three at once.
fn onboard(_: &Berth) {
    let round = |_| {
        let lab = Lab::new();
        let hosts: [_; 3] = lab.hosts();
        lab.configure_ssh(&format!(
            "StrictHostKeyChecking accept-new\nHost {}\nProxyJump {}",
            hosts[2].ip, hosts[0].ip
        ));
        lab.berth.ok(&["server", "status"]);
        let copy = |ip: &String| {
            let mut scp = Command::new("scp");
            scp.arg("-qF").arg(lab.berth.scratch.path().join(".ssh/config"));
            scp.args(["berth-shim", "berth-runner"].map(|name| lab.berth.program.with_file_name(name)))
                .arg(format!("{ip}:"));
            check(scp, b"", 0);
        };
        let ips = hosts.each_ref().map(|host| &host.ip);
        let theirs =
            timed(&lab.berth, || std::thread::scope(|scope| ips.iter().for_each(|ip| drop(scope.spawn(|| copy(ip))))))
                .0;
        [timed(&lab.berth, || drop(lab.apply(serde_json::json!(ips), serde_json::json!({})).exits(0))).0, theirs]
    };
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    let [ours, theirs] = [0, 1].map(|side| median(rounds.iter().map(|round| round[side])).as_secs_f64());
    println!(
        "| Onboarding three hosts, one behind a jump host; `scp` of the same programs | {ours:.2} s | {theirs:.2} s | {:.2} | at most {:.2} s |",
        ours / theirs,
        2.0 * theirs + 5.0
    );
}
