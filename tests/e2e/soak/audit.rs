//! Holds what Berth says of each run against what its jobs wrote themselves, and against the faults.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    time::Duration,
};

use berth_protocol::{
    api::{AttemptView, RunView, Status},
    attempt::Reason,
    time::Timestamp,
};

use super::{
    faults::{Blow, Fault},
    work::{ITEMS, Order, Shape},
};
use crate::support::{Berth, Runtime};

/// A shim may learn of a fault's effects only once a later fault has let go of it.
const AFTERMATH: Duration = Duration::from_secs(45);

struct Audit<'a> {
    berth: &'a Berth,
    blows: &'a [Blow],
    /// Those that no attempt has accounted for yet.
    records: BTreeSet<String>,
    endings: BTreeMap<String, usize>,
    wrongs: Vec<String>,
}

impl Audit<'_> {
    fn suffered(&self, run: &RunView, attempt: &AttemptView, fault: Fault) -> bool {
        let (from, to) = (attempt.started_at.unwrap_or(run.submitted_at), attempt.finished_at.unwrap_or(Timestamp(0)));
        let on_its_host = |blow: &&Blow| blow.fault == fault && blow.host.as_ref() == Some(&attempt.host);
        self.blows
            .iter()
            .filter(on_its_host)
            .any(|blow| blow.during.start <= to && from <= blow.during.end.after(AFTERMATH))
    }

    fn check_attempt(
        &mut self,
        order: &Order,
        run: &RunView,
        rank: usize,
        attempt: &AttemptView,
    ) -> Result<(), String> {
        let file = format!("record.{}.{}", run.jobs[rank].id, attempt.number);
        self.records.remove(&file);
        let (record, reason) = (self.berth.read(&file), attempt.reason.ok_or("it has not ended")?);
        *self.endings.entry(format!("{reason:?}")).or_default() += 1;
        let all: String = (1..=order.lines).map(|line| format!("{line}\n")).collect();
        let whole = format!("began\n{all}ended\n");
        if !whole.starts_with(&record) {
            return Err(format!("it ran twice: {record:?}"));
        }
        let has_cause = match reason {
            Reason::Exited => record == whole && attempt.exit_code == Some(order.exit_code),
            Reason::Interrupted => {
                order.runtime == Runtime::Docker && self.suffered(run, attempt, Fault::RestartDocker)
            }
            Reason::GpuFailed => order.shape == Shape::OnGpus && self.suffered(run, attempt, Fault::Gpu),
            Reason::PeerEnded => order.shape == Shape::Gang,
            Reason::StoppedByUser => order.is_stop_asked,
            _ => false,
        };
        if !has_cause {
            return Err(format!("nothing accounts for its ending; it wrote {record:?}"));
        }

        let (number, rank) = (attempt.number.to_string(), rank.to_string());
        let log = self.berth.run(&["logs", &run.id.to_string(), "--job", &rank, "--attempt", &number]).exits(0);
        if log.stderr.contains("were dropped") && self.suffered(run, attempt, Fault::FullDisk) {
            *self.endings.entry("with a marked gap in the log".into()).or_default() += 1;
            return Ok(());
        }
        // Each line is printed before it is recorded. A shell may add a word on the signal that ended its `sleep`.
        let (text, recorded) = (log.text(), record.trim_start_matches("began\n").trim_end_matches("ended\n"));
        let is_whole = if reason == Reason::Exited { text == all } else { text.starts_with(recorded) };
        is_whole.then_some(()).ok_or_else(|| format!("its log is {text:?}, and it wrote {record:?}. {}", log.stderr))
    }

    fn check_run(&mut self, order: &Order, run: &RunView) {
        let expected = (if order.exit_code == 0 { Status::Succeeded } else { Status::Failed }, Some(order.exit_code));
        if (run.status, run.exit_code) != expected && !(order.is_stop_asked && run.status == Status::Stopped) {
            self.wrongs.push(format!("{order:?} is {}: {}", run.status, run.message));
        }
        for (rank, job) in run.jobs.iter().enumerate() {
            let exits = job.attempts.iter().filter(|attempt| attempt.reason == Some(Reason::Exited)).count();
            // A rank that has finished runs again with a gang whose other rank was interrupted.
            if exits > 1 && order.shape != Shape::Gang || exits == 0 && run.status != Status::Stopped {
                self.wrongs.push(format!("{} ran to its end {exits} times", run.name));
            }
            for attempt in &job.attempts {
                if let Err(wrong) = self.check_attempt(order, run, rank, attempt) {
                    self.wrongs.push(format!("{order:?}, {attempt:?}: {wrong}"));
                }
            }
        }
    }
}

pub fn check(berth: &Berth, orders: &[Order], blows: &[Blow]) {
    let names = fs::read_dir(&berth.out).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let records = names.filter(|name| name.starts_with("record.")).collect();
    let mut audit = Audit { berth, blows, records, endings: BTreeMap::new(), wrongs: Vec::new() };
    let list =
        |more: &[&str]| serde_json::from_value::<Vec<RunView>>(berth.json(&[&["ps", "-a"], more].concat())).unwrap();
    let runs = list(&[]);
    for order in orders {
        match runs.iter().filter(|run| run.name == order.name).collect::<Vec<_>>()[..] {
            [] if !order.is_accepted => {}
            [array] if order.shape == Shape::Array => {
                let items = list(&["--of", &order.name]);
                assert!(order.is_stop_asked || array.status == Status::Succeeded && items.len() == ITEMS, "{array:?}");
                items.iter().for_each(|item| audit.check_run(order, item));
            }
            [run] => audit.check_run(order, run),
            ref found => audit.wrongs.push(format!("{order:?} made {} runs", found.len())),
        }
    }
    let accepted = orders.iter().filter(|order| order.is_accepted).count();
    println!("{} faults; {accepted} of {} runs accepted; attempts: {:?}", blows.len(), orders.len(), audit.endings);
    audit.wrongs.extend(audit.records.iter().map(|record| format!("Berth knows of no attempt that wrote {record}")));
    audit.wrongs.extend(berth.read("clashes").lines().map(Into::into));
    assert!(audit.wrongs.is_empty(), "{}", audit.wrongs.join("\n"));
}
