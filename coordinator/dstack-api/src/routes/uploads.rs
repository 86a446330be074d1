//! Takes a run's files and its repo ahead of it, and hands them to its project when it is applied.

use std::{fs::File, sync::Arc, time::Duration};

use axum::{
    Json,
    body::Bytes,
    extract::Request,
    http::{Method, header::CONTENT_TYPE},
};
use berth_protocol::{
    account::Role,
    api::Hashes,
    disk::{self, Writer},
    units::show_bytes,
    upload::{IfExists, MAX_QUESTION, Upload},
};
use futures_util::{Stream, StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, time::timeout};

use super::blocking;
use crate::{
    archive::{Layout, Tree},
    call::{Body, Call},
    error::{Answer, Error, Result},
    ids::Uuid,
    model::spec_in::{RepoData, Wish},
    repo::{Order, Repo},
    staging::{Item, MAX_UPLOAD_BYTES},
};

const SILENCE_LIMIT: Duration = Duration::from_secs(60);
const MAX_REPO_BYTES: usize = 32 << 10;
/// As many as a spec may have.
const MAX_ARCHIVES: usize = 64;

#[derive(Deserialize)]
pub struct Wanted {
    repo_id: String,
}

fn repo_key(call: &Call, repo_id: &str) -> Uuid {
    Uuid::named(&["repo", call.project(), repo_id])
}

fn file_key(hash: &str) -> Uuid {
    Uuid::named(&["file", hash])
}

pub async fn init_repo(call: Call, Body(given): Body<Value>) -> Answer {
    call.require(Role::User)?;
    let repo = Repo::deserialize(&given).ok().filter(|_| given.to_string().len() <= MAX_REPO_BYTES);
    let repo = repo.ok_or_else(|| Error::new("a repo needs `repo_id` and `repo_info`, in 32 KB at most"))?;
    repo.repo_creds.iter().try_for_each(|login| call.shared.fetcher.check(login, call.is_admin()))?;
    call.shared.staging.put(call.user(), repo_key(&call, &repo.repo_id), Item::Repo(repo.into()));
    Ok(Json(Value::Null))
}

/// Never with its login, so the CLI sends that with each run.
pub async fn get_repo(call: Call, Body(Wanted { repo_id }): Body<Wanted>) -> Answer {
    call.require(Role::Viewer)?;
    let repo = call.shared.staging.repo(call.user(), repo_key(&call, &repo_id));
    let repo = repo.ok_or_else(|| Error::missing("repo", &repo_id))?;
    Ok(Json(json!({"repo_id": repo_id, "repo_info": repo.repo_info, "repo_creds": null})))
}

/// Gives the hash that the client has named it by.
async fn receive(call: &Call, request: Request) -> Result<String> {
    call.require(Role::User)?;
    let staging = &call.shared.staging;
    let busy = |_| Error::new("the coordinator is taking too many uploads at once; try again");
    let _turn = timeout(SILENCE_LIMIT, staging.uploads.acquire()).await.map_err(busy)?;
    let broken = |error: multer::Error| match error {
        multer::Error::StreamSizeExceeded { .. } => too_large(),
        error => Error::new(format!("the upload is not one part of a form: {error}")),
    };
    let silent = |_| Error::new("the upload was silent for a minute; try again");
    let kind = request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let boundary = multer::parse_boundary(kind).map_err(broken)?;
    // One that is too large is read on for a while, or its sender would miss the answer.
    let limits = multer::Constraints::new().size_limit(multer::SizeLimit::new().whole_stream(4 * MAX_UPLOAD_BYTES));
    let mut form = multer::Multipart::with_constraints(paced(request), boundary, limits);
    let part = timeout(SILENCE_LIMIT, form.next_field()).await.map_err(silent)?.map_err(broken)?;
    let mut part = part.ok_or_else(|| Error::new("the upload has no file"))?;
    let hash = part.file_name().unwrap_or_default().to_owned();
    let (file, path) = staging.new_file()?.into_parts();
    let (mut file, mut size) = (tokio::fs::File::from_std(file), 0);
    while let Some(chunk) = timeout(SILENCE_LIMIT, part.chunk()).await.map_err(silent)?.map_err(broken)? {
        size += chunk.len() as u64;
        if !disk::has_room(&file, Writer::Runner) {
            return Err(std::io::Error::from(std::io::ErrorKind::StorageFull).into());
        }
        if size <= MAX_UPLOAD_BYTES {
            file.write_all(&chunk).await?;
        }
    }
    if size > MAX_UPLOAD_BYTES {
        return Err(too_large());
    }
    file.flush().await?;
    staging.put(call.user(), file_key(&hash), Item::File { path: path.into(), size });
    Ok(hash)
}

