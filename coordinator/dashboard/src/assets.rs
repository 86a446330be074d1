//! The style sheet and the scripts, which are part of the binary.

use std::sync::LazyLock;

use axum::{
    extract::Path,
    http::{
        StatusCode,
        header::{CACHE_CONTROL, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
};

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 4] = [
    ("style.css", "text/css; charset=utf-8", include_str!("../assets/style.css")),
    ("page.js", SCRIPT, include_str!("../assets/page.js")),
    ("terminal.js", SCRIPT, include_str!("../assets/terminal.js")),
    ("log.js", SCRIPT, include_str!("../assets/log.js")),
];

/// It changes with their content, so that a browser can keep them for ever.
pub fn url(name: &str) -> String {
    static EDITION: LazyLock<u32> = LazyLock::new(|| crc32fast::hash(FILES.map(|(.., text)| text).concat().as_bytes()));
    format!("/assets/{name}?v={:x}", *EDITION)
}

pub async fn serve(Path(name): Path<String>) -> Response {
    match FILES.into_iter().find(|(own, ..)| *own == name) {
        Some((_, kind, text)) => {
            ([(CONTENT_TYPE, kind), (CACHE_CONTROL, "max-age=31536000, immutable")], text).into_response()
        }
        None => StatusCode::NOT_FOUND.into_response(),
    }
}
