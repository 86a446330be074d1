//! Scheduling decisions, on clusters described in a line or two.

use std::sync::Arc;

use berth_protocol::{
    account::{AccountKind, AccountSpec},
    api::Status,
    attempt::{Goal, Observation, Outcome, Progress, Reason},
    host::{Docker, Gpu, Inventory},
    id::{AttemptId, HostId, RunId},
    message::{Down, Up},
    resources::{Allocation, Arch, Vendor},
    time::Timestamp,
};
use serde_json::{Value, json};

use crate::{Cluster, Fleet, HostRecord, NewRun, Refusal, Run, Settings, host::Contact};

mod access;
mod contention;
mod families;
mod fleets;
mod gangs;
mod placement;
mod policy;
mod renting;
mod restores;
mod services;

pub const SETTINGS: Settings =
    Settings { log_limit: 1 << 20, max_unfinished_runs: 10_000, keep_unsent: std::time::Duration::from_secs(86_400) };

pub fn inventory(host: u128, cpus: u32, gpus: usize) -> Inventory {
    let gpu = |index| Gpu {
        uuid: format!("GPU-{host}-{index}"),
        vendor: Vendor::Nvidia,
        name: "NVIDIA H100 80GB HBM3".into(),
        memory_mib: 81_559,
        compute_capability: Some((9, 0)),
        healthy: true,
        ..Gpu::default()
    };
    Inventory {
        hostname: format!("host-{host}"),
        version: "1".into(),
        addresses: vec![format!("10.0.0.{host}/24").parse().unwrap()],
        host_jobs: true,
        arch: Some(Arch::X86),
        cpus,
        memory_mib: 64 * 1024,
        gpus: (0..gpus).map(gpu).collect(),
        docker: Docker::Ready { version: "28".into() },
        host_limits: true,
        ..Inventory::default()
    }
}

/// With an id that a test can name.
pub fn add_host(cluster: &mut Cluster, host: u128, fleet: &str) {
    if !cluster.has_host(HostId(host)) {
        cluster.keep_fleet(cluster.fleets.get(fleet).cloned().unwrap_or_else(|| Fleet::named(fleet, Timestamp(0))));
        cluster.allow_everything(fleet);
        cluster.insert_host(HostRecord::new(HostId(host), format!("host-{host}"), fleet), Contact::Lost);
    }
}

/// The key `owner`, as `PROJECT/USER`, is taken out of the spec. Ids are spread, to leave room for those of items.
pub fn new_run(id: u128, spec: Value) -> NewRun {
    let (project, user) = spec["owner"].as_str().and_then(|owner| owner.split_once('/')).unwrap_or(("main", "admin"));
    let (project, user) = (project.into(), user.into());
    let spec = Arc::new(serde_json::from_value(spec).unwrap());
    NewRun { id: RunId(id << 32), project, user, spec, sealed_secrets: None, after: Vec::new() }
}

pub fn exited(code: i32, at: Timestamp) -> Outcome {
    Outcome { exit_code: Some(code), ..Outcome::without_exit(Reason::Exited, format!("exited with code {code}"), at) }
}

fn gpus(min: u32, max: impl Into<Value>) -> Value {
    json!({"resources": {"gpu": {"count": {"min": min, "max": max.into()}}}})
}

/// Exactly so many GPUs, with the keys of `more`.
fn sized(count: u32, mut more: Value) -> Value {
    more["resources"] = gpus(count, count)["resources"].take();
    more
}

pub fn stopped(at: Timestamp) -> Outcome {
    Outcome::without_exit(Reason::StoppedByUser, "stopped", at)
}

pub fn set_quota(cluster: &mut Cluster, kind: AccountKind, name: &str, gpus: u32) {
    cluster.set_quota(kind, AccountSpec { name: name.into(), gpu_quota: Some(gpus.into()) });
}

/// Never takes the changes, so finished runs stay in sight.
struct Bench {
    cluster: Cluster,
    now: Timestamp,
}

