//! How a fleet grows and shrinks, and what users see of rented machines and their cost.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    offer::{Dollars, Offer, Tags, Terms, check_tags},
    resources::Resources,
    spec::{MAX_SECONDS, check_resources},
    time::Timestamp,
};

pub const DEFAULT_IDLE: Duration = Duration::from_secs(300);
pub const MAX_FLEET_NODES: u32 = 10_000;
pub const MAX_OFFERS: usize = 10_000;

/// A fleet's part in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Renting {
    pub nodes: Nodes,
    pub terms: Terms,
    /// Each range must hold what the whole machine has.
    pub resources: Resources,
    /// Seconds with no job after which a machine is given back.
    pub idle_duration: Option<u64>,
    pub tags: Tags,
    pub host_jobs: bool,
    /// For all that the fleet has ever cost.
    pub max_cost: Option<Dollars>,
}

/// Only hosts that are rented count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Nodes {
    pub min: u32,
    /// Rented once, when it is applied.
    pub target: Option<u32>,
    pub max: Option<u32>,
}

impl Renting {
    pub fn validate(&self) -> Result<(), String> {
        let Nodes { min, target, max } = self.nodes;
        let (target, max) = (target.unwrap_or(min), max.unwrap_or(u32::MAX));
        if min > target || target > max.min(MAX_FLEET_NODES) {
            return Err(format!(
                "`nodes` needs `min`, `target` and `max` in that order, and may start with {MAX_FLEET_NODES} at most"
            ));
        }
        if self.idle_duration > Some(MAX_SECONDS) {
            return Err("`idle_duration` may be ten years at most".into());
        }
        check_resources(&self.resources).map_err(|invalid| invalid.to_string())?;
        self.terms.validate().and(check_tags(&self.tags))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum CreationPolicy {
    /// Nothing is rented for it.
    Reuse,
    #[default]
    ReuseOrCreate,
}

/// In dollars, by the prices of the offers. Disks and traffic are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Spending {
    /// So far.
    pub cost: f64,
    /// For an hour, as of now.
    pub price: f64,
    pub max_cost: Option<Dollars>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct SpendingCap {
    /// Null lifts it.
    pub max_cost: Option<Dollars>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RentalView {
    pub offer: Offer,
    /// The provider's own, once that is known.
    pub instance_id: Option<String>,
    pub ordered_at: Timestamp,
    pub idle_since: Option<Timestamp>,
    pub cost: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct OfferQuery {
    pub resources: Resources,
    /// With no `spot_policy`, both kinds.
    pub terms: Terms,
    /// The upper bounds of `resources` count too, as they do in a fleet's file.
    pub is_for_a_fleet: bool,
    /// Only what one of these would rent.
    pub fleets: Vec<String>,
    /// At most 10,000, which is the default.
    pub limit: Option<usize>,
    /// Also list the hosts that there are already.
    pub with_hosts: bool,
}

/// A host that is large enough, and that the caller may use.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct HostOffer {
    pub host: crate::api::HostView,
    pub has_room: bool,
}

/// Cheapest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct OfferList {
    /// At most 100, and those with room first.
    pub hosts: Vec<HostOffer>,
    pub offers: Vec<Offer>,
    /// Those past the limit too.
    pub total: usize,
    /// Of backends whose offers are missing or old.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BackendView {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    /// Null until it has answered.
    pub offers: Option<usize>,
    pub machines: usize,
    /// What marks this coordinator's things there, as the start of a name or a tag.
    pub label: String,
    /// The ids of this coordinator's things that it does not want, until the provider says that they are gone.
    pub strays: Vec<String>,
    /// The ids of things that were made since the backup from which this coordinator was restored. They are left alone.
    pub orphans: Vec<String>,
    pub problems: Vec<String>,
}
