//! What one attempt has used: a pair of charts for each GPU, and one for its CPUs and memory.

use std::time::Duration;

use berth_api_client::run_path;
use berth_protocol::{
    api::RunView,
    metrics::{GpuSample, JobMetrics, MetricsQuery, Sample},
};
use maud::{Markup, html};

use crate::{
    chart::{Chart, Series},
    log::Place,
    page::Shown,
    viewer::Viewer,
    widgets::{empty, number, show_memory},
};

fn chart(
    samples: &[Sample],
    [title, label]: [&str; 2],
    top: f64,
    show: fn(f64) -> String,
    figure: impl Fn(&Sample) -> Option<f64>,
) -> Markup {
    let points: Vec<_> = samples.iter().filter_map(|sample| Some((sample.at, figure(sample)?))).collect();
    let (Some((from, _)), Some((to, _))) = (points.first().copied(), points.last().copied()) else { return html! {} };
    Chart { title, from, to, top, longest_step: Duration::MAX, show, series: vec![Series { label, points }] }.render()
}

fn of_gpu(samples: &[Sample], place: usize, last: &GpuSample) -> Markup {
    let figure = |which: fn(&GpuSample) -> Option<f64>| {
        move |sample: &Sample| which(sample.gpus.iter().find(|gpu| gpu.uuid == last.uuid)?)
    };
    html! {
        .card data-key=(last.uuid) {
            h3 title=(last.uuid) {
                "GPU " (place)
                span.faint {
                    @if let Some(watts) = last.power_watts { (format!(" · {watts:.0} W")) }
                    @if let Some(celsius) = last.temperature_celsius { (format!(" · {celsius:.0} °C")) }
                }
            }
            (chart(samples, ["Utilization", "last"], 100.0, |percent| format!("{percent:.0}%"), figure(|gpu| gpu.utilization)))
            (chart(samples, ["Memory", "last"], 1024.0, show_memory, figure(|gpu| gpu.memory_mib)))
        }
    }
}

pub async fn of_job(viewer: &Viewer, run: &RunView, place: Place) -> Shown<Markup> {
    let query = MetricsQuery { job: Some(place.job), attempt: place.attempt };
    let jobs: Vec<JobMetrics> = viewer.api.query(&(run_path(&run.project, run.id) + "/metrics"), &query).await?;
    let samples = jobs.first().map_or(&[][..], |job| &job.samples);
    Ok(html! {
        section #charts {
            h2 { "Use" @if let Some(job) = jobs.first() { span.faint { " of attempt " (job.attempt) " on " (job.host) } } }
            @if let Some(last) = samples.last() {
                .cards {
                    @for (place, gpu) in last.gpus.iter().enumerate() { (of_gpu(samples, place, gpu)) }
                    .card {
                        h3 { "Host" }
                        (chart(samples, ["CPUs", "last"], 1.0, number, |sample| Some(sample.cpus)))
                        (chart(samples, ["Memory", "last"], 64.0, show_memory, |sample| Some(sample.memory_mib)))
                    }
                }
            } @else { (empty("There is no sample of it. A job is measured every few seconds while it runs.")) }
        }
    })
}
