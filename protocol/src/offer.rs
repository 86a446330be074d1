//! What providers rent, and the terms by which runs and fleets narrow that down.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    resources::{Arch, Vendor},
    units::{show_count, show_mib},
};

/// In `backends`, these stand for hosts that are not rented.
pub const OWN_BACKENDS: [&str; 3] = ["remote", "local", "ssh"];
pub const MAX_TAGS: usize = 25;
const MAX_NAMES: usize = 100;

/// US dollars, as a number. It is kept in millionths, so that it has an order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(into = "f64", try_from = "f64")]
#[schema(value_type = f64)]
pub struct Dollars(u64);

impl TryFrom<f64> for Dollars {
    type Error = &'static str;

    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "its range is checked")]
    fn try_from(dollars: f64) -> Result<Self, Self::Error> {
        let millionths = (0.0..=1e9).contains(&dollars).then(|| (dollars * 1e6).round() as u64);
        millionths.map(Self).ok_or("an amount must be from zero to a billion dollars")
    }
}

impl Dollars {
    pub fn millionths(self) -> u64 {
        self.0
    }
}

impl From<Dollars> for f64 {
    fn from(dollars: Dollars) -> Self {
        dollars.0 as f64 / 1e6
    }
}

/// Small amounts keep four decimals.
pub fn show_dollars(dollars: f64) -> String {
    let fine = format!("${dollars:.4}");
    if dollars < 1.0 { fine.strip_suffix("00").unwrap_or(&fine).into() } else { format!("${dollars:.2}") }
}

impl fmt::Display for Dollars {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&show_dollars((*self).into()))
    }
}

/// One thing that a provider rents.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
pub struct Offer {
    /// Its name in `server.yml`.
    pub backend: String,
    pub region: String,
    pub availability_zone: Option<String>,
    pub instance_type: String,
    pub spot: bool,
    /// For an hour.
    pub price: Dollars,
    pub arch: Arch,
    pub cpus: u32,
    pub memory_mib: u64,
    pub gpus: Option<Cards>,
    /// With none, it is as large as is asked for.
    pub disk_gb: Option<u64>,
    /// False if the provider says that it has none left.
    pub available: bool,
    /// Several can be had on one network, for a multi-node run.
    pub networked: bool,
    /// It is only for those who name this reservation.
    pub reservation: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
pub struct Cards {
    pub vendor: Vendor,
    pub name: String,
    pub count: u32,
    /// Of one card.
    pub memory_mib: u64,
    #[schema(value_type = Option<Vec<u32>>)]
    pub compute_capability: Option<(u32, u32)>,
}

impl Offer {
    pub fn gpu_count(&self) -> u32 {
        self.gpus.as_ref().map_or(0, |cards| cards.count)
    }

    pub fn place(&self) -> &str {
        self.availability_zone.as_ref().unwrap_or(&self.region)
    }

    /// Such as `8 CPUs, 32GB, 1 × L4 (24GB)`.
    pub fn show_size(&self) -> String {
        let cards = self.gpus.iter().map(|it| format!(", {} × {} ({})", it.count, it.name, show_mib(it.memory_mib)));
        format!("{}, {}{}", show_count(self.cpus as usize, "CPU"), show_mib(self.memory_mib), cards.collect::<String>())
    }
}

/// Such as `g6.xlarge (spot) of aws in us-east-1a`.
impl fmt::Display for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spot = if self.spot { " (spot)" } else { "" };
        write!(f, "{}{spot} of {} in {}", self.instance_type, self.backend, self.place())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum SpotPolicy {
    Spot,
    OnDemand,
    /// Whichever is cheaper.
    Auto,
}

/// A list that is empty allows all. Names match in any case.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Terms {
    pub backends: Vec<String>,
    pub regions: Vec<String>,
    pub availability_zones: Vec<String>,
    pub instance_types: Vec<String>,
    /// A run with none takes its fleet's, and where neither has one it is `on-demand`.
    pub spot_policy: Option<SpotPolicy>,
    /// For an hour of one machine.
    pub max_price: Option<Dollars>,
    pub reservation: Option<String>,
}

