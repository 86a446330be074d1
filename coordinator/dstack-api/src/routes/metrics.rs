//! What a job has used.

use axum::{Json, http::Uri};
use berth_api_client::run_path;
use berth_protocol::{
    metrics::{JobMetrics, MetricsQuery, Sample},
    time::Timestamp,
    units::MIB,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::runs;
use crate::{
    call::Call,
    error::{Answer, Error, unless_missing},
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Query {
    replica_num: usize,
    job_num: u32,
    after: Option<Timestamp>,
    before: Option<Timestamp>,
    limit: Option<usize>,
}

/// `samples` are newest first.
fn series(samples: &[&Sample]) -> Vec<Value> {
    let metric = |name: String, of: &dyn Fn(&Sample) -> Option<f64>| {
        let points = samples.iter().filter_map(|sample| Some((sample.at, of(sample)?.round())));
        let (timestamps, values): (Vec<_>, Vec<_>) = points.unzip();
        json!({"name": name, "timestamps": timestamps, "values": values})
    };
    let bytes = |mib: f64| mib * MIB as f64;
    let mut all = vec![
        metric("cpu_usage_percent".into(), &|sample| Some(sample.cpus * 100.0)),
        metric("memory_usage_bytes".into(), &|sample| Some(bytes(sample.memory_mib))),
        metric("memory_working_set_bytes".into(), &|sample| Some(bytes(sample.memory_mib))),
        metric("gpus_detected_num".into(), &|sample| Some(sample.gpus.len() as f64)),
    ];
    for gpu in 0..samples.iter().map(|sample| sample.gpus.len()).max().unwrap_or(0) {
        all.push(metric(format!("gpu_util_percent_gpu{gpu}"), &|sample| sample.gpus.get(gpu)?.utilization));
        all.push(metric(format!("gpu_memory_usage_bytes_gpu{gpu}"), &|sample| {
            sample.gpus.get(gpu)?.memory_mib.map(bytes)
        }));
    }
    all
}

pub async fn of_job(call: Call, uri: Uri) -> Answer {
    let query: Query = serde_urlencoded::from_str(uri.query().unwrap_or_default())
        .map_err(|error| Error::new(format!("the query is not valid: {error}")))?;
    let family = runs::family(&call, runs::find(&call, call.name("run")).await?).await?;
    let owner = family.owners().get(query.replica_num).map(|(owner, _)| owner.id);
    let path =
        run_path(call.project(), owner.ok_or_else(|| Error::missing("replica", &query.replica_num.to_string()))?);
    let asked = call.api.query(&(path + "/metrics"), &MetricsQuery { job: Some(query.job_num), attempt: None }).await;
    let jobs: Vec<JobMetrics> = unless_missing(asked)?.unwrap_or_default();
    let is_wanted =
        |sample: &&Sample| Some(sample.at) > query.after && query.before.is_none_or(|before| sample.at < before);
    let samples = jobs.iter().flat_map(|job| &job.samples).rev().filter(is_wanted).take(query.limit.unwrap_or(1));
    Ok(Json(json!({"metrics": series(&samples.collect::<Vec<_>>())})))
}
