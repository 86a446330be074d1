//! Decides how an attempt ended, from what its runner and its runtime left behind.

use std::time::Duration;

use berth_protocol::{
    attempt::{Outcome, Reason},
    runner::{Exit, Record, StopCause},
    time::Timestamp,
    units::{show_duration, show_mib},
};
use nix::sys::signal::Signal;

use crate::journal::Entry;

/// What the runtime saw of the runner's end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remains {
    pub exit_code: Option<i32>,
    pub out_of_memory: bool,
    pub container_vanished: bool,
}

impl Remains {
    /// By one of the signals with which Docker stops a container.
    pub fn was_killed(&self) -> bool {
        [Signal::SIGTERM, Signal::SIGKILL].iter().any(|signal| self.exit_code == Some(128 + *signal as i32))
    }
}

pub struct Evidence<'a> {
    pub entry: &'a Entry,
    pub record: &'a Record,
    pub remains: Remains,
    pub has_rebooted: bool,
    pub stop_ordered: bool,
    pub log_size: u64,
    pub now: Timestamp,
}

pub fn judge(evidence: &Evidence) -> Outcome {
    let exit = evidence.record.exit.as_ref();
    let (reason, message) = cause(evidence);
    // Without a record the code is the runner's own, which says nothing of an interrupted job.
    let runners_code = evidence.remains.exit_code.filter(|_| reason != Reason::Interrupted);
    Outcome {
        exit_code: exit.map(|exit| exit.code).or(runners_code),
        started_at: evidence.record.started_at,
        log_size: exit.map_or(evidence.log_size, |exit| exit.log_size),
        ..Outcome::without_exit(reason, message, exit.map_or(evidence.now, |exit| exit.at))
    }
}

fn cause(evidence: &Evidence) -> (Reason, String) {
    let Evidence { entry, record, remains, .. } = evidence;
    let exit = record.exit.as_ref();
    let starved = remains.out_of_memory || exit.is_some_and(|exit| exit.out_of_memory);
    let interrupted = |message: &str| (Reason::Interrupted, message.to_owned());
    match (record.stop, exit) {
        (Some(StopCause::LeaseExpired), _) => {
            interrupted("stopped itself, having had no word from the coordinator for `lost_after`")
        }
        (_, Some(Exit { start_error: Some(message), .. })) => (Reason::StartFailed, message.clone()),
        (Some(StopCause::Requested), _) => (Reason::StoppedByUser, with_ending("stopped on request", exit)),
        (Some(StopCause::Inactivity), _) => {
            (Reason::Inactivity, "nobody was connected for its `inactivity_duration`".into())
        }
        (Some(StopCause::MaxDuration), _) => {
            let limit = entry.max_duration.map(|limit| format!(" of {}", show_duration(Duration::from_secs(limit))));
            (Reason::MaxDuration, format!("reached its time limit{} (`max_duration`)", limit.unwrap_or_default()))
        }
        (Some(StopCause::Signalled), _) => {
            interrupted("stopped from outside Berth, as when its host or Docker shuts down")
        }
        (None, Some(exit)) if exit.code == 0 || !starved => (Reason::Exited, ending(exit)),
        _ if starved => match entry.memory_limit_mib {
            Some(limit) => (Reason::OutOfMemory, format!("ran out of memory: its limit is {}", show_mib(limit))),
            None => (Reason::OutOfMemory, "ran out of memory: it has no limit, and its host had none left".into()),
        },
        _ if evidence.stop_ordered => (Reason::StoppedByUser, "stopped on request".into()),
        _ if evidence.has_rebooted => interrupted("its host restarted"),
        _ if remains.container_vanished => interrupted("its container was removed from outside Berth"),
        _ => match (record.started_at, remains.exit_code) {
            (None, Some(code)) if !remains.was_killed() => {
                (Reason::StartFailed, format!("its runner ended with code {code} before the job began"))
            }
            // The runner passes the job's code on even when it cannot write its record. 125 is its own failure.
            (Some(_), Some(code @ (0..=124 | 126..=128))) => (Reason::Exited, format!("exited with code {code}")),
            _ => interrupted("killed from outside Berth, as when its host or Docker restarts"),
        },
    }
}

fn ending(exit: &Exit) -> String {
    match exit.signal.map(|number| Signal::try_from(number).map_err(|_| number)) {
        Some(Ok(signal)) => format!("killed by {signal}"),
        Some(Err(number)) => format!("killed by signal {number}"),
        None => format!("exited with code {}", exit.code),
    }
}

fn with_ending(text: &str, exit: Option<&Exit>) -> String {
    exit.map_or_else(|| text.into(), |exit| format!("{text}; {}", ending(exit)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::Place;

    #[test]
    fn each_ending_gets_its_cause_and_code() {
        use {
            Reason::*,
            StopCause::{Requested, Signalled},
        };
        let entry = Entry {
            origin: None,
            run_name: "a".into(),
            allocation: Default::default(),
            place: Place::Host { runner: None, cgroups: Vec::new() },
            boot_id: String::new(),
            memory_limit_mib: Some(64),
            stop_duration: 1,
            max_duration: None,
            lost_after: None,
            utilization_policy: None,
            replica: None,
            verdict: None,
            trimmed: 0,
            outcome: None,
        };
        // (case, recorded stop, recorded code, runtime's code, OOM kill seen, reason, code)
        let cases = [
            ("a plain failure", None, Some(9), Some(9), false, Exited, Some(9)),
            ("a child starved, and the job coped", None, Some(0), Some(0), true, Exited, Some(0)),
            ("the job starved", None, Some(137), Some(137), true, OutOfMemory, Some(137)),
            ("the runner starved", None, None, Some(137), true, OutOfMemory, Some(137)),
            ("a clean exit on a stop", Some(Requested), Some(0), None, false, StoppedByUser, Some(0)),
            ("a clean exit at shutdown is no success", Some(Signalled), Some(0), None, false, Interrupted, Some(0)),
            ("docker kill", None, None, Some(137), false, Interrupted, None),
            ("a record that could not be written", None, None, Some(3), false, Exited, Some(3)),
            ("nothing is left", None, None, None, false, Interrupted, None),
            ("killed before the job began", None, None, Some(137), false, Interrupted, None),
            ("a runner that broke before the job began", None, None, Some(125), false, StartFailed, Some(125)),
        ];
        for (case, stop, recorded, exit_code, out_of_memory, reason, code) in cases {
            let now = Timestamp(0);
            let exit = |code| Exit {
                code,
                signal: None,
                start_error: None,
                out_of_memory: false,
                all_gone: true,
                at: now,
                log_size: 0,
            };
            let started_at = (!case.ends_with("before the job began")).then_some(now);
            let record = Record { started_at, gaps: Vec::new(), stop, exit: recorded.map(exit) };
            let remains = Remains { exit_code, out_of_memory, container_vanished: false };
            let outcome = judge(&Evidence {
                entry: &entry,
                record: &record,
                remains,
                has_rebooted: false,
                stop_ordered: false,
                log_size: 0,
                now,
            });
            assert_eq!((outcome.reason, outcome.exit_code), (reason, code), "{case}");
        }
    }
}
