//! `berth server backup` and `berth server restore`, which work on this machine's settings and need no coordinator.

use std::path::Path;

use berth_protocol::{daemon::Lock, units::show_bytes};
use berth_server::Database;

use crate::{
    embedded::Home,
    failure::{Failure, Result},
    session,
    table::local_time,
    terminal,
};

fn home() -> Result<Home> {
    if session::variable("BERTH_SERVER").is_some() {
        let failure = Failure::usage("this works on a coordinator's own machine, and BERTH_SERVER names another");
        return Err(failure.advise("unset it, and set BERTH_HOME to the coordinator's home"));
    }
    Home::find()
}

/// sqlx repeats a cause in the error that wraps it.
fn failure(deed: &str, file: &Path, error: &anyhow::Error) -> Failure {
    let cause = if error.chain().len() > 1 { format!(": {}", error.root_cause()) } else { String::new() };
    Failure::own(format!("cannot {deed} {}: {error}{cause}", file.display()))
}

pub async fn back_up(file: &Path, with_keys: bool) -> Result<()> {
    if file.symlink_metadata().is_ok() {
        return Err(Failure::usage(format!("{} exists", file.display())).advise("choose a new name for each backup"));
    }
    let home = home()?;
    let places = home.places(&home.settings()?)?;
    if matches!(&places.database, Database::Sqlite(path) if matches!(path.try_exists(), Ok(false))) {
        let failure = Failure::usage(format!("no coordinator has run from {}", home.path.display()));
        return Err(failure.advise("set BERTH_HOME to the coordinator's home; a package's is /var/lib/berth"));
    }
    berth_server::backup::back_up(&places, file, with_keys)
        .await
        .map_err(|error| failure("back up to", file, &error))?;
    let keys = match with_keys {
        true => "it opens every secret, so guard it".into(),
        false => format!("a restore also needs {}", places.secrets_key.display()),
    };
    terminal::say(format_args!("wrote {} to {}; {keys}", show_bytes(file.metadata()?.len()), file.display()));
    places.bucket.inspect(|_| terminal::say("what is in `storage` is not in the backup"));
    Ok(())
}

pub async fn restore(file: &Path, force: bool) -> Result<()> {
    let home = home()?;
    let (_starting, places) = (home.start_lock().await?, home.places(&home.settings()?)?);
    let lock = Lock::take(&places.state, false).map_err(|error| Home::unusable(&places.state, &error))?;
    let _lock = lock.ok_or_else(|| {
        Failure::usage("the coordinator is running")
            .advise("end it with `berth server stop`, or `systemctl stop berth-server`; jobs go on")
    })?;
    let restored =
        berth_server::backup::restore(&places, file, force).await.map_err(|error| failure("restore", file, &error))?;
    terminal::say(format_args!(
        "restored the backup of {}; nothing is placed until its hosts have reported",
        local_time(restored.made_at)
    ));
    restored
        .replaced
        .inspect(|copy| terminal::say(format_args!("the database that it replaced is in {}", copy.display())));
    if !restored.has_key {
        terminal::warn(format_args!(
            "put the backup's key at {} before the start: its secrets, and the keys that hosts know it by, need it",
            places.secrets_key.display()
        ));
    }
    Ok(())
}
