//! One module for each page: it asks the API, and lays out the answers.

pub mod events;
pub mod host;
pub mod hosts;
pub mod members;
pub mod offers;
pub mod overview;
pub mod run;
pub mod runs;
pub mod services;
pub mod tokens;
pub mod usage;
pub mod volumes;
