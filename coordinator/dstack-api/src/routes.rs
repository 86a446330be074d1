//! One module for each group of dstack's routes.

pub mod apply;
pub mod events;
pub mod fleets;
pub mod logs;
pub mod metrics;
pub mod offers;
pub mod projects;
pub mod refused;
pub mod runs;
pub mod secrets;
pub mod uploads;
pub mod volumes;

use crate::error::{Error, Result};

/// How many things one request may name.
const MAX_NAMED: usize = 100;

fn check_count<T>(named: &[T]) -> Result<()> {
    if named.len() > MAX_NAMED { Err(Error::new(format!("one request may name {MAX_NAMED} things"))) } else { Ok(()) }
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::new(format!("the coordinator failed: {error}")))?
}
