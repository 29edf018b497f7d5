//! Keeps other sites' pages from using the user's browser to reach the debugger.

use hyper::{HeaderMap, StatusCode, header};

use super::reply::Refusal;

/// The host and port may be any, as they are at the near end of a tunnel.
pub fn check_site(headers: &HeaderMap) -> Result<(), Refusal> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let host = text(header::HOST).unwrap_or_default();
    match text(header::ORIGIN) {
        Some(origin) if origin.split_once("://").is_none_or(|(_, site)| site != host) => {
            Err(Refusal(StatusCode::FORBIDDEN, format!("{origin:?} is another site")))
        }
        _ => Ok(()),
    }
}
