//! `berth volume`

use berth_config::shorthand;
use berth_protocol::{
    api::{Revision, RevisionQuery},
    volume::{Storage, VolumeSpec, VolumeStatus, VolumeView},
};

use crate::{
    client::{Call, segment},
    failure::{Failure, Result},
    session::Session,
    table::{self, cell, or_dash},
    terminal,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print the list as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List them, with the runs that use each, which is the default
    List,
    /// Create one: a folder that the shim keeps, an NFS export, or a block device
    Create {
        name: String,
        /// Mount this export
        #[arg(long, value_name = "SERVER:/PATH")]
        nfs: Option<String>,
        /// Its options, as for `mount -o`
        #[arg(long, requires = "nfs")]
        options: Option<String>,
        /// Mount this device, which is formatted only if every byte of it is zero
        #[arg(long, value_name = "PATH", conflicts_with = "nfs")]
        device: Option<String>,
        /// The host that it lives on, where there are several
        #[arg(long)]
        host: Option<String>,
    },
    /// Delete ones that no unfinished run uses. A folder is erased, as is what Berth has made at a provider; any other keeps its data
    Delete {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
}

pub async fn run(Arguments { action, json }: Arguments) -> Result<()> {
    let mut session = Session::open().await?;
    match action.unwrap_or(Action::List) {
        Action::List => {
            let volumes: Vec<VolumeView> = session.call(&Call::get(session.project_path("volumes"))).await?;
            let row = |volume: &VolumeView| {
                let runs = or_dash(Some(volume.runs.join(", ")).filter(|runs| !runs.is_empty()));
                [
                    cell(&volume.name),
                    cell(&volume.storage),
                    cell(volume.status),
                    or_dash(volume.host.as_ref()),
                    cell(volume.mounts),
                    cell(table::ago(volume.created_at)),
                    runs,
                ]
            };
            let header = ["NAME", "STORAGE", "STATUS", "HOST", "MOUNTS", "CREATED", "RUNS"];
            volumes.iter().for_each(|it| {
                it.problem.iter().for_each(|problem| terminal::warn(format_args!("{}: {problem}", it.name)))
            });
            if json {
                terminal::print_json(&volumes)
            } else {
                terminal::print(table::render(header, volumes.iter().map(row)))
            }
        }
        Action::Create { name, nfs, options, device, host } => {
            let nfs = nfs.map(|export| shorthand::nfs(&export, options)).transpose().map_err(Failure::usage)?;
            let storage = nfs.or(device.map(|path| Storage::Device { path })).unwrap_or_default();
            create(&mut session, &VolumeSpec { name, storage, host }).await
        }
        Action::Delete { names, yes } => delete(&mut session, &names, yes).await,
    }
}

pub async fn create(session: &mut Session, spec: &VolumeSpec) -> Result<()> {
    let mut volume: VolumeView = session.call(&Call::post(session.project_path("volumes"), spec)).await?;
    (volume.status == VolumeStatus::Creating)
        .then(|| terminal::say(format_args!("waiting for the volume {}", volume.name)));
    let mut query = RevisionQuery { seen: None, timeout: None };
    while volume.status == VolumeStatus::Creating {
        query.seen = Some(session.call::<Revision>(&Call::query("/revision", &query)).await?.revision);
        let all: Vec<VolumeView> = session.call(&Call::get(session.project_path("volumes"))).await?;
        volume = all.into_iter().find(|it| it.id == volume.id).ok_or_else(|| Failure::own("it has been deleted"))?;
    }
    if volume.status != VolumeStatus::Ready {
        let failure =
            Failure::own(format!("the volume {} has failed: {}", volume.name, volume.problem.unwrap_or_default()));
        return Err(failure.hint(format!("mend that, run `berth volume delete {}`, and apply it again", volume.name)));
    }
    let remark = if matches!(volume.storage, Storage::Folder | Storage::Cloud(_)) {
        ""
    } else {
        ", which its first job will check"
    };
    terminal::say(format_args!(
        "the volume {0} is ready ({1}{remark}); mount it with `{0}:/PATH`",
        volume.name, volume.storage
    ));
    Ok(())
}

pub async fn delete(session: &mut Session, names: &[String], yes: bool) -> Result<()> {
    terminal::confirm(
        &format!("Delete {}? A folder is erased, as is what Berth has made at a provider.", names.join(", ")),
        yes,
    )
    .await?;
    for name in names {
        let volume: VolumeView =
            session.call(&Call::delete(session.project_path(&format!("volumes/{}", segment(name))))).await?;
        let remark = if volume.storage == Storage::Folder {
            String::new()
        } else if volume.storage.cloud().is_some_and(|it| it.volume_id.is_none()) {
            "; `berth volume` lists it until its provider says that it is gone".into()
        } else {
            format!("; its data is still on the {}", volume.storage)
        };
        terminal::say(format_args!("deleted {name}{remark}"));
    }
    Ok(())
}