fn lists(names: &[String], name: &str) -> bool {
    names.is_empty() || names.iter().any(|listed| listed.eq_ignore_ascii_case(name))
}

impl Terms {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn allows_backend(&self, name: &str) -> bool {
        lists(&self.backends, name)
    }

    pub fn allows(&self, offer: &Offer) -> bool {
        self.allows_backend(&offer.backend)
            && lists(&self.regions, &offer.region)
            && lists(&self.availability_zones, offer.place())
            && lists(&self.instance_types, &offer.instance_type)
            && self.spot_policy != Some(if offer.spot { SpotPolicy::OnDemand } else { SpotPolicy::Spot })
            && self.max_price.is_none_or(|most| offer.price <= most)
            && (self.reservation.is_none() || self.reservation == offer.reservation)
    }

    /// A host that is not rented costs nothing and is never taken back, but is in no region.
    pub fn allows_own_hosts(&self) -> bool {
        OWN_BACKENDS.iter().any(|name| self.allows_backend(name))
            && [&self.regions, &self.availability_zones, &self.instance_types].iter().all(|names| names.is_empty())
            && self.reservation.is_none()
    }

    /// With each key that `self` leaves out taken from `wider`.
    pub fn over(&self, wider: &Self) -> Self {
        let list = |of: fn(&Self) -> &Vec<String>| of(if of(self).is_empty() { wider } else { self }).clone();
        Self {
            backends: list(|it| &it.backends),
            regions: list(|it| &it.regions),
            availability_zones: list(|it| &it.availability_zones),
            instance_types: list(|it| &it.instance_types),
            spot_policy: self.spot_policy.or(wider.spot_policy),
            max_price: self.max_price.or(wider.max_price),
            reservation: self.reservation.clone().or(wider.reservation.clone()),
        }
    }

    pub fn validate(&self) -> Result<(), String> {
        let lists = [&self.backends, &self.regions, &self.availability_zones, &self.instance_types];
        let mut names = lists.into_iter().flatten().chain(&self.reservation);
        match names.find(|name| !(1..=200).contains(&name.len()) || name.contains(char::is_control)) {
            Some(name) => Err(format!("{name:.40?} names no backend, region, zone, instance type or reservation")),
            None if lists.iter().any(|list| list.len() > MAX_NAMES) => {
                Err(format!("a list of backends, regions, zones or instance types may have {MAX_NAMES} names"))
            }
            None => Ok(()),
        }
    }
}

pub type Tags = BTreeMap<String, String>;

/// What every provider takes, if need be after a change of spelling.
pub fn check_tags(tags: &Tags) -> Result<(), String> {
    let is_plain = |text: &str, more: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || more.contains(c));
    let is_valid = |(key, value): &(&String, &String)| {
        (1..=60).contains(&key.len())
            && is_plain(key, "_-.")
            && !key.to_lowercase().starts_with("berth")
            && value.len() <= 256
            && is_plain(value, " .:/=_-+@")
    };
    match tags.iter().find(|tag| !is_valid(tag)) {
        Some((key, _)) => Err(format!(
            "the tag {key:.70?} needs a key of up to 60 letters, digits or `_-.` that does not start with `berth`, and a value of up to 256 letters, digits, spaces or `.:/=_-+@`"
        )),
        None if tags.len() > MAX_TAGS => Err(format!("there may be {MAX_TAGS} `tags`")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_keep_their_cents_and_small_ones_more() {
        assert_eq!([0.0, 0.5, 0.0416, 12.288].map(show_dollars), ["$0.00", "$0.50", "$0.0416", "$12.29"]);
        assert!([-0.01, f64::NAN, 1e10].into_iter().all(|amount| Dollars::try_from(amount).is_err()));
    }
}