impl Bench {
    /// Each host is its CPUs and GPUs.
    fn with(hosts: &[(u32, usize)]) -> Self {
        let mut bench =
            Self { cluster: Cluster::restore(SETTINGS, 1, Default::default(), Timestamp(0)), now: Timestamp(0) };
        (0..).zip(hosts).for_each(|(host, (cpus, gpus))| bench.report(host, inventory(host, *cpus, *gpus), vec![]));
        bench
    }

    fn report(&mut self, host: u128, inventory: Inventory, attempts: Vec<Observation>) {
        add_host(&mut self.cluster, host, "fleet");
        self.cluster.hear(HostId(host), Up::Report { inventory, attempts }, self.now);
        self.cluster.schedule(self.now);
    }

    fn try_submit(&mut self, spec: Value) -> Result<RunId, Refusal> {
        let mut new = new_run(self.cluster.runs.len() as u128, spec);
        let named = |name: &String| {
            self.cluster.runs().find(|run| run.name == *name).map(|run| (run.id, name.clone(), run.status()))
        };
        new.after = new.spec.after.iter().filter_map(named).collect();
        let id = new.id;
        self.cluster.submit(new, self.now)?;
        self.cluster.schedule(self.now);
        Ok(id)
    }

    fn submit(&mut self, spec: Value) -> RunId {
        self.try_submit(spec).unwrap()
    }

    fn run(&self, id: RunId) -> &Run {
        self.cluster.run(id).unwrap()
    }

    fn statuses<const N: usize>(&self, ids: [RunId; N]) -> [Status; N] {
        ids.map(|id| self.run(id).status())
    }

    fn tell(&mut self, id: RunId, rank: usize, progress: Progress) {
        let attempt = self.run(id).jobs[rank].attempts.last().unwrap().clone();
        let observation = observation(attempt.id, attempt.allocation, progress);
        self.cluster.hear(attempt.host, Up::Observed { observation }, self.now);
        self.cluster.schedule(self.now);
    }

    fn finish(&mut self, id: RunId, outcome: Outcome) {
        self.tell(id, 0, Progress::Finished(outcome));
    }

    fn hosts_of(&self, id: RunId) -> Vec<u128> {
        self.run(id).current().map(|attempt| attempt.host.0).collect()
    }

    fn wait(&mut self, seconds: u64) {
        self.now.0 += seconds * 1000;
        self.cluster.schedule(self.now);
    }
}

pub fn observation(attempt: AttemptId, allocation: Allocation, progress: Progress) -> Observation {
    Observation { attempt, run_name: "some-run".into(), allocation, progress, origin: None }
}

#[test]
fn a_run_gets_its_share_of_gpus_on_the_tightest_host() {
    let total = json!({"resources": {"gpu": {"total_memory": {"min": 200}}}});
    let cases = [
        ("none asked, none given", json!({}), (1, 0)),
        ("keeps the big host open", gpus(2, 2), (1, 2)),
        ("an open range takes its lower bound", gpus(3, Value::Null), (0, 3)),
        ("a closed range takes all that it can", gpus(1, 4), (0, 4)),
        ("a total takes enough cards", total, (0, 3)),
    ];
    for (case, spec, expected) in cases {
        let mut bench = Bench::with(&[(8, 8), (8, 2)]);
        let id = bench.submit(spec);
        let attempt = &bench.run(id).jobs[0].attempts[0];
        assert_eq!((attempt.host.0, attempt.allocation.gpus.len()), expected, "{case}");
    }
}

#[test]
fn the_queue_goes_by_priority_and_then_age() {
    let mut bench = Bench::with(&[(1, 0)]);
    let [first, old, high, young] = [0, 0, 9, 0].map(|priority| bench.submit(json!({"priority": priority})));
    assert_eq!(
        [high, old, young].map(|id| bench.cluster.explain(id, bench.now).unwrap().position),
        [1, 2, 3].map(Some)
    );
    for (ending, next) in [(first, high), (high, old), (old, young)] {
        assert_eq!(bench.run(next).status(), Status::Queued);
        bench.finish(ending, exited(0, bench.now));
        assert_eq!(bench.run(next).status(), Status::Starting);
    }
}

