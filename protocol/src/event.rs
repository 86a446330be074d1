//! The record of who did what, and of each change of state.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{id::RunId, time::Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Topic {
    Run,
    Host,
    Fleet,
    Backend,
    Gateway,
    Volume,
    Secret,
    User,
    Project,
    Server,
}

impl std::fmt::Display for Topic {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Entry {
    /// Grows with each one. It is 0 until it is stored.
    pub sequence: i64,
    pub at: Timestamp,
    /// Null for what Berth did or saw.
    pub user: Option<String>,
    /// Null for what concerns the whole coordinator.
    pub project: Option<String>,
    #[serde(rename = "type")]
    pub topic: Topic,
    /// Of the run, the host and so on.
    pub name: String,
    /// Of a run, whose name may be another's by now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<RunId>,
    /// One word: a new status, or a deed such as `submitted`.
    pub action: String,
    pub message: String,
}

impl Entry {
    pub fn new(topic: Topic, name: &str, action: &str, at: Timestamp) -> Self {
        let (name, action) = (name.into(), action.into());
        Self { sequence: 0, at, user: None, project: None, topic, name, run: None, action, message: String::new() }
    }

    pub fn within(self, project: &str) -> Self {
        Self { project: Some(project.into()), ..self }
    }

    pub fn of_run(self, run: RunId) -> Self {
        Self { run: Some(run), ..self }
    }

    pub fn saying(self, message: impl Into<String>) -> Self {
        Self { message: message.into(), ..self }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct EventQuery {
    pub project: Option<String>,
    /// Who did it.
    pub user: Option<String>,
    #[serde(rename = "type")]
    #[param(inline)]
    pub topic: Option<Topic>,
    pub name: Option<String>,
    pub since: Option<Timestamp>,
    /// The first ones after this `sequence`, in place of the newest.
    pub after: Option<i64>,
    /// Only those before this `sequence`.
    pub before: Option<i64>,
    /// At most 1000, which is the default.
    pub limit: Option<u32>,
    /// Wait up to so many seconds for there to be one. At most 60.
    pub wait: u64,
}
