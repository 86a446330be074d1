//! `berth offer`

use berth_config::shorthand;
use berth_protocol::{
    fleet::FleetSpec,
    offer::{Offer, SpotPolicy, Terms},
    renting::{Nodes, OfferList, OfferQuery},
    resources::{CpuSpec, GpuSpec, Range, Resources},
    units::show_count,
};

use super::renting_flags::TermFlags;
use crate::{
    client::Call,
    failure::Result,
    session::Session,
    table::{self, cell, coloured},
    terminal::{self, Colour},
};

/// As in dstack.
pub const IN_A_PLAN: usize = 3;

#[derive(clap::Args)]
pub struct Arguments {
    /// At least these GPUs, such as 2, H100, 24GB.. or A100:80GB:8
    #[arg(long, value_parser = shorthand::gpu)]
    gpu: Option<GpuSpec>,
    /// At least so many CPUs
    #[arg(long, value_parser = shorthand::cpu)]
    cpu: Option<CpuSpec>,
    /// At least so much memory
    #[arg(long, value_parser = shorthand::size_range)]
    memory: Option<Range<f64>>,
    /// Only what this fleet would rent
    #[arg(long)]
    fleet: Vec<String>,
    /// How many to list
    #[arg(long, value_name = "N", default_value = "50")]
    max_offers: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    terms: TermFlags,
}

pub async fn run(Arguments { gpu, cpu, memory, fleet, max_offers, json, terms }: Arguments) -> Result<()> {
    let resources = Resources { gpu, cpu, memory, disk: terms.disk(), ..Resources::default() };
    let query =
        OfferQuery { resources, terms: terms.terms(), fleets: fleet, limit: Some(max_offers), ..OfferQuery::default() };
    let list = fetch(&mut Session::open().await?, &query).await?;
    if json { terminal::print_json(&list.offers) } else { terminal::print(render(&list.offers)) }?;
    list.warnings.iter().for_each(terminal::warn);
    match list.total {
        0 => terminal::say("no offer matches; they come from `backends` in server.yml, which `berth backend` lists"),
        total if total > list.offers.len() => {
            terminal::say(format_args!("these are {} of {total}; --max-offers lists more", list.offers.len()))
        }
        _ => {}
    }
    Ok(())
}

async fn fetch(session: &mut Session, query: &OfferQuery) -> Result<OfferList> {
    session.call(&Call::post(session.project_path("offers"), query)).await
}

pub fn render(offers: &[Offer]) -> String {
    let row = |offer: &Offer| {
        let remarks =
            [offer.spot.then_some("spot"), offer.reservation.as_deref(), (!offer.available).then_some("sold out")];
        let remarks = remarks.into_iter().flatten().collect::<Vec<_>>().join(", ");
        [
            cell(&offer.backend),
            cell(offer.place()),
            cell(&offer.instance_type),
            cell(offer.show_size()),
            cell(offer.price),
            if offer.available { cell(remarks) } else { coloured(remarks, Colour::Yellow) },
        ]
    };
    table::render(["BACKEND", "PLACE", "INSTANCE TYPE", "RESOURCES", "AN HOUR", ""], offers.iter().map(row))
}

/// Part of a fleet's plan. False if there is nothing that it could rent from.
pub async fn show_for_fleet(session: &mut Session, fleet: &FleetSpec) -> Result<bool> {
    let Some(renting) =
        fleet.renting.as_ref().filter(|renting| renting.terms.backends.iter().all(|name| name != "remote"))
    else {
        return Ok(false);
    };
    let terms =
        Terms { spot_policy: renting.terms.spot_policy.or(Some(SpotPolicy::OnDemand)), ..renting.terms.clone() };
    let query = OfferQuery {
        with_hosts: false,
        resources: renting.resources.clone(),
        terms,
        is_for_a_fleet: true,
        fleets: Vec::new(),
        limit: Some(IN_A_PLAN),
    };
    let (list, Nodes { min, target, max }) = (fetch(session, &query).await?, renting.nodes);
    list.warnings.iter().for_each(terminal::warn);
    let first = target.unwrap_or(min) as usize;
    if list.total == 0 {
        (first > 0 || renting.resources != Resources::default()).then(|| terminal::warn("no offer matches it for now"));
        return Ok(first > 0 || !list.warnings.is_empty());
    }
    let most = max.map_or("as many as runs need".into(), |max| format!("up to {max} as runs need them"));
    let later = if Some(first) == max.map(|max| max as usize) { String::new() } else { format!(", and {most}") };
    terminal::say(format_args!(
        "Rents  {} now{later}, from {}:\n{}",
        show_count(first, "machine"),
        show_count(list.total, "offer"),
        render(&list.offers)
    ));
    Ok(true)
}
