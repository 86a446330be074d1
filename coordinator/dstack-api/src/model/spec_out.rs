//! Shows Berth's spec as dstack's. The client validates what it gets, and one value that it refuses fails a whole list,
//! so only what dstack can say goes in.

use berth_protocol::{
    offer::SpotPolicy,
    resources::{Range, Resources},
    spec::{RetryEvent, RunSpec, RunType},
};
use serde_json::{Value, json};

use super::spec_in::ANNOTATION;

/// dstack needs one, and Berth retries for so long when none is given.
const RETRY_SECONDS: u64 = 3600;

fn range<T: serde::Serialize + Default>(range: Range<T>) -> Value {
    json!({"min": range.min.unwrap_or_default(), "max": range.max})
}

/// With each key given, or the client would show its own default.
pub fn resources(resources: &Resources) -> Value {
    let cpu = resources.cpu.as_ref();
    let cpus = cpu.map_or(Range::at_least(1), |cpu| {
        cpu.count.map(|count| berth_protocol::units::millis_of_cpus(count).div_ceil(1000))
    });
    let gpu = resources.gpu.as_ref().map(|gpu| {
        let names = gpu.name.as_ref().map(|names| names.iter().map(|name| super::escaped(name)).collect::<Value>());
        json!({
            "vendor": gpu.vendor, "name": names, "count": range(gpu.count), "memory": gpu.memory.map(range),
            "total_memory": gpu.total_memory.map(range), "compute_capability": gpu.compute_capability,
        })
    });
    json!({
        "cpu": {"arch": cpu.and_then(|cpu| cpu.arch), "count": range(cpus)},
        "memory": range(resources.memory.unwrap_or(Range::at_least(0.0))),
        "shm_size": resources.shm_size,
        "gpu": gpu,
        "disk": resources.disk.as_ref().map(|disk| json!({"size": range(disk.size)})),
    })
}

fn commands(spec: &RunSpec) -> Vec<String> {
    match &spec.exec[..] {
        [] => spec.commands.clone(),
        words => berth_config::command_line(words).into_iter().collect(),
    }
}

fn image(spec: &RunSpec) -> &str {
    spec.image.as_deref().filter(|image| !image.is_empty()).unwrap_or("(none)")
}

fn made_up(spec: &RunSpec) -> Value {
    let replica = spec.first_replica();
    let job = replica.as_ref().unwrap_or(spec);
    let mut keys = json!({
        "type": spec.kind, "image": image(job), "env": spec.env, "resources": resources(&job.resources),
        "working_dir": spec.working_dir, "privileged": spec.privileged, "priority": spec.priority,
        "max_duration": spec.max_duration, "fleets": (!spec.fleets.is_empty()).then_some(&spec.fleets),
        if spec.kind == RunType::DevEnvironment { "init" } else { "commands" }: commands(job),
    });
    if let Some(service) = &spec.service {
        keys["port"] = service.port.unwrap_or(80).into();
        keys["auth"] = service.access.auth.into();
        keys["model"] = service.access.model.as_ref().map(|model| model.name.as_str()).into();
        keys["replicas"] = service.groups.iter().map(|group| group.replicas.max).sum::<u32>().max(1).into();
    } else if spec.kind == RunType::Task {
        keys["nodes"] = spec.node_count().into();
    }
    json!({"configuration": keys})
}

/// What the client sent, where it made the run.
pub fn kept(spec: &RunSpec) -> Option<Value> {
    let kept: Value = serde_json::from_str(spec.annotations.get(ANNOTATION)?).ok()?;
    (kept["configuration"]["type"] == json!(spec.kind)).then_some(kept)
}

pub fn run_spec(spec: &RunSpec, name: &str) -> Value {
    let mut shown = kept(spec).unwrap_or_else(|| made_up(spec));
    shown["run_name"] = name.into();
    shown
}

/// `spec` is that of one replica, or of a run that has none.
pub fn job_spec(spec: &RunSpec, name: &str, replica: usize, job: u32) -> Value {
    let retry = spec.retry.as_ref().map(|retry| {
        let events = [RetryEvent::NoCapacity, RetryEvent::Interruption, RetryEvent::Error];
        json!({
            "on_events": events.iter().filter(|event| retry.covers(**event)).collect::<Vec<_>>(),
            "duration": retry.duration.unwrap_or(RETRY_SECONDS),
        })
    });
    let spot = match spec.terms.spot_policy {
        Some(SpotPolicy::Spot) => Some(true),
        Some(SpotPolicy::OnDemand) => Some(false),
        Some(SpotPolicy::Auto) | None => None,
    };
    // They are the run's too, and a thousand copies could fill the memory.
    let (commands, env) =
        if job < 16 && replica < 16 { (commands(spec), spec.env.clone()) } else { Default::default() };
    json!({
        "replica_num": replica, "job_num": job, "job_name": format!("{name}-{job}-{replica}"),
        "jobs_per_replica": spec.node_count(), "app_specs": [], "commands": commands, "env": env,
        "image_name": image(spec), "privileged": spec.privileged, "working_dir": spec.working_dir,
        "max_duration": spec.max_duration, "stop_duration": spec.stop_duration, "retry": retry,
        "service_port": spec.service.as_ref().and_then(|service| service.port),
        "requirements": {"resources": resources(&spec.resources), "max_price": spec.terms.max_price, "spot": spot},
    })
}
