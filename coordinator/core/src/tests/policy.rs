//! Fair share, quotas, backfill and preemption.

use Status::{Queued, Starting, Stopping};

use super::*;

#[test]
fn who_has_used_less_goes_first_by_project_and_then_by_user_and_use_fades() {
    let mut bench = Bench::with(&[(8, 1)]);
    let heavy = bench.submit(sized(1, json!({"owner": "a/ann"})));
    let ids = ["a/ann", "a/bob", "b/cat"].map(|owner| bench.submit(sized(1, json!({"owner": owner, "priority": 0}))));
    // The first in the queue has the reservation, and keeps it.
    bench.wait(10 * 3600);
    bench.cluster.stop(ids[0], None, true, bench.now);
    let ids = [bench.submit(sized(1, json!({"owner": "a/ann"}))), ids[1], ids[2]];
    assert_eq!(ids.map(|id| bench.cluster.explain(id, bench.now).unwrap().position), [3, 2, 1].map(Some));
    bench.finish(heavy, exited(0, bench.now));
    assert_eq!(bench.statuses(ids), [Queued, Queued, Starting]);
    let (today, in_a_week) =
        (&bench.cluster.usage(bench.now)[0], &bench.cluster.usage(Timestamp(bench.now.0 + 7 * 86_400_000))[0]);
    assert_eq!((today.gpu_hours, in_a_week.gpu_hours), (10.0, 10.0));
    assert!((in_a_week.recent_gpu_hours / today.recent_gpu_hours - 0.5).abs() < 1e-9);
}

#[test]
fn equals_take_turns_within_one_pass() {
    let mut bench = Bench::with(&[]);
    let ids = ["a/a", "a/a", "a/a", "a/a", "b/b", "b/b"].map(|owner| bench.submit(sized(1, json!({"owner": owner}))));
    bench.report(0, inventory(0, 8, 4), vec![]);
    assert_eq!(bench.statuses(ids), [Starting, Starting, Queued, Queued, Starting, Starting]);
}

#[test]
fn a_quota_binds_firm_runs_and_what_is_lent_is_taken_back() {
    let mut bench = Bench::with(&[(8, 4)]);
    ["a", "b"].into_iter().for_each(|name| set_quota(&mut bench.cluster, AccountKind::Project, name, 2));
    assert!(matches!(bench.try_submit(sized(3, json!({"owner": "a/a"}))), Err(Refusal::OverQuota { .. })));
    let range = bench.submit(json!({"owner": "a/a", "resources": gpus(1, 4)["resources"]}));
    assert_eq!(bench.run(range).gpu_millis(), 2000);
    let [firm, borrower] = [false, true]
        .map(|preemptible| bench.submit(sized(2, json!({"owner": "a/a", "preemptible": preemptible, "priority": 9}))));
    assert_eq!(bench.run(firm).message(), "waiting for room in the GPU quota of the project a");
    let lender = bench.submit(sized(1, json!({"owner": "b/b"})));
    assert_eq!(bench.statuses([firm, borrower, lender]), [Queued, Stopping, Queued]);
    bench.finish(borrower, stopped(bench.now));
    assert_eq!(bench.statuses([firm, borrower, lender]), [Queued, Queued, Starting]);
}

#[test]
fn only_what_ends_in_time_or_can_be_preempted_backfills() {
    let mut bench = Bench::with(&[(8, 4)]);
    let limited = |count, seconds: u64| sized(count, json!({"max_duration": seconds, "stop_duration": 10}));
    let [running, big] = [limited(1, 100), sized(4, json!({}))].map(|spec| bench.submit(spec));
    assert_eq!(bench.cluster.explain(big, bench.now).unwrap().expected_start, Some(Timestamp(110_000)));
    let later = [limited(1, 101), sized(1, json!({})), limited(1, 100), sized(1, json!({"preemptible": true}))]
        .map(|spec| bench.submit(spec));
    assert_eq!(bench.statuses(later), [Queued, Queued, Starting, Starting]);
    bench.finish(running, exited(0, bench.now));
    assert_eq!(bench.run(later[3]).status(), Starting);
    bench.finish(later[2], exited(0, bench.now));
    assert_eq!(bench.run(later[3]).status(), Stopping);
    bench.finish(later[3], stopped(bench.now));
    assert_eq!(bench.statuses([big, later[3]]), [Starting, Queued]);
}

