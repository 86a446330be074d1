//! What can be rented.

use berth_api_client::{Refusal, segment};
use berth_protocol::{
    offer::{Dollars, Offer, SpotPolicy, Terms},
    renting::{OfferList, OfferQuery},
    resources::Resources,
    units::show_mib,
};
use maud::{Markup, html};
use serde::Deserialize;

use crate::{
    page::Shown,
    viewer::Viewer,
    widgets::{Tone, empty, or_dash, plain_choice, prose, table, text},
};

const SHOWN: usize = 100;

#[derive(Deserialize)]
struct Filters {
    gpu: Option<String>,
    backend: Option<String>,
    region: Option<String>,
    kind: Option<SpotPolicy>,
    max_price: Option<String>,
}

fn row(offer: &Offer) -> (String, [Markup; 8]) {
    let cells = [
        html! { b { (offer.instance_type) } @if !offer.available { " " (Tone::Neutral.badge("sold out")) } },
        text(offer.price),
        or_dash(
            offer
                .gpus
                .as_ref()
                .map(|cards| format!("{} × {} ({})", cards.count, cards.name, show_mib(cards.memory_mib))),
        ),
        text(offer.cpus),
        text(show_mib(offer.memory_mib)),
        text(if offer.spot { "spot" } else { "on-demand" }),
        text(&offer.backend),
        text(offer.place()),
    ];
    (format!("{offer} {:?}", offer.reservation), cells)
}

pub async fn show(viewer: Viewer) -> Shown {
    let Filters { gpu, backend, region, kind, max_price } = viewer.filters()?;
    let gpu = gpu.as_deref().map(berth_config::shorthand::gpu).transpose();
    let gpu = gpu.map_err(|problem| {
        Refusal::bad_request(format!("the GPU is not valid: {problem}"), "write it like `H100:8` or `24GB..`")
    })?;
    let dollars = |text: String| Dollars::try_from(text.trim_start_matches('$').parse().unwrap_or(f64::NAN));
    let max_price = max_price.map(dollars).transpose();
    let max_price = max_price.map_err(|_| Refusal::bad_request("the price is not valid", "write it like `2.50`"))?;
    let terms = Terms {
        backends: backend.into_iter().collect(),
        regions: region.into_iter().collect(),
        spot_policy: kind,
        max_price,
        ..Terms::default()
    };
    let is_filtered = gpu.is_some() || !terms.is_empty();
    let query = OfferQuery {
        resources: Resources { gpu, ..Resources::default() },
        terms,
        limit: Some(SHOWN),
        ..OfferQuery::default()
    };
    let Some(project) = viewer.info.roles.keys().next() else {
        let advice = "Offers are shown to a project's members. An admin adds you with `berth project grant`.";
        return viewer.page("/offers", "Offers", html! { h1 { "Offers" } (empty(advice)) });
    };
    let list: OfferList = viewer.api.post(&format!("/projects/{}/offers", segment(project)), &query).await?;
    let body = html! {
        h1 { "Offers" }
        (viewer.filter_form(html! {
            (viewer.text_filter("GPU", "gpu", "H100:8, or 24GB.."))
            (viewer.text_filter("Backend", "backend", "any"))
            (viewer.text_filter("Region", "region", "any"))
            (viewer.choice_filter("Kind", "kind", "any", ["spot", "on-demand"].map(plain_choice)))
            (viewer.text_filter("Most $ an hour", "max_price", "any"))
        }))
        @for warning in &list.warnings { p.notice.warning { b { "Warning: " } (prose(warning)) } }
        @if !list.offers.is_empty() {
            p.faint { "The cheapest " (list.offers.len()) " of " (list.total) }
            (table(["Instance", "An hour", "GPUs", "CPUs", "Memory", "Kind", "Backend", "Region"], list.offers.iter().map(row)))
        } @else if is_filtered { (empty("No offer matches.")) }
        @else { (empty("Nothing is on offer. Add a cloud to `backends` in server.yml, and check it with `berth backend`.")) }
    };
    viewer.page("/offers", "Offers", body)
}
