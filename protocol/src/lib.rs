//! Everything that crosses a process boundary in Berth, written once: ids, specs, link messages,
//! API types, and the files that the CLI, the daemons and the runner share.

pub mod account;
pub mod api;
pub mod archive;
pub mod asset;
pub mod attempt;
pub mod cron;
pub mod daemon;
pub mod disk;
pub mod event;
pub mod feed;
pub mod fleet;
pub mod gateway;
pub mod host;
pub mod id;
pub mod items;
pub mod join;
pub mod log;
pub mod message;
pub mod metrics;
pub mod offer;
pub mod overview;
pub mod pause;
pub mod policy;
pub mod renting;
pub mod resources;
pub mod runner;
pub mod secret;
pub mod serving;
pub mod session;
pub mod settings;
pub mod slots;
pub mod socket;
pub mod spec;
pub mod time;
pub mod units;
pub mod upload;
pub mod visit;
pub mod volume;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
