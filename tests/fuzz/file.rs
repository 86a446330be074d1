//! Users' files, in each dialect, and `server.yml`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = berth_config::read_settings("server.yml", bytes).map_err(|error| error.to_string());
    for document in berth_config::read_documents("file", bytes).map_err(|error| error.to_string()).into_iter().flatten()
    {
        let env = document.variables().into_iter().map(|(name, value)| (name, value.unwrap_or_default())).collect();
        let _ = document.task(&env, &[]).map(|task| (berth_config::file_of(&task.spec), task.spec.show_resources()));
    }
});
