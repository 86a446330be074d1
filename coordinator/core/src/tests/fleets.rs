//! Who is admitted, blocks, drains, removals and leases.

use berth_protocol::join::Rejection;

use super::*;
use crate::{Snapshot, Token};

fn token(hash: &str, issued_at: u64) -> Token {
    Token { hash: hash.into(), issued_at: Timestamp(issued_at), expires_at: Timestamp(issued_at + 100) }
}

#[test]
fn a_token_is_traded_for_a_credential_which_a_removal_revokes_for_good() {
    let mut cluster = Bench::with(&[]).cluster;
    cluster.add_token("gpus", token("old", 0)).unwrap();
    let [first, _] = ["a", "b"].map(|credential| cluster.admit(credential, Some("old"), "box", Timestamp(1)).unwrap());
    assert_eq!(cluster.hosts().iter().map(|host| &host.name).collect::<Vec<_>>(), ["box", "box-2"]);
    assert_eq!(cluster.admit("a", None, "renamed", Timestamp(999)), Ok(first));
    for (token, at) in [(None, 1), (Some("wrong"), 1), (Some("old"), 100)] {
        assert!(matches!(cluster.admit("c", token, "box", Timestamp(at)), Err(Rejection::Refused(_))));
    }

    cluster.remove_host("box", false, Timestamp(5)).unwrap();
    assert_eq!(cluster.admit("a", Some("old"), "box", Timestamp(6)), Err(Rejection::Removed));
    cluster.add_token("gpus", token("new", 7)).unwrap();
    assert_eq!(cluster.admit("a", Some("new"), "box", Timestamp(8)), Err(Rejection::Renew));
    assert_ne!(cluster.admit("fresh", Some("new"), "box", Timestamp(8)).unwrap(), first);
}

#[test]
fn blocks_are_given_whole() {
    let cases = [
        (json!(1), json!({}), (8000, 4)),
        (json!(2), gpus(1, Value::Null), (4000, 2)),
        (json!(2), gpus(1, 1), (4000, 1)),
        (json!("auto"), json!({"resources": {"cpu": {"count": {"min": 5}}}}), (6000, 3)),
    ];
    for (blocks, spec, expected) in cases {
        let mut bench = Bench::with(&[(8, 4)]);
        bench
            .cluster
            .put_fleet(serde_json::from_value(json!({"name": "fleet", "blocks": blocks})).unwrap(), bench.now)
            .unwrap();
        let ids = [(); 3].map(|()| bench.submit(spec.clone()));
        let allocation = &bench.run(ids[0]).jobs[0].attempts[0].allocation;
        assert_eq!((allocation.cpu_millis, allocation.gpus.len()), expected, "{blocks} {spec}");
        assert_eq!(bench.run(ids[2]).status(), Status::Queued);
    }
}

#[test]
fn a_drained_host_keeps_its_jobs_and_a_removed_one_gives_them_up() {
    let mut bench = Bench::with(&[(2, 0)]);
    let running = bench.submit(json!({"retry": {}}));
    bench.cluster.drain("host-0", true).unwrap();
    let later = bench.submit(json!({}));
    assert_eq!(bench.statuses([running, later]), [Status::Starting, Status::Queued]);
    assert!(bench.cluster.delete_fleet("fleet", false, bench.now).is_err());

    bench.cluster.remove_host("host-0", true, bench.now).unwrap();
    bench.report(1, inventory(1, 2, 0), vec![]);
    assert_eq!([bench.hosts_of(running), bench.hosts_of(later)], [[1]; 2]);
    assert_eq!(bench.run(running).view().jobs[0].attempts[0].reason, Some(Reason::Interrupted));
}

#[test]
fn one_host_cannot_report_for_another_or_renew_its_lease() {
    let mut bench = Bench::with(&[(1, 0), (1, 0)]);
    let id = bench.submit(json!({"lost_after": 60}));
    let attempt = bench.run(id).jobs[0].attempts[0].id;
    let observation = observation(attempt, Allocation::default(), Progress::Finished(exited(0, bench.now)));
    bench.cluster.hear(HostId(1), Up::Observed { observation: observation.clone() }, bench.now);
    bench.report(1, inventory(1, 1, 0), vec![observation]);
    bench.cluster.hear(HostId(1), Up::Renew { attempt, sent: 1 }, bench.now);
    assert_eq!(bench.run(id).status(), Status::Starting);
    assert!(!bench.cluster.changes.messages.iter().any(|(_, message)| matches!(message, Down::Renewed { .. })));
    assert!(attempt.is_on(HostId(0)) && !attempt.is_on(HostId(1)));
}

fn restart(bench: &mut Bench) {
    let Cluster { fleets, hosts, runs, .. } = &bench.cluster;
    let snapshot = Snapshot {
        fleets: fleets.values().cloned().collect(),
        hosts: hosts.values().map(|host| host.record.clone()).collect(),
        runs: runs.values().cloned().collect(),
        ..Snapshot::default()
    };
    bench.cluster = Cluster::restore(SETTINGS, 2, snapshot, bench.now);
}

#[test]
fn after_a_restart_a_host_is_awaited_while_others_keep_coming_back_and_for_20_s_at_most() {
    for (returning, awaited) in [(0, 1), (5, 6), (30, 19)] {
        let mut bench = Bench::with(&[(1, 0); 31]);
        let id = bench.submit(json!({}));
        restart(&mut bench);
        for second in 1..=awaited {
            bench.wait(1);
            (second <= returning).then(|| bench.report(second, inventory(second, 1, 0), vec![]));
        }
        assert_eq!(bench.run(id).status(), Status::Starting);
        bench.wait(1);
        assert_eq!(bench.run(id).status(), Status::Unreachable);
    }
}

#[test]
fn a_lease_is_waited_out_with_its_grace_period_and_afresh_after_a_restart() {
    let mut bench = Bench::with(&[(1, 0), (1, 0)]);
    let id = bench.submit(json!({"lost_after": 60, "stop_duration": 30, "retry": {}}));
    bench.cluster.link_lost(HostId(0), bench.now);
    bench.wait(94);
    assert_eq!(bench.run(id).status(), Status::Unreachable);

    restart(&mut bench);
    bench.report(1, inventory(1, 1, 0), vec![]);
    bench.wait(94);
    assert_eq!(bench.hosts_of(id), [0]);
    bench.wait(2);
    assert_eq!(bench.hosts_of(id), [1]);
}