/// The parser takes in all that is ready before it gives any out, so it is handed one piece at a time. It fails if the
/// end comes together with the start, so an empty piece goes last.
fn paced(request: Request) -> impl Stream<Item = std::result::Result<Bytes, axum::Error>> {
    request.into_body().into_data_stream().chain(stream::iter([Ok(Bytes::new())])).then(async |piece| {
        tokio::task::yield_now().await;
        piece
    })
}

fn too_large() -> Error {
    Error::new(format!(
        "an item of `files`, or a repo's changes, may be {} through dstack's client\nhint: `berth apply` has no such limit",
        show_bytes(MAX_UPLOAD_BYTES)
    ))
}

pub async fn archive(call: Call, request: Request) -> Answer {
    let hash = receive(&call, request).await?;
    Ok(Json(json!({"id": file_key(&hash), "hash": hash})))
}

pub async fn code(call: Call, request: Request) -> Answer {
    receive(&call, request).await.map(|_| Json(Value::Null))
}

async fn store(call: &Call, file: File, layout: Layout, (path, if_exists): (String, IfExists)) -> Result<Upload> {
    let tree = Arc::new(blocking(move || Ok(Tree::read(file, layout)?)).await?);
    let mut missing = Vec::new();
    for hashes in tree.hashes().chunks(MAX_QUESTION) {
        let answer: Hashes = call.api.post(&call.path("blobs/missing"), &Hashes { hashes: hashes.into() }).await?;
        missing.extend(answer.hashes);
    }
    let source = tree.clone();
    let mut chunks =
        berth_link::transfer::chunks(move |sink| missing.iter().try_for_each(|hash| source.write_blob(*hash, sink)));
    let body = axum::body::Body::from_stream(stream::poll_fn(move |context| chunks.poll_recv(context)));
    drop(call.api.open(Method::POST, &call.path("blobs"), body).await?);
    Ok(Upload { manifest: tree.manifest, path, is_file: tree.is_file, is_repo: false, if_exists })
}

/// The repo comes first, so that `files` can go on top of it.
pub async fn send(call: &Call, wish: &Wish) -> Result<Vec<Upload>> {
    let (staging, sources) = (&call.shared.staging, &wish.sources);
    if sources.file_archives.len() > MAX_ARCHIVES {
        return Err(Error::new(format!("`files` may have {MAX_ARCHIVES} items")));
    }
    let gone = |what: &str, remedy: &str| {
        Error::new(format!(
            "the coordinator no longer has {what}, which it keeps for an hour or until it restarts; {remedy}"
        ))
    };
    let staged = |id| staging.file(call.user(), id).ok_or_else(|| gone("the uploaded files", "apply again"));
    let code = sources.repo_code_hash.as_deref().map(|hash| staged(file_key(hash))).transpose()?;
    let repo = match &sources.repo_data {
        Some(RepoData::Remote { repo_branch, repo_hash }) => {
            let repo = staging.repo(call.user(), repo_key(call, sources.repo_id.as_deref().unwrap_or_default()));
            let login = repo.and_then(|repo| repo.repo_creds.clone());
            let login = login
                .ok_or_else(|| gone("the repo's URL", "apply again, and in Python call `client.repos.init` first"))?;
            call.shared.fetcher.check(&login, call.is_admin())?;
            let order = Order { login, revision: repo_hash.clone().or(repo_branch.clone()), diff: code };
            Some(call.shared.fetcher.fetch(order, staging.new_folder()?).await?)
        }
        Some(RepoData::Virtual) | None => code.map(|path| File::open(&*path)).transpose()?,
    };
    let mut uploads = Vec::new();
    if let Some(file) = repo {
        uploads.push(Upload { is_repo: true, ..store(call, file, Layout::Flat, wish.repo_place.clone()).await? });
    }
    for archive in &sources.file_archives {
        let file = File::open(&*staged(archive.id)?)?;
        uploads.push(store(call, file, Layout::Rooted, (archive.path.clone(), IfExists::Merge)).await?);
    }
    Ok(uploads)
}
