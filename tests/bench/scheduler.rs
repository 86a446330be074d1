//! The scheduler on a production trace. `BERTH_TRACES` is a folder with the `openb_*.csv` files.

use std::{
    fs::File,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use berth_simulator::{Event, Host, Job, Model, read};
use fastrand::Rng;
use serde_json::json;

use crate::{
    median,
    support::{Berth, Runtime, process::until},
};

/// With the means that the paper's authors give for best fit and for FGD.
const MIXES: [(&str, f64, f64); 3] =
    [("default", 93.08, 95.39), ("gpuspec33", 93.09, 94.55), ("multigpu50", 95.74, 97.18)];
const EXITS: usize = 20_000;

pub fn trace(mix: &str) -> Option<(Vec<Host>, Vec<Job>)> {
    let Some(folder) = std::env::var_os("BERTH_TRACES").map(PathBuf::from) else {
        println!("| SKIPPED `{mix}`: set BERTH_TRACES | | | | |");
        return None;
    };
    let open = |name: &str| File::open(folder.join(format!("openb_{name}.csv"))).unwrap();
    Some((read(open("node_list_gpu_node")).unwrap(), read(open(&format!("pod_list_{mix}"))).unwrap()))
}

/// Shuffled, and then with jobs dropped or repeated at random until they ask for 130% of the GPUs.
fn workload<'a>(jobs: &'a [Job], capacity: u64, random: &mut Rng) -> Vec<&'a Job> {
    let (mut chosen, wanted): (Vec<_>, _) = (jobs.iter().collect(), capacity * 13 / 10);
    let mut asked: u64 = jobs.iter().map(Job::gpu_millis).sum();
    random.shuffle(&mut chosen);
    while asked > wanted {
        asked -= chosen.pop().unwrap().gpu_millis();
    }
    loop {
        let repeat = random.choice(jobs).unwrap();
        asked += repeat.gpu_millis();
        if asked > wanted {
            return chosen;
        }
        chosen.push(repeat);
    }
}

pub fn packing(_: &Berth) {
    for (mix, best_fit, fgd) in MIXES {
        let Some((hosts, jobs)) = trace(mix) else { continue };
        let capacity: u64 = hosts.iter().map(|host| u64::from(host.gpu) * 1000).sum();
        let pack = |seed| {
            let (mut model, offered) =
                (Model::new(&hosts).unwrap(), workload(&jobs, capacity, &mut Rng::with_seed(seed)));
            let placed = (0..).zip(offered).filter(|(number, job)| model.offer(*number, job).is_some());
            placed.map(|(_, job)| job.gpu_millis()).sum::<u64>() as f64 / capacity as f64 * 100.0
        };
        let mean = (0..10).map(pack).sum::<f64>() / 10.0;
        println!(
            "| GPUs allocated with the `{mix}` jobs; the paper's FGD and best fit | {mean:.2}% | {fgd}%, {best_fit}% | | at least {:.2}% |",
            fgd - 0.1
        );
    }
}

/// A full cluster whose queue is kept at one length. Each exit gets a pass of its own, which is the dearest case.
/// Gives the time of each placement, with that of the exit and the submission that go with it.
fn steady_state(hosts: &[Host], jobs: &[Job], host_count: usize, queue: usize) -> Duration {
    let mut random = Rng::with_seed(0);
    let hosts: Vec<_> = (0..host_count).map(|_| random.choice(hosts).unwrap().clone()).collect();
    let mut model = Model::new(&hosts).unwrap();
    let specs: Vec<_> = jobs.iter().map(|job| Arc::new(model.spec_of(job))).collect();
    let (mut submitted, mut started, mut running) = (0, 0, Vec::new());
    let mut advance = |exit: bool| {
        if exit {
            model.finish(running.swap_remove(random.usize(..running.len())));
        }
        while submitted < started + queue as u64 {
            let index = random.usize(..jobs.len());
            submitted += u64::from(model.submit(submitted, &jobs[index], specs[index].clone()));
        }
        let before = running.len();
        running.extend(
            model
                .step()
                .into_iter()
                .filter_map(|event| if let Event::Started(number, _) = event { Some(number) } else { None }),
        );
        started += (running.len() - before) as u64;
        running.len() - before
    };
    while advance(false) > 0 {}
    let since = Instant::now();
    let placed: usize = (0..EXITS).map(|_| advance(true)).sum();
    since.elapsed() / placed.try_into().unwrap()
}

pub fn placement(_: &Berth) {
    for (mix, ..) in &MIXES[..2] {
        let Some((hosts, jobs)) = trace(mix) else { continue };
        let [full, short_queue, few_hosts] = [(10_000, 100_000), (10_000, 10_000), (1000, 100_000)]
            .map(|(count, queue)| steady_state(&hosts, &jobs, count, queue).as_secs_f64() * 1e6);
        println!(
            "| Placements on 10,000 hosts with 100,000 `{mix}` jobs queued | {:.0} a second | | | at least 5,000 |",
            1e6 / full
        );
        for (what, smaller) in [("queue", short_queue), ("hosts", few_hosts)] {
            println!(
                "| … each, beside a tenth of the {what} | {full:.0} µs | {smaller:.0} µs | {:.2} | at most 2 |",
                full / smaller
            );
        }
    }
}

/// By the jobs' own clock readings. On the idle host the time runs from the request to the API.
pub fn handover(_: &Berth) {
    let berth = Berth::with_settings("cpu: 1");
    let now = || std::time::SystemTime::now().duration_since(std::time::UNIX_EPOCH).unwrap();
    let reading = |name: &str| Duration::from_nanos(berth.read(name).trim().parse().unwrap());
    let spec = json!({"spec": {"name": "next", "runtime": "host", "exec": ["sh", "-c", format!("exec date +%s%N >{}/next", berth.out.display())]}}).to_string();
    let finish = || {
        berth.api("GET", "/runs/next/wait", "");
        until("Berth is at rest", || berth.is_idle());
        reading("next")
    };
    let sample = |_| {
        berth.submit(Runtime::Host, "first", "sleep 0.2; exec date +%s%N >first", json!({}));
        berth.api("POST", "/runs", &spec);
        let (after_exit, asked) = (finish() - reading("first"), now());
        berth.api("POST", "/runs", &spec);
        [after_exit, finish() - asked]
    };
    let samples: Vec<_> = (0..crate::START_SAMPLES).map(sample).collect();
    let [ours, idle] = [0, 1].map(|side| median(samples.iter().map(|sample| sample[side])).as_secs_f64() * 1000.0);
    println!(
        "| From a host job's exit to the next one's start; a start on an idle host | {ours:.1} ms | {idle:.1} ms | | at most {:.1} ms |",
        idle + 20.0
    );
}
