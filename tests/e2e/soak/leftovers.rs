//! What the daemons and the hosts hold while nothing runs.

use std::process::Command;

use serde_json::json;

use crate::support::{
    Daemon,
    lab::{Host, Lab},
    process::{PATIENCE, Running, until, within},
};

/// For caches and the allocator's spare room.
const MEMORY_SLACK_KIB: u64 = 24 << 10;

const TRACES_OF_JOBS: &str = "docker ps -a --format '{{.Names}} {{.Status}}'; ls /var/lib/berth-shim/attempts
    pgrep -a berth-runner || true; pgrep -au berth-job || true; systemctl list-units --plain --no-legend 'berth*.scope'
    grep -e /var/lib/berth-shim/ -e /var/lib/docker/.*/ -e /run/docker/netns/[0-9a-f]*\\\\s /proc/mounts || true";

/// Of the process `$pid`. The store's readers are a pool with a limit, and a probe's pipes come and go.
/// In a test host, `ls` may list a descriptor and not be allowed to read where it leads.
const OF_A_DAEMON: &str = "awk '/^RssAnon/ {print $2}' /proc/$pid/status; pgrep -cP $pid || true
    ls -l /proc/$pid/fd 2>/dev/null | grep ^l | grep -v berth.db";

#[derive(Debug)]
struct Process {
    name: String,
    memory_kib: u64,
    children: u64,
    descriptors: Vec<String>,
}

impl Process {
    /// The least of several looks, since some descriptors are open for a moment.
    fn read(name: &str, look: impl Fn() -> String) -> Self {
        let text = (0..5).map(|_| look()).min_by_key(|text| text.lines().count()).unwrap();
        let mut lines = text.lines();
        let [memory_kib, children] = [(); 2].map(|()| lines.next().unwrap().parse().unwrap());
        let descriptors: Vec<String> = lines.map(Into::into).collect();
        assert!(descriptors.len() > 3, "{name} has sockets as well as its standard streams: {text}");
        Self { name: name.into(), memory_kib, children, descriptors }
    }
}

pub struct Holdings(Vec<Process>);

impl Holdings {
    /// Fails if anything of a job stays.
    pub fn at_rest(lab: &Lab, hosts: &[Host]) -> Self {
        for host in hosts {
            let nothing = json!({"cpu_millis": 0, "memory_mib": 0, "gpus": []});
            lab.berth.await_host(&host.ip, "ready");
            until("nothing is reserved", || lab.berth.host(&host.ip)["reserved"] == nothing);
            within(PATIENCE, || host.run(TRACES_OF_JOBS).is_empty());
            assert_eq!(host.run(TRACES_OF_JOBS), "", "on {}", host.ip);
        }
        let coordinator = Process::read("the coordinator", || {
            let mut shell = Command::new("sh");
            shell.args(["-c", OF_A_DAEMON]).env("pid", lab.berth.pid(Daemon::Coordinator).to_string());
            Running::start(shell).finish().text()
        });
        let script = format!("pid=$(systemctl show --value -p MainPID berth-shim); {OF_A_DAEMON}");
        Self(hosts.iter().map(|host| Process::read(&host.ip, || host.run(&script))).chain([coordinator]).collect())
    }

    pub fn check_against(&self, later: &Self) {
        for (before, after) in self.0.iter().zip(&later.0) {
            let [memory, descriptors] =
                [[before, after].map(|it| it.memory_kib), [before, after].map(|it| it.descriptors.len() as u64)];
            println!("{}, before and after: {memory:?} KiB, {descriptors:?} descriptors", before.name);
            assert!(
                descriptors[1] <= descriptors[0]
                    && after.children <= before.children
                    && memory[1] <= memory[0] + MEMORY_SLACK_KIB,
                "{before:#?}\n{after:#?}"
            );
        }
    }
}
