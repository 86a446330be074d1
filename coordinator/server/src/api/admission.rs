//! What an admin's settings make of a spec: the webhook that may change or refuse it, and the limit on `notify`.

use axum::http::{
    Request, StatusCode, Uri,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use berth_protocol::{
    settings::{Admission, is_listed},
    spec::RunSpec,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    access::{Member, User},
    error::ApiError,
};
use crate::outbound;

#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Plan,
    Submit,
    Update,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Verdict {
    refuse: Option<String>,
    spec: Option<Value>,
}

/// The coordinator would otherwise post to any address of its own network for whoever can submit.
pub fn check_notify(settings: &Admission, member: &Member<User>, spec: &RunSpec) -> Result<(), ApiError> {
    let Some(url) = spec.notify.as_ref().filter(|_| !member.is_admin()) else { return Ok(()) };
    let uri = url.parse::<Uri>().unwrap_or_default();
    match uri.host().unwrap_or_default() {
        host if is_listed(host, &settings.notify_hosts) => Ok(()),
        host => Err(ApiError::new(StatusCode::FORBIDDEN, "policy", format!("`notify` may not point at {host:?}"))
            .hint("an admin can add that to `notify_hosts` in server.yml")),
    }
}

/// Gives the spec to use in its place, if there is one. With no clear answer, nothing is let in.
pub async fn review(
    settings: &Admission,
    member: &Member<User>,
    operation: Operation,
    spec: &RunSpec,
) -> Result<Option<RunSpec>, ApiError> {
    let Some(url) = &settings.webhook else { return Ok(None) };
    let request = Request::post(url).header(CONTENT_TYPE, "application/json");
    let request = settings
        .webhook_token
        .iter()
        .fold(request, |request, token| request.header(AUTHORIZATION, format!("Bearer {}", token.0)));
    let role = member.people.role(&member.user, &member.project);
    let question =
        json!({"operation": operation, "user": member.user, "role": role, "project": member.project, "spec": spec});
    match outbound::send(request, question.to_string()).await.and_then(|(status, body)| read(status, &body)) {
        Ok(Ok(spec)) => Ok(spec),
        Ok(Err(cause)) => {
            Err(ApiError::new(StatusCode::FORBIDDEN, "policy", format!("the admins' policy refuses it: {cause:.2000}")))
        }
        Err(error) => {
            tracing::warn!("the admission webhook failed: {error:#}");
            Err(ApiError::new(
                StatusCode::BAD_GATEWAY,
                "webhook_failed",
                format!("the admission webhook failed: {error:#}"),
            )
            .hint("nothing was submitted; try again, or have an admin check `admission_webhook` in server.yml"))
        }
    }
}

fn read(status: StatusCode, body: &[u8]) -> anyhow::Result<Result<Option<RunSpec>, String>> {
    anyhow::ensure!(status == StatusCode::OK, "it answered {status}");
    let answer = serde_json::from_slice(body)
        .ok()
        .filter(Value::is_object)
        .ok_or_else(|| anyhow::anyhow!("its answer is not a JSON object"))?;
    let spec = match Verdict::deserialize(answer)? {
        Verdict { refuse: Some(cause), .. } => return Ok(Err(cause)),
        Verdict { spec: Some(spec), .. } => spec,
        Verdict { .. } => return Ok(Ok(None)),
    };
    let mut unknown = None;
    let spec: RunSpec = serde_ignored::deserialize(spec, |key| unknown = Some(key.to_string().replace(".?", "")))?;
    unknown.map_or(Ok(()), |key| Err(anyhow::anyhow!("its spec has the unknown key `{key}`")))?;
    spec.validate().map_err(|invalid| anyhow::anyhow!("in its spec, {invalid}"))?;
    Ok(Ok(Some(spec)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_host_is_listed_whole_or_under_a_domain() {
        let patterns = ["hooks.example".into(), "*.lab.example".into()];
        let hosts = ["Hooks.example", "a.b.lab.example", "hooks.example.other", "notlab.example", ""];
        assert_eq!(hosts.map(|host| super::is_listed(host, &patterns)), [true, true, false, false, false]);
    }
}
