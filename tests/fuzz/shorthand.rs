//! The values that have a grammar of their own.
#![no_main]

use berth_config::shorthand;
use berth_protocol::{cron::Cron, items::Items, join::JoinToken, time::Timestamp};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = (shorthand::size_range(text), shorthand::duration(text), shorthand::volume(text), shorthand::file(text));
    let _ = (shorthand::repo(text), shorthand::nfs(text, None), shorthand::variable(text), shorthand::port(text));
    let _ = (shorthand::cpu(text), shorthand::gpu(text).map(|gpu| gpu.to_string()), text.parse::<JoinToken>());
    if let Ok(items) = text.parse::<Items>() {
        assert_eq!(items.to_string().parse::<Items>().as_ref(), Ok(&items));
        assert_eq!(items.without(&items).count(), 0);
    }
    let now = Timestamp(1_700_000_000_000);
    assert!(text.parse::<Cron>().ok().and_then(|cron| cron.next_after(now)).is_none_or(|next| next > now));
});
