//! The dashboard in headless Chromium. Each test sets a coordinator up, and tests/browser/scenes.py does the rest.

use std::time::Duration;

use serde_json::json;

use crate::support::{
    Berth,
    Runtime::Host,
    gpus::{inject, with_gpus},
    market::Market,
    phantoms::Phantoms,
};

fn play(berth: &Berth, scene: &str) {
    let script = format!("playwright-python -B {}/tests/browser/scenes.py {scene}", env!("CARGO_MANIFEST_DIR"));
    berth.script(&script).finish_within(Duration::from_secs(400)).exits(0);
}

macro_rules! scenes {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            play(&with_gpus(2), stringify!($name));
        }
    )*};
}

scenes!(
    a_run_goes_from_queued_to_done_with_its_log_streaming,
    a_run_is_stopped_and_a_host_drained_by_keyboard_and_a_viewer_is_refused,
    hostile_names_logs_and_services_do_nothing,
    a_long_log_opens_at_its_end_and_is_searched_and_outlives_a_restart
);

#[test]
fn every_empty_page_names_a_command() {
    play(&Berth::with_settings("local_host: false"), "empty_pages");
}

#[test]
fn every_busy_page_fits_a_desk_and_a_phone() {
    let berth = with_gpus(8);
    let _hosts = Phantoms::join(&berth, "rack", 3);
    [97, 88, 35].into_iter().zip(0..).for_each(|(percent, card)| inject(&berth, card, "use", percent));
    inject(&berth, 7, "xid", 79);
    berth.serve("chat", json!({"replicas": 2}));
    berth.submit(Host, "flaky", "echo boom; exit 3", json!({"retry": {"max_attempts": 2}}));
    play(&berth, "busy_pages");
}

#[test]
fn offers_are_filtered() {
    play(&Market::new("lambda").berth, "offers");
}
