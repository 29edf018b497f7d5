//! The page's files, which are part of the program.

use super::reply::Payload;

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../../page/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "api.js",
    "base.css",
    "controls.js",
    "dom.js",
    "focus.js",
    "format.js",
    "graph/layers.js",
    "graph/model.js",
    "graph/paint.js",
    "graph/panel.js",
    "graph/scene.js",
    "graph/search.js",
    "graph/view.js",
    "health.css",
    "health.js",
    "hits.js",
    "icon.svg",
    "index.html",
    "inspector.js",
    "main.js",
    "notices.js",
    "panels.css",
    "ranks.js",
    "tensor/elements.js",
    "tensor/heat-map.js",
    "tensor/histogram.js",
    "tensor/panel.js",
    "tensor/statistics.js",
    "tensor/tensor.css",
    "watchpoints.js",
];

pub fn find(path: &str) -> Option<Payload> {
    let wanted = if path == "/" { "index.html" } else { path.strip_prefix('/')? };
    let (name, text) = FILES.iter().find(|(name, _)| *name == wanted)?;
    let kind = match name.rsplit_once('.')?.1 {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Some(Payload(kind, (*text).into()))
}
