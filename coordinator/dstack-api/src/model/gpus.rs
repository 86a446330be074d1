//! Groups machines by their GPU, for `dstack offer --group-by`.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Value, json};

use super::machines::Machine;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum By {
    Backend,
    Region,
    Count,
}

/// Cheapest first, with prices for one card.
pub fn groups(machines: &[Machine], by: &[By]) -> Vec<Value> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for machine in machines {
        let Some(card) = machine.cards.first() else { continue };
        let backend = by.contains(&By::Backend).then_some(machine.backend);
        let region = by.contains(&By::Region).then_some(&machine.region);
        let count = by.contains(&By::Count).then_some(machine.cards.len());
        groups.entry((&card.name, card.memory_mib, backend, region, count)).or_default().push(machine);
    }
    let group =
        |((name, memory_mib, backend, region, _), members): ((_, _, Option<_>, Option<_>, _), Vec<&Machine>)| {
            let all = |of: fn(&Machine) -> &str| members.iter().map(|it| of(it)).collect::<BTreeSet<_>>();
            let span = |of: fn(&Machine) -> f64| {
                let figures = members.iter().map(|it| of(it));
                json!({"min": figures.clone().reduce(f64::min), "max": figures.reduce(f64::max)})
            };
            let counts = members.iter().map(|it| it.cards.len());
            json!({
                "name": name, "memory_mib": memory_mib, "vendor": members[0].cards[0].vendor,
                "availability": all(|it| it.availability), "spot": all(|it| if it.spot { "spot" } else { "on-demand" }),
                "count": {"min": counts.clone().min(), "max": counts.max()},
                "price": span(|it| it.price / it.cards.len() as f64), "offer_price": span(|it| it.price),
                "backend": backend, "backends": backend.is_none().then(|| all(|it| it.backend)),
                "region": region, "regions": (backend.is_some() && region.is_none()).then(|| all(|it| &it.region)),
            })
        };
    let mut groups: Vec<_> = groups.into_iter().map(group).collect();
    let price = |group: &Value| group["price"]["min"].as_f64().unwrap_or(0.0);
    groups.sort_by(|one, other| price(one).total_cmp(&price(other)));
    groups
}
