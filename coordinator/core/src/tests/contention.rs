//! A seed overloads a sound cluster without pause, to show that nothing starves and no victim is stopped in vain.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::*;
use crate::run::{Placed, State};

const LONGEST_JOB: u64 = 20;

fn random_spec(random: &mut Rng, priorities: u32) -> (Value, u64) {
    let seconds = random.u64(1..=LONGEST_JOB);
    let spec = json!({"owner": random.choice(["a/ann", "a/bob", "b/cat"]), "priority": random.u32(..priorities), "preemptible": random.u8(..3) == 0,
    "nodes": if random.u8(..8) == 0 { 3 } else { 1 }, "max_duration": random.bool().then_some(seconds), "stop_duration": 0});
    (sized([1, 1, 1, 2, 4][random.usize(..5)], spec), seconds)
}

fn victims(bench: &Bench) -> BTreeMap<RunId, String> {
    let victim = |run: &Run| {
        if let State::Placed(Placed { preempted_for: Some(name), .. }) = &run.state {
            Some((run.id, name.clone()))
        } else {
            None
        }
    };
    bench.cluster.runs().filter_map(victim).collect()
}

fn describe(bench: &Bench) -> String {
    let line = |run: &Run| {
        let Run { name, project, user, priority, spec, .. } = run;
        let hold = bench
            .cluster
            .holds
            .iter()
            .filter(|(_, hold)| hold.holder.run == run.id)
            .map(|(host, hold)| (host.0, hold.is_clearing()))
            .collect::<Vec<_>>();
        format!(
            "{name} {project}/{user} {priority} {} {}: {} {hold:?}\n",
            spec.preemptible,
            spec.show_resources(),
            run.message()
        )
    };
    bench.cluster.runs().filter(|run| !run.status().is_finished()).map(line).collect::<String>() + "\n"
}

fn end(bench: &mut Bench, id: RunId, outcome: &Outcome) {
    for attempt in bench.run(id).live().map(|(_, attempt)| attempt.clone()).collect::<Vec<_>>() {
        let observation = observation(attempt.id, attempt.allocation, Progress::Finished(outcome.clone()));
        bench.cluster.hear(attempt.host, Up::Observed { observation }, bench.now);
    }
}

/// Victims go one by one, and then each run that they were stopped for must have started.
fn settle(bench: &mut Bench) -> usize {
    bench.cluster.schedule(bench.now);
    let (mut claims, mut story) = (BTreeMap::new(), String::new());
    while let Some((victim, _)) = victims(bench).pop_first() {
        for (victim, name) in victims(bench) {
            let claimant =
                bench.cluster.runs().find(|run| run.name == name || name.ends_with(&run.id.to_string())).unwrap();
            let attempt = (victim, bench.run(victim).decisive_ranks.len());
            claims.entry(attempt).or_insert((name, claimant.id, claimant.decisive_ranks.len()));
        }
        story += &describe(bench);
        end(bench, victim, &stopped(bench.now));
        bench.cluster.schedule(bench.now);
        assert!(claims.len() < 100, "runs preempt each other without end:\n{story}");
    }
    for (name, id, tries) in claims.values() {
        let has_started = bench.run(*id).jobs[0].attempts.len() > *tries;
        assert!(has_started, "a victim was stopped in vain for {name}:\n{story}{}", describe(bench));
    }
    claims.len()
}

/// Gives how many preemptions there were, and the longest wait of a gang.
fn contend(seed: u64) -> (usize, u64) {
    let (mut random, mut bench) = (Rng::with_seed(seed), Bench::with(&[(16, 4); 3]));
    let (priorities, mut spans, mut preemptions, mut longest) = (random.u32(1..3), BTreeMap::new(), 0, 0);
    if seed.is_multiple_of(3) {
        ["a", "b"].into_iter().for_each(|name| set_quota(&mut bench.cluster, AccountKind::Project, name, 6));
    }
    let mut promises = BTreeMap::<RunId, Timestamp>::new();
    for second in 0..300 {
        bench.now = Timestamp(second * 1000);
        let is_done =
            |run: &&Run| run.live().any(|(_, attempt)| attempt.placed_at.0 + spans[&run.id] * 1000 <= bench.now.0);
        for id in bench.cluster.runs().filter(is_done).map(|run| run.id).collect::<Vec<_>>() {
            end(&mut bench, id, &exited(0, Timestamp(0)));
        }
        preemptions += settle(&mut bench);
        if bench.cluster.runs().filter(|run| run.status() == Status::Queued).count() < 10 {
            let (spec, seconds) = random_spec(&mut random, priorities);
            spans.extend(bench.try_submit(spec).map(|id| (id, seconds)));
            preemptions += settle(&mut bench);
        }
        let (placed, before) = (bench.cluster.placed.len(), describe(&bench));
        bench.cluster.queue.wake_all();
        bench.cluster.pass(bench.now);
        assert_eq!(bench.cluster.placed.len(), placed, "room was left idle:\n{before}{}", describe(&bench));
        preemptions += settle(&mut bench);
        // Only a higher priority, or a quota, may break the promise of a reservation.
        let is_firm = |id: &RunId| bench.run(*id).priority == priorities - 1 && !seed.is_multiple_of(3);
        let holders: BTreeSet<_> = bench.cluster.holders.keys().copied().filter(is_firm).collect();
        promises.retain(|id, _| bench.run(*id).status() == Status::Queued);
        for id in holders {
            let expected = bench.cluster.explain(id, bench.now).unwrap().expected_start;
            // It may move once, from hosts whose jobs have no limit to hosts whose jobs have.
            let promise = promises.entry(id).or_insert(Timestamp(bench.now.0 + 2 * LONGEST_JOB * 1000));
            *promise = expected.unwrap_or(*promise).min(*promise);
        }
        for (id, promise) in &promises {
            assert!(
                *promise > bench.now,
                "the reservation of {} was not kept:\n{}",
                bench.run(*id).name,
                describe(&bench)
            );
        }
        let waiting = bench
            .cluster
            .runs()
            .filter(|run| run.jobs.len() > 1 && run.priority == priorities - 1 && run.jobs[0].attempts.is_empty());
        longest = waiting.map(|run| bench.now.since(run.submitted_at).as_secs()).fold(longest, u64::max);
    }
    (preemptions, longest)
}

#[test]
fn every_reservation_is_kept_and_every_preemption_starts_its_run() {
    let (mut preemptions, mut longest) = (0, 0);
    for seed in crate::simulation::seeds().step_by(2) {
        println!("seed {seed}");
        let (count, wait) = contend(seed);
        (preemptions, longest) = (preemptions + count, longest.max(wait));
    }
    assert!(preemptions > 100 && longest > LONGEST_JOB, "the seeds have too little contention");
}