#[test]
fn small_runs_pass_a_blocked_one_only_where_they_cannot_starve_it() {
    let mut bench = Bench::with(&[(8, 4)]);
    let [running, big, small, no_gpu] = [gpus(1, 1), gpus(4, 4), gpus(1, 1), json!({})].map(|spec| bench.submit(spec));
    assert_eq!(bench.statuses([big, small, no_gpu]), [Status::Queued, Status::Queued, Status::Starting]);
    assert_eq!(bench.run(big).message(), "waiting for free GPUs");
    assert_eq!(bench.run(small).message(), "waiting behind a run that has reserved the room");
    assert_eq!(
        bench.cluster.explain(big, bench.now).unwrap().hosts[0].verdict.split(';').next(),
        Some("has 3 suitable GPUs free")
    );
    bench.finish(running, exited(0, bench.now));
    assert_eq!(bench.statuses([big, small]), [Status::Starting, Status::Queued]);
}

#[test]
fn an_unhealthy_card_gets_no_work_and_idles_no_other() {
    let mut bench = Bench::with(&[]);
    let mut sick = inventory(0, 8, 2);
    sick.gpus[0].healthy = false;
    bench.report(0, sick, vec![]);
    let [both, one] = [gpus(2, 2), gpus(1, 1)].map(|spec| bench.submit(spec));
    assert_eq!(bench.run(both).status(), Status::Queued);
    assert_eq!(bench.run(one).jobs[0].attempts[0].allocation.gpus, ["GPU-0-1"]);
}

#[test]
fn a_run_that_can_never_fit_is_refused_unless_there_is_no_host_yet() {
    let Err(Refusal::NeverFits { message, .. }) = Bench::with(&[(8, 2), (4, 4)]).try_submit(gpus(8, 8)) else {
        panic!()
    };
    let largest = "host-1, has 4 CPUs, 64GB of memory and 4 GPUs (4 × NVIDIA H100 80GB HBM3, 80GB)";
    assert_eq!(message, format!("no host could ever fit cpu=1.. gpu=8: the largest, {largest}"));

    let mut empty = Bench::with(&[]);
    let id = empty.submit(gpus(8, 8));
    assert_eq!(empty.run(id).message(), "waiting for a host to join");
    empty.report(0, inventory(0, 8, 8), vec![]);
    assert_eq!(empty.run(id).status(), Status::Starting);
}

#[test]
fn a_name_is_free_again_once_its_run_has_ended() {
    let mut bench = Bench::with(&[(4, 0)]);
    let first = bench.submit(json!({"name": "run-2"}));
    assert_eq!(bench.try_submit(json!({"name": "run-2"})), Err(Refusal::NameTaken { name: "run-2".into() }));
    let unnamed = bench.submit(json!({}));
    assert_eq!(bench.run(unnamed).name, "run-3");
    bench.finish(first, exited(0, bench.now));
    assert!(bench.try_submit(json!({"name": "run-2"})).is_ok());
}

#[test]
fn a_silent_host_keeps_its_runs_and_their_resources() {
    let mut bench = Bench::with(&[(1, 0)]);
    let [first, second] = [(); 2].map(|()| bench.submit(json!({"retry": {}})));
    bench.cluster.link_lost(HostId(0), bench.now);
    bench.wait(30 * 86_400);
    assert_eq!(bench.statuses([first, second]), [Status::Unreachable, Status::Queued]);
    bench.report(0, inventory(0, 1, 0), vec![]);
    assert_eq!(bench.statuses([first, second]), [Status::Starting, Status::Queued]);
    assert_eq!(bench.run(first).jobs[0].attempts.len(), 1);
}

#[test]
fn an_attempt_that_nobody_knows_keeps_its_gpu_and_is_never_stopped() {
    let mut bench = Bench::with(&[]);
    let held = Allocation { gpus: vec!["GPU-0-0".into()], ..Allocation::default() };
    bench.report(0, inventory(0, 8, 1), vec![observation(AttemptId(5), held, Progress::Running { since: bench.now })]);
    let id = bench.submit(gpus(1, 1));
    assert_eq!(bench.run(id).status(), Status::Queued);
    assert!(!bench.cluster.hosts()[0].attempts[0].known);
    assert_eq!(
        bench.cluster.changes.messages,
        [(HostId(0), Down::Desired { attempt: AttemptId(5), goal: Goal::Keep })]
    );
}

