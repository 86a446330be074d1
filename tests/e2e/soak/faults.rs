//! What the soak breaks. The coordinator and each host have faults of their own, at the same time.

use std::{
    ops::Range,
    thread::sleep,
    time::{Duration, Instant},
};

use berth_protocol::time::Timestamp;
use fastrand::Rng;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{
    Berth,
    disk::SmallDisk,
    lab::{Host, Lab},
    process::{kill, signal, until},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill,
    Freeze,
    FullDisk,
    RestartDocker,
    FreezeDocker,
    Cut,
    Delay,
    Gpu,
}

const FAULTS: [Fault; 8] = {
    use Fault::*;
    [Kill, Freeze, FullDisk, RestartDocker, FreezeDocker, Cut, Delay, Gpu]
};
/// The fewest that each host gets, and the coordinator, which has only the first so many. So no round lacks a kind.
const TURNS: usize = 3;

#[derive(Debug)]
pub struct Blow {
    /// None for the coordinator.
    pub host: Option<String>,
    pub fault: Fault,
    pub during: Range<Timestamp>,
}

fn strike_coordinator(berth: &Berth, disk: &SmallDisk, fault: Fault, length: Duration) {
    let pid = berth.pid(crate::support::Daemon::Coordinator);
    match fault {
        // The next command starts it again.
        Fault::Kill => kill(pid),
        Fault::Freeze => {
            signal(pid, Signal::SIGSTOP);
            sleep(length);
            signal(pid, Signal::SIGCONT);
        }
        _ => {
            disk.fill();
            sleep(length);
            disk.free();
        }
    }
}

fn strike_host(berth: &Berth, host: &Host, fault: Fault, length: Duration) {
    let around = |harm: &str, mend: &str| {
        host.run(harm);
        sleep(length);
        host.run(mend);
    };
    let send = |signal: &str, unit: &str| format!("systemctl kill --kill-who=main -s {signal} {unit}");
    match fault {
        Fault::Kill => around(&send("KILL", "berth-shim"), "systemctl start berth-shim"),
        Fault::Freeze => around(&send("STOP", "berth-shim"), &send("CONT", "berth-shim")),
        Fault::FreezeDocker => around(&send("STOP", "docker"), &send("CONT", "docker")),
        Fault::RestartDocker => drop(host.run("systemctl reset-failed docker; systemctl restart docker")),
        Fault::FullDisk => around("! cat /dev/zero >/var/lib/berth-shim/filler", "rm /var/lib/berth-shim/filler"),
        // Packets queue for up to 3 s. netem is not in every kernel.
        Fault::Delay => {
            around("tc qdisc add dev eth0 root tbf rate 8kbit burst 2k latency 3s", "tc qdisc del dev eth0 root");
        }
        Fault::Cut => {
            host.partition();
            sleep(length);
            host.heal();
        }
        Fault::Gpu => {
            // The coordinator may be frozen for longer than a command waits.
            let card = || {
                let hosts: Vec<Value> =
                    serde_json::from_slice(&berth.run(&["fleet", "--json"]).stdout).unwrap_or_default();
                hosts
                    .iter()
                    .find(|view| view["name"] == host.ip)
                    .map(|view| view["gpus"][0].clone())
                    .unwrap_or_default()
            };
            let is_healthy = || card()["healthy"] == true;
            host.run("echo 79 >/run/nvml/draft; mv /run/nvml/draft /run/nvml/0.xid");
            until("the card is quarantined", || card()["problem"].to_string().contains("Xid 79"));
            sleep(length);
            until("it is cleared", || berth.run(&["fleet", "clear", &host.ip]).code == Some(0) && is_healthy());
        }
    }
}

fn lane(
    host: Option<&Host>,
    deck: impl Iterator<Item = Fault>,
    mut random: Rng,
    length: Duration,
    strike: impl Fn(Fault, Duration),
) -> Vec<Blow> {
    let (since, mut blows) = (Instant::now(), Vec::new());
    for (_, fault) in deck.enumerate().take_while(|(turn, _)| *turn < TURNS || since.elapsed() < length) {
        // A restart would hide a leak of descriptors or memory.
        if fault == Fault::Kill && blows.len() >= TURNS && since.elapsed() > length / 2 {
            continue;
        }
        sleep(Duration::from_millis(random.u64(1000..10_000)));
        // Now and then for longer than a link bears silence.
        let lasts = Duration::from_millis(if random.u8(..6) == 0 { 25_000 } else { random.u64(..8000) });
        let (host, start) = (host.map(|host| host.ip.clone()), Timestamp::now());
        println!("{start} {fault:?} on {} for {lasts:?}", host.as_deref().unwrap_or("the coordinator"));
        strike(fault, lasts);
        blows.push(Blow { host, fault, during: start..Timestamp::now() });
    }
    blows
}

/// All is mended when it returns.
pub fn inflict(lab: &Lab, hosts: &[Host; 3], disk: &SmallDisk, random: &mut Rng, length: Duration) -> Vec<Blow> {
    let (berth, mut deck) = (&lab.berth, FAULTS);
    random.shuffle(&mut deck);
    std::thread::scope(|scope| {
        let lanes = [0, 1, 2].map(|number| {
            let (host, deck, random) = (&hosts[number], deck.into_iter().cycle().skip(number * TURNS), random.fork());
            scope.spawn(move || {
                lane(Some(host), deck, random, length, |fault, lasts| strike_host(berth, host, fault, lasts))
            })
        });
        let deck = FAULTS.into_iter().take(TURNS).cycle();
        let own = lane(None, deck, random.fork(), length, |fault, lasts| strike_coordinator(berth, disk, fault, lasts));
        lanes.into_iter().flat_map(|lane| lane.join().unwrap()).chain(own).collect()
    })
}
