//! The page's files and requests, over HTTP/1.

mod access;
mod api;
mod files;
mod reply;
mod seen;
mod state;

use std::convert::Infallible;
use std::sync::Arc;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::time::timeout;

use self::reply::{JSON, Payload, Refusal};
use self::seen::Seen;
use super::hub::Hub;
use super::limits;

/// With Trusted Types and no policy, the browser refuses to parse any string as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";
const HEADERS: [(&str, &str); 5] = [
    ("content-security-policy", POLICY),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub async fn serve(hub: Arc<Hub>, stream: TcpStream) {
    let service = service_fn(|request| async {
        let (status, Payload(kind, body)) = match answer(&hub, request).await {
            Ok(payload) => (StatusCode::OK, payload),
            Err(Refusal(status, why)) => (status, Payload("text/plain; charset=utf-8", why.into())),
        };
        let mut response = Response::new(Full::new(body));
        *response.status_mut() = status;
        let headers = HEADERS.into_iter().chain([("content-type", kind)]);
        response.headers_mut().extend(
            headers.map(|(name, text)| {
                (HeaderName::from_static(name), HeaderValue::from_static(text))
            }),
        );
        Ok::<_, Infallible>(response)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(limits::STALL);
    let _the_page_asks_again = builder.serve_connection(TokioIo::new(stream), service).await;
}

async fn answer(hub: &Hub, request: Request<Incoming>) -> Result<Payload, Refusal> {
    let (head, body) = request.into_parts();
    access::check_site(&head.headers)?;
    let refusal = |status, reason: &str| Refusal(status, reason.into());
    let Some(call) = head.uri.path().strip_prefix("/api/") else {
        let file = files::find(head.uri.path());
        return file.ok_or_else(|| refusal(StatusCode::NOT_FOUND, "there is no such file"));
    };
    // Whose the socket is proves nothing here: a tunnel is its user's, whoever is at its other end.
    if !hub.token.is_in(&head.headers) {
        let advice = "this debugger needs its token: open the whole link that it printed";
        return Err(refusal(StatusCode::UNAUTHORIZED, advice));
    }
    // Another site's form or image can't send this.
    let kind = head.headers.get(header::CONTENT_TYPE);
    if head.method != Method::POST || kind.is_none_or(|kind| kind != JSON) {
        return Err(refusal(StatusCode::BAD_REQUEST, "a request is a POST of application/json"));
    }
    let body = timeout(limits::STALL, Limited::new(body, limits::REQUEST_BYTES).collect()).await;
    let body = body.map_err(|_| refusal(StatusCode::REQUEST_TIMEOUT, "the request stalled"))?;
    let body = body.map_err(|error| format!("cannot read the request: {error}"))?;
    api::answer(hub, call, &Seen::read(&head.headers)?, &body.to_bytes()).await
}