#[test]
fn the_cheapest_victims_go_and_only_if_that_makes_room_and_they_spend_no_retry() {
    let mut bench = Bench::with(&[(8, 5)]);
    let yielding = |count| sized(count, json!({"preemptible": true, "retry": {"max_attempts": 2}}));
    let [_firm, old] = [sized(1, json!({})), yielding(2)].map(|spec| bench.submit(spec));
    bench.wait(3600);
    let young = [yielding(1), yielding(1)].map(|spec| bench.submit(spec));
    let too_big = bench.submit(sized(5, json!({"priority": 9})));
    assert_eq!(bench.statuses([old, young[0], young[1]]), [Starting; 3]);
    bench.cluster.stop(too_big, None, true, bench.now);
    for _ in 0..3 {
        let urgent = bench.submit(sized(2, json!({"priority": 9})));
        assert_eq!(bench.statuses([old, young[0], young[1]]), [Starting, Stopping, Stopping]);
        young.into_iter().for_each(|id| bench.finish(id, stopped(bench.now)));
        assert_eq!(bench.statuses([urgent, young[0], young[1]]), [Starting, Queued, Queued]);
        bench.finish(urgent, exited(0, bench.now));
    }
    bench.finish(young[0], exited(1, bench.now));
    let reasons: Vec<_> = bench.run(young[0]).view().jobs[0].attempts.iter().map(|attempt| attempt.reason).collect();
    assert_eq!(reasons, [&[Some(Reason::Preempted); 3][..], &[Some(Reason::Exited), None]].concat());
}

#[test]
fn small_runs_do_not_use_up_the_quota_that_a_large_one_waits_for() {
    let mut bench = Bench::with(&[(8, 8)]);
    set_quota(&mut bench.cluster, AccountKind::User, "admin", 4);
    let [running, big, small] = [1, 4, 1].map(|count| bench.submit(sized(count, json!({}))));
    assert_eq!(bench.statuses([big, small]), [Queued; 2]);
    bench.finish(running, exited(0, bench.now));
    assert_eq!(bench.statuses([big, small]), [Starting, Queued]);
}

#[test]
fn a_reservation_of_a_run_with_no_quota_does_not_keep_a_lender_from_its_own() {
    let mut bench = Bench::with(&[(8, 4)]);
    ["a", "b"].into_iter().for_each(|name| set_quota(&mut bench.cluster, AccountKind::Project, name, 2));
    let [_, borrower] = [false, true].map(|preemptible| {
        bench.submit(sized(2, json!({"owner": "a/a", "preemptible": preemptible, "retry": {"duration": 1}})))
    });
    let [other, lender] =
        [sized(3, json!({"priority": 9})), sized(2, json!({"owner": "b/b"}))].map(|spec| bench.submit(spec));
    bench.finish(borrower, stopped(bench.now));
    bench.wait(60);
    assert_eq!(bench.statuses([borrower, other, lender]), [Queued, Queued, Starting]);
}

#[test]
fn borrowers_keep_their_order_among_themselves_and_stop_no_other_run() {
    let mut bench = Bench::with(&[(8, 4)]);
    set_quota(&mut bench.cluster, AccountKind::Project, "a", 0);
    let borrowing =
        |count, priority: u32| sized(count, json!({"owner": "a/a", "preemptible": true, "priority": priority}));
    let [other, small, big] =
        [sized(1, json!({"preemptible": true})), borrowing(1, 0), borrowing(4, 90)].map(|spec| bench.submit(spec));
    assert_eq!(bench.statuses([other, small, big]), [Starting, Starting, Queued]);
    bench.finish(other, exited(0, bench.now));
    bench.finish(small, stopped(bench.now));
    assert_eq!(bench.statuses([small, big]), [Queued, Starting]);
}

#[test]
fn a_run_that_takes_back_what_was_lent_does_not_borrow_for_the_top_of_its_range() {
    let mut bench = Bench::with(&[(8, 4)]);
    ["a", "b"].into_iter().for_each(|name| set_quota(&mut bench.cluster, AccountKind::Project, name, 2));
    let borrower = bench.submit(sized(4, json!({"owner": "a/a", "preemptible": true})));
    let lender = bench.submit(json!({"owner": "b/b", "preemptible": true, "resources": gpus(2, 3)["resources"]}));
    bench.finish(borrower, stopped(bench.now));
    assert_eq!(bench.run(lender).gpu_millis(), 2000);
}

#[test]
fn a_backfill_within_the_holders_quota_does_not_cost_it_the_reservation() {
    let mut bench = Bench::with(&[(8, 4)]);
    set_quota(&mut bench.cluster, AccountKind::Project, "a", 4);
    let limited = |owner, seconds: u64| sized(1, json!({"owner": owner, "max_duration": seconds, "stop_duration": 0}));
    let [running, big, backfill, endless] =
        [limited("b/b", 100), sized(4, json!({"owner": "a/a"})), limited("a/a", 50), sized(1, json!({"owner": "b/b"}))]
            .map(|spec| bench.submit(spec));
    assert_eq!(bench.statuses([big, backfill, endless]), [Queued, Starting, Queued]);
    [running, backfill].into_iter().for_each(|id| bench.finish(id, exited(0, bench.now)));
    assert_eq!(bench.statuses([big, endless]), [Starting, Queued]);
}

