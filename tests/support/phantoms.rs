//! Simulated hosts of eight GPUs, which speak the real link and run nothing.
//!
//! A job ends at once with the code in its variable `EXIT`, or 0. With `HOLD` it runs until it is stopped.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use berth_link::{Backoff, Event, HANDSHAKE_LIMIT, Link};
use berth_protocol::{
    attempt::{Goal, Observation, Outcome, Progress, Reason},
    host::{Docker, Gpu, Inventory},
    id::AttemptId,
    join::{Introduction, JoinToken, new_secret},
    message::{Down, Up},
    metrics::{GpuSample, HostSamples},
    resources::Arch,
    time::Timestamp,
};
use tokio::{net::TcpStream, runtime::Runtime};

use super::{Berth, process::until};

const SAMPLE_EVERY: Duration = Duration::from_secs(10);

/// They go silent when this is dropped.
pub struct Phantoms(#[expect(dead_code, reason = "it holds their tasks")] Runtime);

fn inventory(name: &str) -> Inventory {
    let gpu = |place| Gpu {
        uuid: format!("GPU-{name}-{place}"),
        name: "NVIDIA H100 80GB HBM3".into(),
        memory_mib: 81_559,
        healthy: true,
        ..Gpu::default()
    };
    Inventory {
        hostname: name.into(),
        version: berth_protocol::VERSION.into(),
        arch: Some(Arch::X86),
        cpus: 128,
        memory_mib: 1 << 20,
        gpus: (0..8).map(gpu).collect(),
        docker: Docker::Ready { version: "simulated".into() },
        ..Inventory::default()
    }
}

fn finished(reason: Reason, code: i32) -> Progress {
    let now = Timestamp::now();
    let message = format!("exited with code {code}");
    Progress::Finished(Outcome {
        reason,
        exit_code: Some(code),
        message,
        started_at: Some(now),
        finished_at: now,
        log_size: 0,
        has_outputs: false,
    })
}

fn answer(held: &mut BTreeMap<AttemptId, Observation>, message: Down) -> Option<Up> {
    let observation = match message {
        Down::Desired { attempt, goal: Goal::Start(job) } => held.entry(attempt).or_insert_with(|| {
            let progress = match job.spec.env.get("EXIT") {
                _ if job.spec.env.contains_key("HOLD") => Progress::Running { since: Timestamp::now() },
                code => finished(Reason::Exited, code.map_or(0, |code| code.parse().unwrap())),
            };
            Observation { attempt, run_name: job.run_name, allocation: job.allocation, progress, origin: None }
        }),
        Down::Desired { attempt, goal: Goal::Stop { .. } } => {
            let observation = held.get_mut(&attempt)?;
            observation.progress = finished(Reason::StoppedByUser, 130);
            observation
        }
        Down::Stored { attempt } => return held.remove(&attempt).map(|_| Up::Delivered { attempt }),
        _ => return None,
    };
    Some(Up::Observed { observation: observation.clone() })
}

/// Until the link ends.
async fn serve(mut link: Link<Down, Up>, inventory: &Inventory, held: &mut BTreeMap<AttemptId, Observation>) {
    let gpus = inventory.gpus.iter().map(|gpu| GpuSample {
        uuid: gpu.uuid.clone(),
        utilization: Some(90.0),
        ..GpuSample::default()
    });
    let (samples, sender) =
        (Up::Metrics { samples: HostSamples { gpus: gpus.collect(), ..HostSamples::default() } }, link.sender());
    sender.send(&Up::Report { inventory: inventory.clone(), attempts: held.values().cloned().collect() });
    let measure = async {
        loop {
            sender.send(&samples);
            tokio::time::sleep(SAMPLE_EVERY).await;
        }
    };
    let obey = async {
        while let Ok(event) = link.next().await {
            if let Event::Message(message) = event {
                answer(held, message).inspect(|reply| sender.send(reply));
            }
        }
    };
    tokio::select! { () = measure => {}, () = obey => {} }
}

/// It links again with a shim's own pauses.
async fn host(port: u16, token: JoinToken, inventory: Inventory) {
    let mut introduction =
        Introduction { credential: new_secret(), token: Some(token.secret), name: inventory.hostname.clone() };
    let (mut held, mut backoff) = (BTreeMap::new(), Backoff::of_a_network());
    loop {
        let (since, introduced) = (Instant::now(), introduction.clone());
        let dial = async {
            let socket = TcpStream::connect(("127.0.0.1", port)).await.ok()?;
            socket.set_nodelay(true).ok()?;
            Link::apply(berth_link::tls::connect(socket, "localhost", token.trust).await.ok()?, introduced).await.ok()
        };
        if let Ok(Some(link)) = tokio::time::timeout(HANDSHAKE_LIMIT, dial).await {
            introduction.token = None;
            serve(link, &inventory, &mut held).await;
        }
        tokio::time::sleep(backoff.next(since.elapsed())).await;
    }
}

impl Phantoms {
    /// They are named `FLEET-0` and so on, and are ready when it returns.
    pub fn join(berth: &Berth, fleet: &str, count: usize) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let token = berth.ok(&["fleet", "token", fleet]);
        let port = berth.json(&["server", "status"])["join_url"]
            .as_str()
            .unwrap()
            .rsplit(':')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        let mut expected = ready_hosts(berth);
        // The coordinator limits how many may be joining at once.
        for batch in (0..count).collect::<Vec<_>>().chunks(256) {
            for number in batch {
                runtime.spawn(host(port, token.trim().parse().unwrap(), inventory(&format!("{fleet}-{number}"))));
            }
            expected += batch.len() as u64;
            until("the simulated hosts are ready", || ready_hosts(berth) == expected);
        }
        Self(runtime)
    }
}

pub fn ready_hosts(berth: &Berth) -> u64 {
    berth.cluster("census", &berth.token())["ready_hosts"].as_u64().unwrap()
}