#[test]
fn retry_follows_its_events_and_never_a_stop() {
    let lost = Outcome::without_exit(Reason::Interrupted, "rebooted", Timestamp(0));
    let late = Outcome::without_exit(Reason::MaxDuration, "late", Timestamp(0));
    let cases = [
        (json!(null), exited(1, Timestamp(0)), false, Status::Failed),
        (json!({}), exited(1, Timestamp(0)), false, Status::Starting),
        (json!({}), exited(0, Timestamp(0)), true, Status::Succeeded),
        (json!({}), exited(1, Timestamp(0)), true, Status::Failed),
        (json!({}), lost.clone(), true, Status::Stopped),
        (json!({}), late, false, Status::Failed),
        (json!({"on_events": ["interruption"]}), exited(1, Timestamp(0)), false, Status::Failed),
        (json!({"on_events": ["interruption"]}), lost, false, Status::Starting),
    ];
    for (retry, outcome, is_stopped, expected) in cases {
        let mut bench = Bench::with(&[(1, 0)]);
        let id = bench.submit(json!({"retry": retry}));
        if is_stopped {
            bench.cluster.stop(id, None, false, bench.now);
        }
        bench.finish(id, outcome.clone());
        assert_eq!(bench.run(id).status(), expected, "{retry} after {outcome:?}");
    }
}

#[test]
fn a_bounded_wait_for_room_ends_as_no_capacity() {
    let mut bench = Bench::with(&[(1, 0)]);
    let [_, bounded, patient] =
        [json!({}), json!({"retry": {"duration": 60}}), json!({"retry": {}})].map(|spec| bench.submit(spec));
    assert_eq!(bench.cluster.next_deadline(), Some(Timestamp(60_000)));
    bench.wait(86_400);
    assert_eq!(bench.run(bounded).view().reason, Some(Reason::NoCapacity));
    assert_eq!(bench.run(patient).status(), Status::Queued);
}

#[test]
fn alternatives_are_tried_in_order() {
    let mut bench = Bench::with(&[(8, 2), (8, 4)]);
    let choices = json!({"resources": {"gpu": {"name": ["L4"]}}, "alternatives": [gpus(4, 4)["resources"], gpus(1, 1)["resources"]]});
    let ids = [(); 2].map(|()| bench.submit(choices.clone()));
    assert_eq!(ids.map(|id| bench.run(id).jobs[0].attempts[0].allocation.gpus.len()), [4, 1]);
    let Some((_, Down::Desired { goal: Goal::Start(start), .. })) = bench.cluster.changes.messages.last() else {
        panic!()
    };
    assert_eq!(start.spec.resources.to_string(), "cpu=1.. gpu=1");
}

#[test]
fn a_volume_draws_its_runs_to_its_host_and_is_erased_only_when_unused() {
    let mut bench = Bench::with(&[(1, 0), (8, 0)]);
    let volume = |host: Option<&str>| serde_json::from_value(json!({"name": "data", "host": host})).unwrap();
    assert!(bench.cluster.create_volume("main", volume(None), bench.now).is_err());
    bench.cluster.create_volume("main", volume(Some("host-0")), bench.now).unwrap();
    let spec = json!({"named_volumes": [{"names": ["other", "data"], "path": "/data"}]});
    let [first, second] = [(); 2].map(|()| bench.submit(spec.clone()));
    assert_eq!((bench.run(first).jobs[0].attempts[0].host, bench.run(second).status()), (HostId(0), Status::Queued));
    for id in [first, second] {
        assert_eq!(bench.cluster.volumes("main")[0].mounts, 1);
        assert!(bench.cluster.delete_volume("main", "data").is_err());
        bench.finish(id, exited(0, bench.now));
    }
    bench.cluster.delete_volume("main", "data").unwrap();
    assert!(matches!(bench.try_submit(spec), Err(Refusal::Volume { .. })));
    bench.cluster.changes.messages.clear();
    bench.report(0, inventory(0, 1, 0), vec![]);
    assert!(matches!(bench.cluster.changes.messages[..], [(HostId(0), Down::EraseVolume { .. })]));
}
