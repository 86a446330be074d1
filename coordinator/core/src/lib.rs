//! The coordinator's state machine and scheduler: synchronous, with no I/O and no clock.
//!
//! The server hands a [`Cluster`] its inputs, each with the time, calls [`Cluster::schedule`], and
//! takes the [`Changes`]. It commits those before it sends their messages or answers anyone, so a
//! crash at any point leaves a store from which [`Cluster::restore`] carries on.

mod accounts;
mod admission;
mod attempts;
mod bookkeeping;
mod changes;
mod cluster;
mod demand;
mod events;
mod explain;
mod families;
mod fleets;
mod fragmentation;
mod gateways;
mod goals;
mod gpu;
mod holds;
mod host;
mod index;
mod matching;
mod membership;
mod overview;
mod people;
mod placement;
mod policies;
mod preemption;
mod queue;
mod recollection;
mod refusals;
mod rent;
mod reports;
mod retry;
mod rollout;
mod room;
mod run;
mod scaling;
mod schedule;
mod service;
mod sessions;
mod sign_on;
mod submission;
mod tending;
mod topology;
mod turns;
mod versions;
mod volumes;

pub use accounts::{Ledger, Quota};
pub use admission::Token;
pub use changes::{Changes, Snapshot};
pub use cluster::{Cluster, Settings};
pub use fleets::Fleet;
pub use gateways::Gateway;
pub use host::HostRecord;
pub use membership::no_such_account;
pub use people::{AccessToken, People, Project, User};
pub use refusals::Refusal;
pub use rent::{Agenda, Attachment, Backend, Commission, LINK_USER, Lodging, Mark, Purse, Survey, VolumeCommission};
pub use run::{Attempt, Job, Run};
pub use sign_on::Identity;
pub use submission::NewRun;
pub use versions::NewVersion;
pub use volumes::Volume;

#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
