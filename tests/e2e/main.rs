//! Black-box tests of the built programs.
//!
//! A test's path says what it needs, as docs/testing.md lists. `tests/run` skips and names the ones
//! that this machine cannot run; here they fail.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, reason = "the helpers of tests fail by panicking too")]

/// Makes a test for each runtime from each function.
macro_rules! on_both_runtimes {
    ($($name:ident),* $(,)?) => {
        mod host {
            $(#[test] fn $name() { super::$name(crate::support::Runtime::Host) })*
        }
        mod docker {
            $(#[test] fn $name() { super::$name(crate::support::Runtime::Docker) })*
        }
    };
}

mod access;
mod admission;
mod api;
mod arrays;
mod attach;
mod backups;
mod boots;
mod browser;
mod buckets;
mod chains;
mod commands;
mod containers;
mod corpus;
mod crashes;
mod daemons;
mod dialects;
mod dockerd;
mod dstack;
mod events;
mod failover;
mod files;
mod fleets;
mod formats;
mod gangs;
mod gateways;
mod gpus;
mod health;
mod hosts;
mod images;
mod install;
mod jobs;
mod joining;
mod kubernetes;
mod leaks;
mod logins;
mod logs;
mod metrics;
mod openapi;
mod overview;
mod packages;
mod proxy;
mod queue;
mod recovery;
mod reference;
mod renting;
mod repos;
mod retention;
mod root;
mod scheduler;
mod secrets;
mod services;
mod setbacks;
mod simulate;
mod soak;
mod ssh;
#[path = "../support/mod.rs"]
mod support;
mod vendors;
mod visits;
mod volumes;

/// Says that the job is up, and holds it until the test makes the file `go`.
const HOLD: &str = "touch $OUT/up; until [ -e $OUT/go ]; do sleep 0.05; done";

/// Counts in its output and in `$OUT/$BERTH_RUN_NAME` alike, until the test makes the file `go`.
const COUNT: &str =
    "i=0; until [ -e $OUT/go ]; do i=$((i+1)); echo $i; echo $i >>$OUT/$BERTH_RUN_NAME; sleep 0.05; done";

/// What a run's JSON says of its end.
fn ending(run: &serde_json::Value) -> serde_json::Value {
    serde_json::json!([run["status"], run["reason"], run["exit_code"], run["attempts"]])
}
