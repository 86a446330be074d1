//! What takes root to set up: a disk that fills, and cgroups for host jobs.

use std::fs;

use serde_json::json;

use crate::{
    HOLD, ending,
    support::{
        Berth, Daemon,
        Runtime::Host,
        disk::SmallDisk,
        process::{find, until},
    },
};

#[test]
fn a_host_that_is_short_of_disk_takes_no_work_until_there_is_room() {
    let berth = Berth::new();
    let disk = SmallDisk::under(&berth, "64m");
    berth.ok(&["ps"]);
    let space = berth_protocol::disk::space(fs::File::open(&berth.home).unwrap()).unwrap();
    // Under a twentieth is left, which is enough for the coordinator.
    fs::write(berth.home.join("filler"), vec![1; (space.free - space.total / 24).try_into().unwrap()]).unwrap();
    until("the host is blocked", || berth.json(&["fleet"])[0]["status"] == "blocked");
    berth.run(&["run", "-d", "-n", "a", "true"]).exits(0).says("waiting for a blocked host");
    let why = berth.ok(&["why", "a"]);
    assert!(why.contains("has less than 3"), "{why}");
    disk.free();
    berth.ok(&["wait", "a"]);
}

#[test]
fn a_full_disk_refuses_new_runs_and_loses_none_that_was_accepted() {
    let berth = Berth::new();
    let (disk, mark) = (SmallDisk::under(&berth, "64m"), format!(": {};", berth.out.display()));
    let whole_host = json!({"resources": {"cpu": berth.json(&["fleet"])[0]["cpus"]}});
    berth.submit(Host, "running", &format!("{mark} echo before; {HOLD}; seq 100000; exit 6"), whole_host);
    berth.submit(Host, "queued", "echo later", json!({}));
    until("its first line is stored", || berth.ok(&["logs", "running"]) == "before\n");
    disk.fill();

    berth
        .run(&["run", "-n", "refused", "true"])
        .exits(125)
        .says("disk is full")
        .says("runs that were accepted are safe");
    berth.touch("go");
    until("the job has ended", || find(&mark).is_empty());
    until("the coordinator says that it is unwell", || berth.http("GET", "/healthz", "", "").0 == 503);
    berth.kill(Daemon::Shim);
    assert_eq!(berth.json(&["ps"]).as_array().unwrap().len(), 2);

    disk.free();
    berth.run(&["wait", "running"]).exits(6);
    assert!(berth.run(&["logs", "running"]).exits(0).says("the host's disk was full").text().starts_with("before\n"));
    berth.ok(&["wait", "queued"]);
    assert_eq!(berth.ok(&["logs", "queued"]), "later\n");
    berth.run(&["get", "refused"]).exits(2);
    until("the coordinator is well", || berth.http("GET", "/healthz", "", "").0 == 200);
}

#[test]
fn output_cannot_fill_the_disk_or_cost_the_job_its_result() {
    let berth = Berth::new();
    let _disk = SmallDisk::under(&berth, "64m");
    berth.submit(Host, "flood", "head -c 300000000 /dev/zero; exit 3", json!({"tty": false}));
    berth.run(&["wait", "flood"]).exits(3);
    assert_eq!(berth.ok(&["run", "echo", "next"]), "next\n");
    berth.run(&["logs", "flood"]).exits(0).says("the host's disk was full");
    berth.ok(&["delete", "-y", "flood"]);
}

#[test]
fn limits_are_enforced_on_host_jobs() {
    let berth = Berth::new();
    assert_eq!(berth.json(&["fleet"])[0]["host_limits"], true);
    berth.run(&["run", "-n", "a", "--memory", "64MB", "tail", "/dev/zero"]).exits(137).says("its limit is 64MB");
    assert_eq!(ending(&berth.get("a")), json!(["failed", "out_of_memory", 137, 1]));
    let cgroups = "find /sys/fs/cgroup/ -name berth-$BERTH_ATTEMPT_ID 2>/dev/null";
    let script = format!(
        "for at in $({cgroups}); do echo $at >>cgroups; cat $at/cpu.max $at/cpu.cfs_quota_us 2>/dev/null; done; true"
    );
    assert!(berth.ok(&["run", "--cpu", "0.5", "sh", "-c", &script]).starts_with("50000"));
    berth.await_all_released(Host);
    assert!(berth.read("cgroups").lines().all(|cgroup| !fs::exists(cgroup).unwrap()));
}