#[test]
fn a_run_whose_victims_are_stopping_keeps_its_quota_against_a_higher_priority() {
    let mut bench = Bench::with(&[(8, 2), (8, 2)]);
    set_quota(&mut bench.cluster, AccountKind::Project, "a", 2);
    let of = |owner, priority: u32| sized(2, json!({"owner": owner, "priority": priority}));
    let [_, victim, claimant, urgent] =
        [of("b/b", 0), sized(2, json!({"preemptible": true})), of("a/a", 1), of("a/a", 9)]
            .map(|spec| bench.submit(spec));
    bench.finish(victim, stopped(bench.now));
    assert_eq!(bench.statuses([claimant, urgent]), [Starting, Queued]);
}

#[test]
fn a_run_that_a_later_start_makes_a_borrower_is_stopped_at_once_for_a_lender() {
    let mut bench = Bench::with(&[(8, 4), (8, 1)]);
    ["a", "b"].into_iter().for_each(|name| set_quota(&mut bench.cluster, AccountKind::Project, name, 4));
    let [within, _lender] = [sized(4, json!({"owner": "a/a", "preemptible": true})), sized(4, json!({"owner": "b/b"}))]
        .map(|spec| bench.submit(spec));
    assert_eq!(bench.run(within).status(), Starting);
    let later = bench.submit(sized(1, json!({"owner": "a/a"})));
    assert_eq!(bench.statuses([later, within]), [Starting, Stopping]);
}

#[test]
fn a_run_that_will_borrow_once_an_earlier_claim_is_met_stops_none_that_does_not() {
    let mut bench = Bench::with(&[(8, 4), (8, 2)]);
    set_quota(&mut bench.cluster, AccountKind::Project, "a", 4);
    let of =
        |owner, count, priority: u32| sized(count, json!({"owner": owner, "priority": priority, "preemptible": true}));
    let [victim, spared, ..] =
        [of("b/b", 4, 0), of("b/b", 2, 0), of("a/a", 4, 1), of("a/a", 2, 1)].map(|spec| bench.submit(spec));
    assert_eq!(bench.statuses([victim, spared]), [Stopping, Starting]);
}

#[test]
fn a_claim_is_not_lost_to_the_top_of_a_later_claimants_range() {
    let mut bench = Bench::with(&[(8, 4), (8, 4), (2, 4)]);
    let [slow, quick] = [(); 2].map(|()| {
        bench.submit(
            json!({"preemptible": true, "resources": {"cpu": {"min": 3}, "gpu": gpus(4, 4)["resources"]["gpu"]}}),
        )
    });
    let gang = bench.submit(
        json!({"nodes": 2, "priority": 2, "resources": {"cpu": {"min": 3}, "gpu": gpus(1, 1)["resources"]["gpu"]}}),
    );
    let range = bench.submit(json!({"nodes": 2, "priority": 1, "resources": gpus(3, 4)["resources"]}));
    [quick, slow].into_iter().for_each(|victim| bench.finish(victim, stopped(bench.now)));
    assert_eq!(bench.statuses([gang, range]), [Starting, Starting]);
}

#[test]
fn two_claimants_with_ranges_share_a_host() {
    let mut bench = Bench::with(&[(8, 4)]);
    let victim = bench.submit(sized(4, json!({"preemptible": true})));
    let both = [(); 2].map(|()| bench.submit(json!({"priority": 1, "resources": gpus(2, 4)["resources"]})));
    bench.finish(victim, stopped(bench.now));
    assert_eq!(bench.statuses(both), [Starting, Starting]);
}

#[test]
fn a_claimant_that_a_later_start_makes_a_borrower_takes_the_bottom_of_its_range() {
    let mut bench = Bench::with(&[(8, 4), (8, 1)]);
    ["a", "b"].into_iter().for_each(|name| set_quota(&mut bench.cluster, AccountKind::Project, name, 2));
    let borrower = bench.submit(sized(4, json!({"owner": "a/a", "preemptible": true})));
    let lender = bench.submit(json!({"owner": "b/b", "preemptible": true, "resources": gpus(2, 3)["resources"]}));
    let later = bench.submit(sized(1, json!({"owner": "b/b"})));
    bench.finish(borrower, stopped(bench.now));
    assert_eq!([later, lender].map(|id| bench.run(id).gpu_millis()), [1000, 2000]);
}
