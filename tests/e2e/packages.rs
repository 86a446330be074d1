//! What `packaging/build` makes, on clean test hosts. It builds the release profile, unless `BERTH_PROFILE` is `dev`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
    time::Duration,
};

use serde_json::json;

use crate::{
    COUNT, ending,
    support::{
        Runtime,
        docker::{DEBIAN, busybox},
        lab::{self, Lab},
        process::{Running, builder, tool, until},
    },
};

/// Copies the release to `/shared/dist` of the lab's hosts, and gives its unpacked folder.
fn release(lab: &Lab) -> PathBuf {
    static DIST: OnceLock<PathBuf> = OnceLock::new();
    let dist = DIST.get_or_init(|| {
        Running::start(builder(concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/build")))
            .finish_within(Duration::from_secs(1800))
            .exits(0);
        Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("dist")
    });
    tool("cp", &["-r", dist.to_str().unwrap(), lab.berth.out.to_str().unwrap()]);
    fs::read_dir(dist).unwrap().flatten().map(|entry| entry.path()).find(|path| path.is_dir()).unwrap()
}

struct LoopDevice(String);

impl Drop for LoopDevice {
    fn drop(&mut self) {
        let _ = Command::new("losetup").args(["-d", &self.0]).output();
    }
}

#[test]
fn the_deb_joins_and_its_unit_confines_host_jobs_and_spares_both_runtimes() {
    let lab = Lab::new();
    release(&lab);
    let ([host], berth) = (lab.hosts(), &lab.berth);
    let issued = berth.json(&["fleet", "token", "gpus"]);
    let settings = format!(
        "BERTH_JOIN_URL={}\nBERTH_JOIN_TOKEN={}\nBERTH_ALLOW_HOST_JOBS=true\nBERTH_HOST_NAME=a\n",
        issued["join_url"], issued["token"]
    );
    fs::write(berth.out.join("shim.env"), settings).unwrap();
    host.run("cd /shared/dist; sha256sum -c SHA256SUMS; dpkg -i *.deb; cat ../shim.env >>/etc/berth/shim.env; systemctl enable --now berth-shim");
    berth.await_host("a", "ready");
    assert_eq!(host.run("systemd-analyze verify berth-shim.service berth-server.service 2>&1 | grep berth- | grep -v modprobe || true"), "");

    let on_host = |script: &str, more| berth.attach(Runtime::Host, "job", script, more).finish();
    assert_eq!(
        on_host("id -un; id -Gn; env | grep -c -e JOIN -e INVOCATION; touch here $BERTH_OUTPUT_DIR/x", json!({}))
            .exits(0)
            .text(),
        "berth-job\nberth-job\n0\n"
    );
    berth.ok(&["cp", "job:x", "."]);
    host.run("test -s /var/lib/berth-shim/credential");
    for forbidden in [
        "cat /var/lib/berth-shim/credential",
        "cat /etc/berth/shim.env",
        "ls /var/lib/berth-shim/attempts",
        "cat ../journal",
        "docker ps",
    ] {
        assert!(
            on_host(&format!("! {forbidden}"), json!({})).exits(0).text().contains("ermission denied"),
            "{forbidden}"
        );
    }
    on_host("tail /dev/zero", json!({"resources": {"memory": "64MB"}})).exits(137).says("its limit is 64MB");

    let disk = berth.out.join("disk");
    fs::File::create(&disk).unwrap().set_len(64 << 20).unwrap();
    let device = LoopDevice(tool("losetup", &["--find", "--show", disk.to_str().unwrap()]).trim().into());
    host.run(&format!("mknod /dev/data b 7 {}", device.0.trim_start_matches("/dev/loop")));
    berth.ok(&["volume", "create", "data", "--device", "/dev/data"]);
    berth.ok(&["run", "--image", busybox(), "-v", "data:/data", "sh", "-c", "echo kept >/data/file"]);
    until("it is unmounted", || !host.run("cat /proc/mounts").contains("/dev/data"));
    assert_eq!(tool("debugfs", &["-R", "cat /file", &device.0]), "kept\n");

    let names = [(Runtime::Docker, "one"), (Runtime::Host, "two")].map(|(runtime, name)| {
        berth.submit(runtime, name, COUNT, lab.task(runtime, json!({})));
        berth.await_file(name);
        name
    });
    host.run("systemctl stop berth-shim; systemctl start berth-shim; dpkg -i /shared/dist/*.deb; systemctl kill -s KILL berth-shim");
    berth.touch("go");
    for name in names {
        berth.ok(&["wait", name]);
        assert_eq!(
            (ending(&berth.get(name)), berth.ok(&["logs", name])),
            (json!(["succeeded", "exited", 0, 1]), berth.read(name))
        );
    }
}

#[test]
fn the_tarball_gives_a_coordinator_under_its_unit_that_reaches_hosts_by_ssh() {
    let mut lab = Lab::new();
    release(&lab);
    let [server, worker] = lab.hosts();
    server.run("tar -C /tmp -xf /shared/dist/*.tar.gz; /tmp/berth-*/install.sh; echo address: 0.0.0.0 >>/var/lib/berth/server.yml; systemctl enable --now berth-server");
    lab.berth.set("BERTH_SERVER", format!("http://{}:3000", server.ip));
    lab.berth.set("BERTH_TOKEN", server.run("cat /var/lib/berth/token"));
    lab.apply(json!([{"hostname": worker.ip, "proxy_jump": {"hostname": server.ip}}]), json!({})).exits(0);

    let attached = lab.berth.attach(Runtime::Docker, "a", COUNT, lab.task(Runtime::Docker, json!({})));
    lab.berth.await_file("a");
    let pings = || server.run("systemctl show -p WatchdogTimestampMonotonic berth-server");
    let before = pings();
    server.run("systemctl restart berth-server");
    assert_ne!(pings(), before);
    lab.berth.touch("go");
    assert_eq!(attached.finish().exits(0).text(), lab.berth.read("a"));

    server
        .try_run("BERTH_HOME=/var/lib/berth /usr/local/bin/berth server stop")
        .exits(2)
        .says("systemctl stop berth-server");
    // As docs/install.md has it.
    server.run(
        r#"as_berth() { sudo -u berth env BERTH_HOME=/var/lib/berth berth "$@"; }
        as_berth server backup /var/lib/berth/berth.tar --with-keys
        systemctl stop berth-server
        as_berth server restore /var/lib/berth/berth.tar --force
        systemctl start berth-server"#,
    );
    assert_eq!(lab.berth.ok(&["logs", "a"]), lab.berth.read("a"));
}

/// On the jobs' small Debian, since no base image can be pulled.
#[test]
fn the_dockerfile_gives_a_coordinator() {
    let lab = Lab::new();
    let (folder, name) = (release(&lab), &lab.network.0);
    let (base, unstarted) = (format!("{name}-base"), tool("docker", &["create", DEBIAN, "true"]));
    tool("docker", &["commit", "-c", "USER root", "-c", "ENV PATH=/usr/sbin:/usr/bin", unstarted.trim(), &base]);
    tool("docker", &["rm", unstarted.trim()]);
    let build = ["DOCKER_BUILDKIT=0", "docker", "build", "-q", "-t", name, "--build-arg", &format!("BASE={base}")];
    tool("env", &[&build[..], &[folder.to_str().unwrap()]].concat());
    let container =
        lab::Host { id: tool("docker", &["run", "-d", "--network", name, name]).trim().into(), ip: String::new() };
    until("it listens", || container.try_run("test -e $BERTH_HOME/token").code == Some(0));
    assert!(container.run("/usr/local/bin/berth fleet token gpus").starts_with("berth1."));
    drop(container);
    tool("docker", &["rmi", name, &base]);
}
