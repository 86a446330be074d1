//! Berth beside Nomad and Slurm, each on loopback with its default scheduling and its state in a scratch folder.

use std::{
    fs,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use serde_json::json;

use crate::{
    START_SAMPLES, check, compare_resting, cpus,
    support::{
        Berth,
        docker::busybox,
        free_port,
        process::{Running, signal, tool, until},
    },
};

/// Nomad asks a registry for an image whose tag is `latest`, even if it is there.
const NOMADS_IMAGE: &str = "berth-test-busybox:local";
const ITEMS: usize = 2000;
/// Slurm would need a quarter of an hour for all of them.
const SLURM_WINDOW: Duration = Duration::from_secs(60);

/// Ends as its users would end it, so that it cleans up.
struct Daemon(Running);

impl Daemon {
    fn start(words: &[&str], variables: &[(&str, &Path)]) -> Self {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).envs(variables.iter().copied());
        Self(Running::start(command))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        signal(self.0.pid(), nix::sys::signal::Signal::SIGINT);
        until("it has ended", || self.0.has_ended());
    }
}

/// Both peers clean up for a moment after a job has ended, which must count against neither side.
fn rest() {
    std::thread::sleep(Duration::from_millis(1200));
}

fn is_missing(program: &str) -> bool {
    let is_missing = Command::new(program).arg("--version").output().is_err();
    if is_missing {
        println!("| SKIPPED: `{program}` is not on the PATH | | | | |");
    }
    is_missing
}

fn nomad_settings(folder: &Path, [http, rpc, serf]: [u16; 3]) -> String {
    let advertised = json!({"http": "127.0.0.1", "rpc": "127.0.0.1", "serf": "127.0.0.1"});
    // Those fingerprints would ask the clouds' metadata addresses.
    let options = json!({"fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"});
    json!({
        "data_dir": folder, "bind_addr": "127.0.0.1", "advertise": advertised, "ports": {"http": http, "rpc": rpc, "serf": serf},
        "disable_update_check": true, "log_level": "WARN",
        "consul": {"auto_advertise": false, "server_auto_join": false, "client_auto_join": false},
        "client": {"network_interface": "lo", "options": options},
        "plugin": [{"docker": [{"config": [{"infra_image": NOMADS_IMAGE, "gc": [{"image": false}]}]}]}],
    })
    .to_string()
}

/// Nomad is spared a command's start-up and its log: it is called and waited for through its API. `-dev` writes no state to disk.
pub fn nomad(berth: &Berth) {
    if is_missing("nomad") {
        return;
    }
    let (ports, settings) = ([(); 3].map(|()| free_port()), berth.out.join("nomad.json"));
    fs::write(&settings, nomad_settings(&berth.out.join("nomad"), ports)).unwrap();
    tool("docker", &["tag", busybox(), NOMADS_IMAGE]);
    let _agent = Daemon::start(&["nomad", "agent", "-dev", "-config", settings.to_str().unwrap()], &[]);
    let call = |method, path: &str, body: &str| {
        let (status, answer) =
            crate::support::http(&format!("127.0.0.1:{}", ports[0]), method, path, "", body.as_bytes());
        if status == 200 { serde_json::from_slice(&answer).unwrap() } else { json!(null) }
    };
    until("Nomad is ready", || call("GET", "/v1/nodes", "")[0]["Drivers"]["docker"]["Healthy"] == true);
    let run = |network: &str| {
        let (id, never) =
            (format!("job-{}", fastrand::u64(..)), json!({"Attempts": 0, "Unlimited": false, "Mode": "fail"}));
        let config = json!({"image": NOMADS_IMAGE, "command": "echo", "args": ["hi"], "network_mode": network});
        let task = json!({"Name": "task", "Driver": "docker", "Config": config, "Resources": {"CPU": 20, "MemoryMB": 32}, "LogConfig": {"MaxFiles": 1}});
        let group = json!({"Name": "group", "RestartPolicy": never, "ReschedulePolicy": never, "Tasks": [task], "EphemeralDisk": {"SizeMB": 20}});
        call("POST", "/v1/jobs", &json!({"Job": {"ID": id, "Type": "batch", "TaskGroups": [group]}}).to_string());
        let mut index = 0;
        until("its job has ended", || {
            let seen = &call("GET", &format!("/v1/job/{id}/allocations?index={index}&wait=5s"), "")[0];
            index = seen["ModifyIndex"].as_u64().unwrap_or(index);
            assert_ne!(seen["ClientStatus"], "failed", "{}", seen["TaskStates"]["task"]["Events"]);
            seen["ClientStatus"] == "complete"
        });
    };
    for (network, place) in [("bridge", "each on a bridge"), ("host", "both on the host's network")] {
        let ours =
            || check(berth.command(&["run", "--image", busybox(), "--network", network, "echo", "hi"]), b"hi\n", 1);
        compare_resting(
            berth,
            &format!("One container job; Nomad, {place}"),
            "at most 0.5",
            START_SAMPLES,
            [&ours, &|| run(network), &rest],
        );
    }
}

