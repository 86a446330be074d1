//! What goes from the core to the store, and what comes back at a start.

use std::collections::{BTreeMap, BTreeSet};

use berth_protocol::{
    event::Entry,
    id::{HostId, RunId, VolumeId},
    message::Down,
    policy::Policy,
};

use crate::{
    accounts::{Ledger, Quota},
    fleets::Fleet,
    gateways::Gateway,
    host::HostRecord,
    people::{Project, User},
    recollection::Recollection,
    rent::{Mark, Purse},
    run::Run,
    volumes::Volume,
};

/// What must be committed, and then sent.
#[derive(Debug, Default)]
pub struct Changes {
    pub runs: Vec<Run>,
    /// For each of `runs`, how much of its history is new.
    pub(crate) fresh_history: Vec<usize>,
    /// The events that are in no run's history.
    pub(crate) deeds: Vec<Entry>,
    /// Those of `runs` whose spec is not stored yet.
    pub submitted: BTreeSet<RunId>,
    /// Those whose spec has changed.
    pub respecified: BTreeSet<RunId>,
    pub has_new_routes: bool,
    /// There may be something new to ask of a provider.
    pub has_errands: bool,
    pub hosts: Vec<HostRecord>,
    /// Rented ones, of which nothing is kept.
    pub gone_hosts: Vec<HostId>,
    pub mark: Option<Mark>,
    /// In these eight, `None` is for one that is gone.
    pub purses: BTreeMap<String, Option<Purse>>,
    pub users: BTreeMap<String, Option<User>>,
    pub projects: BTreeMap<String, Option<Project>>,
    pub policies: BTreeMap<String, Option<Policy>>,
    pub recollections: BTreeMap<RunId, Option<Recollection>>,
    pub fleets: BTreeMap<String, Option<Fleet>>,
    pub volumes: BTreeMap<VolumeId, Option<Volume>>,
    pub gateways: BTreeMap<String, Option<Gateway>>,
    pub ledgers: BTreeMap<String, Ledger>,
    pub quotas: Vec<Quota>,
    pub messages: Vec<(HostId, Down)>,
}

impl Changes {
    pub fn has_nothing_to_store(&self) -> bool {
        self.runs.is_empty()
            && self.hosts.is_empty()
            && self.gone_hosts.is_empty()
            && self.mark.is_none()
            && self.purses.is_empty()
            && self.fleets.is_empty()
            && self.volumes.is_empty()
            && self.quotas.is_empty()
            && self.gateways.is_empty()
            && self.users.is_empty()
            && self.projects.is_empty()
            && self.policies.is_empty()
            && self.deeds.is_empty()
            && self.recollections.is_empty()
    }
}

/// What a store holds that the core needs.
#[derive(Default)]
pub struct Snapshot {
    pub last_sequence: i64,
    pub mark: Mark,
    pub purses: Vec<Purse>,
    pub users: Vec<User>,
    pub projects: Vec<Project>,
    pub policies: Vec<Policy>,
    pub recollections: Vec<Recollection>,
    pub fleets: Vec<Fleet>,
    pub hosts: Vec<HostRecord>,
    pub volumes: Vec<Volume>,
    pub gateways: Vec<Gateway>,
    pub ledgers: Vec<Ledger>,
    pub quotas: Vec<Quota>,
    /// The unfinished ones.
    pub runs: Vec<Run>,
}
