//! A read-only HTTP server that no client can tie up.

use std::{collections::VecDeque, convert::Infallible, sync::Arc, time::Duration};

use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode,
    body::Bytes,
    header::{ALLOW, CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    task::JoinHandle,
    time::{sleep, timeout},
};

/// One more evicts the oldest, so idle clients cannot lock out the kubelet's probes.
const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 * 1024;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);

pub(super) struct Reply {
    status: StatusCode,
    content_type: &'static str,
    body: String,
}

impl Reply {
    fn new(status: StatusCode, body: impl Into<String>) -> Self {
        Self {
            status,
            content_type: "text/plain; charset=utf-8",
            body: body.into(),
        }
    }

    pub(super) fn ok(body: impl Into<String>) -> Self {
        Self::new(StatusCode::OK, body)
    }

    pub(super) fn unavailable(body: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, body)
    }

    pub(super) fn with_content_type(self, content_type: &'static str) -> Self {
        Self {
            content_type,
            ..self
        }
    }
}

/// Answers each GET with what `handler` gives for its path, and never returns.
pub(super) async fn serve(
    listener: TcpListener,
    handler: impl Fn(&str) -> Option<Reply> + Send + Sync + 'static,
) {
    let handler = Arc::new(handler);
    let mut connections = VecDeque::<JoinHandle<()>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely. Do not spin.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
        }
        let handler = Arc::clone(&handler);
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(respond(&request, &*handler)))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        connections.push_back(tokio::spawn(async {
            drop(timeout(CONNECTION_LIFETIME, connection).await)
        }));
        // Lets a request that has already arrived be answered before a burst can evict it.
        tokio::task::yield_now().await;
    }
}

fn respond<B>(
    request: &Request<B>,
    handler: impl Fn(&str) -> Option<Reply>,
) -> Response<Full<Bytes>> {
    let reply = if matches!(*request.method(), Method::GET | Method::HEAD) {
        handler(request.uri().path())
            .unwrap_or_else(|| Reply::new(StatusCode::NOT_FOUND, "not found\n"))
    } else {
        Reply::new(StatusCode::METHOD_NOT_ALLOWED, "this server is read-only\n")
    };
    let mut response = Response::new(reply.body.into());
    *response.status_mut() = reply.status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(reply.content_type));
    response
        .headers_mut()
        .insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    response
}