fn slurm_settings(folder: &str) -> String {
    let ([controller, node], cpus) = ([(); 2].map(|()| free_port()), cpus());
    format!(
        "ClusterName=bench\nSlurmctldHost=localhost\nSlurmctldPort={controller}\nSlurmdPort={node}\nSlurmUser=root
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny\nAuthInfo=socket={folder}/munge
StateSaveLocation={folder}\nSlurmdSpoolDir={folder}\nSlurmctldPidFile={folder}/controller.pid\nSlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc\nSelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\nMaxArraySize={ITEMS}\nMailProg=/bin/true
NodeName=localhost CPUs={cpus}\nPartitionName=all Nodes=ALL Default=YES\n"
    )
}

pub fn slurm(berth: &Berth) {
    if is_missing("slurmctld") {
        return;
    }
    // The path of a socket must be short.
    let scratch = tempfile::tempdir().unwrap();
    let (folder, settings) = (scratch.path().to_str().unwrap(), scratch.path().join("slurm.conf"));
    fs::write(&settings, slurm_settings(folder)).unwrap();
    tool("mungekey", &["--keyfile", &format!("{folder}/key")]);
    let files = ["socket=munge", "key-file=key", "pid-file=munge.pid", "seed-file=seed"]
        .map(|it| format!("--{}", it.replace('=', &format!("={folder}/"))));
    let _munge = Daemon::start(
        &[&["munged", "--foreground", "--force"][..], &files.each_ref().map(String::as_str)].concat(),
        &[],
    );
    until("munge listens", || scratch.path().join("munge").exists());
    // They listen on the address of the machine's name.
    let daemon = |program| {
        Daemon::start(
            &["unshare", "--uts", "sh", "-c", "hostname localhost; exec $0 -D", program],
            &[("SLURM_CONF", &settings)],
        )
    };
    let _daemons = ["slurmd", "slurmctld"].map(daemon);
    let command = |words: &[&str]| {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).env("SLURM_CONF", &settings).current_dir(folder);
        command
    };
    until("Slurm is ready", || command(&["sinfo", "-ho", "%t"]).output().unwrap().stdout == b"idle\n");
    let srun = || check(command(&["srun", "--quiet", "true"]), b"", 0);
    let ours = || check(berth.command(&["run", "true"]), b"", 0);

    compare_resting(berth, "One host job; `srun true`", "at most 0.3", START_SAMPLES, [&ours, &srun, &rest]);

    let (script, done) =
        ("echo >>done", |folder: &Path| fs::metadata(folder.join("done")).map_or(0, |file| file.len()));
    let since = Instant::now();
    berth.ok(&["run", "-d", "-n", "array", "--array", &ITEMS.to_string(), "sh", "-c", script]);
    berth.spawn(&["wait", "array"]).finish_within(Duration::from_secs(600)).exits(0);
    let ours = ITEMS as f64 / since.elapsed().as_secs_f64();
    assert_eq!(done(&berth.out), ITEMS as u64);
    until("Berth is at rest", || berth.is_idle());
    let items = format!("0-{}", ITEMS - 1);
    check(command(&["sbatch", "--quiet", "--array", &items, "--wrap", script]), b"", 0);
    std::thread::sleep(SLURM_WINDOW);
    let theirs = done(scratch.path()) as f64 / SLURM_WINDOW.as_secs_f64();
    check(command(&["scancel", "--user", "root"]), b"", 0);
    until("Slurm is at rest", || command(&["squeue", "-h"]).output().unwrap().stdout.is_empty());
    println!(
        "| An array of 2,000 host jobs on {} slots; Slurm | {ours:.1} a second | {theirs:.2} a second | {:.0} | at least 30 |",
        cpus(),
        ours / theirs
    );
}
