//! The values that `user`, `project` and `token` share.

use std::{collections::BTreeMap, str::FromStr};

use berth_protocol::account::Role;

use crate::table::{Cell, or_dash};

/// A value, or `off` to clear it.
#[derive(Clone)]
pub struct OrOff<T>(pub Option<T>);

pub fn or_off<T: FromStr<Err: ToString>>(text: &str) -> Result<OrOff<T>, String> {
    (text != "off").then(|| text.parse().map_err(|error: T::Err| error.to_string())).transpose().map(OrOff)
}

pub fn quota(text: &str) -> Result<OrOff<f64>, &'static str> {
    or_off::<f64>(text).ok().filter(|gpus| gpus.0.is_none_or(f64::is_finite)).ok_or("write a number of GPUs, or `off`")
}

pub fn show_quota(gpus: Option<f64>) -> String {
    gpus.map_or("no GPU quota".into(), |gpus| format!("a GPU quota of {gpus}"))
}

pub fn show_roles(roles: &BTreeMap<String, Role>) -> Cell {
    let all: Vec<_> = roles.iter().map(|(name, role)| format!("{name} ({role})")).collect();
    or_dash((!all.is_empty()).then(|| all.join(", ")))
}
