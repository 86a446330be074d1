//! Test hosts: containers with systemd, sshd and their own Docker, on a network that leads nowhere else.

use std::{
    fs,
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

use serde_json::{Value, json};

use super::{
    Berth,
    docker::busybox,
    process::{Finished, Running, tool, until},
};

/// `tests/hosts/make-image` makes it.
const IMAGE: &str = "berth-test-host";
pub const SUDO_PASSWORD: &str = "it's a $ecret";

/// `ops` has sudo, `ann` has it with a password, and `bob` has none.
const ACCOUNTS: &str = r#"
    for user in ops ann bob; do
        useradd -m -s /bin/bash -p '*' $user
        install -D -o $user -m 600 /shared/key.pub /home/$user/.ssh/authorized_keys
        chown $user /home/$user/.ssh
    done
    echo "ann:$0" | chpasswd; usermod -aG docker bob
    printf 'ops ALL=(ALL) NOPASSWD: ALL\nann ALL=(ALL) ALL\n' >/etc/sudoers.d/test
    docker load -q -i /shared/busybox.tar
"#;

pub struct Lab {
    /// Its `$OUT` is on every host too.
    pub berth: Berth,
    pub network: Network,
    /// This machine's address, as the hosts reach it.
    pub gateway: String,
}

pub struct Network(pub String);

/// Must be dropped before its lab.
pub struct Host {
    pub id: String,
    pub ip: String,
}

impl Lab {
    pub fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let network = Network(format!("berth-test-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed)));
        tool("docker", &["network", "create", "--internal", &network.0]);
        let gateway = tool("docker", &["network", "inspect", "-f", "{{(index .IPAM.Config 0).Gateway}}", &network.0]);
        let berth = Berth::with_settings(&format!("local_host: false\njoin_address: {gateway}"));
        let lab = Self { berth, network, gateway: gateway.trim().into() };
        let out = lab.berth.out.display();
        tool("ssh-keygen", &["-q", "-t", "ed25519", "-N", "", "-f", &format!("{out}/key")]);
        tool("docker", &["save", "-o", &format!("{out}/busybox.tar"), busybox()]);
        lab.configure_ssh("");
        lab
    }

    /// Writes the user's `~/.ssh/config`.
    pub fn configure_ssh(&self, first: &str) {
        let (folder, out) = (self.berth.scratch.path().join(".ssh"), self.berth.out.display());
        fs::create_dir_all(&folder).unwrap();
        fs::write(
            folder.join("config"),
            format!("{first}\nHost *\nUser ops\nIdentityFile {out}/key\nUserKnownHostsFile {out}/known_hosts\n"),
        )
        .unwrap();
    }

    pub fn hosts<const N: usize>(&self) -> [Host; N] {
        let out = self.berth.out.display();
        let flags = "run -d -t --cap-add SYS_ADMIN --cap-add NET_ADMIN --security-opt seccomp=unconfined --security-opt apparmor=unconfined \
            --cgroupns=private --stop-signal SIGRTMIN+3 --tmpfs /run:exec --tmpfs /run/lock -v /var/lib/docker --device-cgroup-rule";
        let more = ["b 7:* rwm", "--network", &self.network.0, "-v", &format!("{out}:/shared"), IMAGE];
        let ids = [(); N]
            .map(|()| tool("docker", &flags.split_whitespace().chain(more).collect::<Vec<_>>()).trim().to_owned());
        ids.map(|id| {
            let ip =
                tool("docker", &["inspect", "-f", "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}", &id])
                    .trim()
                    .into();
            let host = Host { id, ip };
            host.await_boot();
            tool("docker", &["exec", &host.id, "sh", "-ec", ACCOUNTS, SUDO_PASSWORD]);
            host
        })
    }

    /// Writes `fleet.yml`, with the keys of `more`.
    pub fn fleet_file(&self, hosts: Value, more: Value) -> &'static str {
        let mut fleet = json!({"type": "fleet", "name": "lab", "ssh_config": {"hosts": hosts}});
        more.as_object().unwrap().iter().for_each(|(key, value)| fleet[key] = value.clone());
        fs::write(self.berth.out.join("fleet.yml"), fleet.to_string()).unwrap();
        "fleet.yml"
    }

    pub fn apply(&self, hosts: Value, more: Value) -> Finished {
        self.berth.run(&["apply", "-y", "-f", self.fleet_file(hosts, more)])
    }

    /// The keys that put a task's `$OUT` where these hosts have it.
    pub fn task(&self, runtime: super::Runtime, mut more: Value) -> Value {
        more["env"] = json!({"OUT": "/shared"});
        if runtime == super::Runtime::Docker {
            more["volumes"] = json!(["/shared:/shared"]);
        }
        more
    }
}

impl Host {
    pub fn try_run(&self, script: &str) -> Finished {
        let mut command = Command::new("docker");
        command.args(["exec", &self.id, "sh", "-ec", script]);
        Running::start(command).finish()
    }

    /// As root.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.try_run(script).exits(0).text()
    }

    pub fn await_boot(&self) {
        until("the host is up", || {
            self.try_run("systemctl -q is-active multi-user.target && systemctl -q is-active docker").code == Some(0)
        });
    }

    /// Drops every packet, with no word to either end.
    pub fn partition(&self) {
        self.run("nft 'add table inet cut; add chain inet cut in { type filter hook input priority -1; }; add rule inet cut in iifname eth0 drop'");
        self.run("nft 'add chain inet cut out { type filter hook output priority -1; }; add rule inet cut out oifname eth0 drop'");
    }

    pub fn heal(&self) {
        self.run("nft delete table inet cut");
    }

    /// As a power cut does.
    pub fn reboot(&self) {
        tool("docker", &["restart", "-t", "0", &self.id]);
        self.await_boot();
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.try_run("journalctl --no-pager -n 25 -o cat -u berth-shim -u berth-server").text());
        }
        let _ = Command::new("docker").args(["rm", "-fv", &self.id]).output();
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let _ = Command::new("docker").args(["network", "rm", &self.0]).output();
    }
}
