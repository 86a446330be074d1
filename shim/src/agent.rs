//! Keeps a link to the coordinator, and turns its messages into orders for attempts.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use berth_link::{Event, Link};
use berth_protocol::{
    attempt::{Goal, Outcome, Reason},
    id::{AttemptId, VolumeId},
    join::Rejection,
    message::{Down, Purpose, Up},
    pause,
    time::Timestamp,
};

use crate::{Shim, addresses, attempt, blocking, carrier::Carrier, folder::remove_tree, runtime::eraser};

const RECALLED_AT_ONCE: usize = 1000;
/// How long a removed host waits for its jobs to die.
const LAST_ORDERS_LIMIT: Duration = Duration::from_secs(30);

/// Returns when the coordinator will not have this host.
pub async fn stay_linked(shim: Arc<Shim>, mut carrier: Carrier) -> anyhow::Error {
    let (mut backoff, mut complaint, mut next) = (carrier.backoff(), String::new(), None);
    let refusal = loop {
        let linked = if let Some(link) = next.take() { Ok(link) } else { carrier.link().await };
        let since = Instant::now();
        let ended = match linked {
            Ok(link) => {
                tracing::info!("linked to the coordinator");
                tokio::select! {
                    error = serve(&shim, link) => Err(error),
                    newer = newer_link(&mut carrier) => newer,
                }
            }
            Err(error) => Err(error),
        };
        shim.board.unlink();
        match ended {
            Ok(link) => next = Some(link),
            Err(error) if error.downcast_ref() == Some(&Rejection::Renew) => end_jobs(&shim).await,
            Err(error) if error.is::<Rejection>() => break error,
            Err(error) => {
                if std::mem::replace(&mut complaint, error.to_string()) != complaint {
                    tracing::warn!("{complaint}");
                }
                tokio::time::sleep(backoff.next(since.elapsed())).await;
            }
        }
    };
    if refusal.downcast_ref() == Some(&Rejection::Removed) {
        end_jobs(&shim).await;
    }
    refusal
}

/// For a host that was removed. Their runs may be starting elsewhere.
async fn end_jobs(shim: &Shim) {
    let _ = tokio::time::timeout(LAST_ORDERS_LIMIT, shim.board.abort_all()).await;
}

async fn newer_link(carrier: &mut Carrier) -> crate::carrier::Linked {
    while carrier.listens() {
        match carrier.link().await {
            Err(error) if !error.is::<Rejection>() => tokio::time::sleep(carrier.backoff().next(Duration::ZERO)).await,
            decided => return decided,
        }
    }
    std::future::pending().await
}

async fn serve(shim: &Arc<Shim>, mut link: Link<Down, Up>) -> anyhow::Error {
    shim.board.change_inventory(|inventory| inventory.addresses = addresses::find(shim.overrides.internal_ip));
    shim.board.linked(link.sender());
    shim.replicas.repeat(shim);
    tokio::spawn(report_images(shim.clone()));
    loop {
        match link.next().await {
            Ok(Event::Message(Down::Desired { attempt, goal })) => pursue(shim, attempt, goal),
            Ok(Event::Message(Down::Stored { attempt })) => shim.board.order(attempt, |orders| orders.stored = true),
            Ok(Event::Message(Down::Renewed { attempt, sent })) => {
                shim.board.order(attempt, |orders| orders.renewed = orders.renewed.max(Some(sent)))
            }
            Ok(Event::Message(Down::EraseVolume { volume })) => drop(tokio::spawn(erase(shim.clone(), volume))),
            Ok(Event::Message(Down::Clear { gpus })) => drop(tokio::spawn(crate::gpus::clear(shim.clone(), gpus))),
            Ok(Event::Stream(Purpose::Enter { attempt, request }, stream)) => {
                drop(tokio::spawn(crate::visits::pass_on(shim.clone(), attempt, request, stream)))
            }
            Ok(Event::Stream(Purpose::Replica { attempt }, stream)) => {
                let shim = shim.clone();
                tokio::spawn(
                    async move { berth_link::replica::answer(stream, shim.replicas.connect(attempt).await).await },
                );
            }
            Ok(Event::Message(Down::Duties { duties })) => {
                shim.duties.send_if_modified(|known| std::mem::replace(known, *duties) != *known);
            }
            Ok(Event::Message(Down::Recall)) => {
                let (shim, link) = (shim.clone(), link.sender());
                tokio::task::spawn_blocking(move || recall(&shim, &link));
            }
            Ok(Event::Message(Down::Doomed)) => crate::tenure::doom(shim),
            Ok(Event::Message(Down::Removed)) => return Rejection::Removed.into(),
            Ok(Event::Message(Down::Unknown) | Event::Stream(..)) => {}
            Err(error) => return anyhow::anyhow!("lost the coordinator: {error}"),
        }
    }
}

/// An attempt is buried before it leaves the board, so in this order none is missed.
fn recall(shim: &Shim, link: &berth_link::Sender<Up>) {
    let mut all = shim.board.observations().into_iter().chain(shim.tombstones.all()).peekable();
    loop {
        let (attempts, is_last) = (all.by_ref().take(RECALLED_AT_ONCE).collect(), all.peek().is_none());
        link.send(&Up::Recalled { attempts, is_last });
        if is_last {
            return;
        }
    }
}

/// The coordinator learns of later ones as jobs start with them.
async fn report_images(shim: Arc<Shim>) {
    shim.board.send(&Up::Images { images: shim.runtimes.docker.image_tags().await });
}

/// After a failure the coordinator asks again on the next link.
async fn erase(shim: Arc<Shim>, volume: VolumeId) {
    let folder = shim.state.volumes.join(volume.to_string());
    let remove = || {
        blocking({
            let folder = folder.clone();
            move || remove_tree(&folder)
        })
    };
    if remove().await.is_err() {
        let _ = eraser::empty(&shim.runtimes.docker, &shim.state.runner, &folder).await;
    }
    match remove().await {
        Ok(()) => shim.board.send(&Up::VolumeErased { volume }),
        Err(error) => shim
            .board
            .notice(format!("cannot erase the deleted volume in {} ({error}); remove it as root", folder.display())),
    }
}

/// Whatever is not a new start is answered with the attempt's present state.
fn pursue(shim: &Arc<Shim>, attempt: AttemptId, goal: Goal) {
    if matches!(&goal, Goal::Start(assignment) if !assignment.is_held) {
        shim.board.order(attempt, |orders| orders.released = true);
    }
    let (reason, message) = match goal {
        Goal::Start(assignment) if !shim.board.has(attempt) && !shim.tombstones.has(attempt) => {
            pause::point("assigned");
            return attempt::start(shim, attempt, *assignment);
        }
        Goal::Stop { abort } => {
            shim.board.order(attempt, |orders| (orders.stop, orders.abort) = (true, orders.abort || abort));
            (Reason::StoppedByUser, attempt::STOPPED_EARLY)
        }
        Goal::Start(_) | Goal::Keep => (Reason::Interrupted, "its host has no record of it"),
    };
    match shim.board.observation(attempt).or_else(|| shim.tombstones.find(attempt)) {
        Some(observation) => {
            shim.board.send(&Up::Observed { observation });
            if !shim.board.has(attempt) {
                shim.board.send(&Up::Delivered { attempt });
            }
        }
        None => attempt::write_off(shim, attempt, Outcome::without_exit(reason, message, Timestamp::now())),
    }
}
