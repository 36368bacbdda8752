//! Reads the API server's replies.

use std::{
    io::{self, BufReader, Read},
    time::Duration,
};

use http_body_util::{BodyExt as _, Limited};
use hyper::{
    Response,
    body::{Buf as _, Bytes},
    header::RETRY_AFTER,
};
use kube::{client::Body, core::Status};
use serde::de::DeserializeOwned;
use tokio::{sync::mpsc, task::spawn_blocking};

use super::api::{Failure, FailureKind};

const LONGEST_REFUSAL: usize = 64 * 1024;
/// No `Retry-After` is followed for longer than this.
const LONGEST_RETRY_AFTER: Duration = Duration::from_mins(10);

/// Passes on a success. kube's own check loses the header `Retry-After`.
pub(super) async fn accept(response: Response<Body>) -> Result<Response<Body>, Failure> {
    let code = response.status();
    if code.is_success() {
        return Ok(response);
    }
    let asked = (response.headers().get(RETRY_AFTER))
        .and_then(|seconds| seconds.to_str().ok()?.parse().ok())
        .map(Duration::from_secs);
    let body = Limited::new(response.into_body(), LONGEST_REFUSAL).collect();
    let body = body.await.unwrap_or_default().to_bytes();
    let status = serde_json::from_slice(&body)
        .unwrap_or_else(|_| Status::failure(&String::from_utf8_lossy(&body), ""));
    Err(Failure {
        status: Some(code.as_u16()),
        retry_after: asked.unwrap_or_default().min(LONGEST_RETRY_AFTER),
        ..kube::Error::Api(status.with_code(code.as_u16()).boxed()).into()
    })
}

/// Parses JSON on another thread, as it arrives. Only the fields of `T` take memory, however much
/// the objects hold besides.
pub(super) async fn parse<T: DeserializeOwned + Send + 'static>(
    mut body: Body,
) -> Result<T, Failure> {
    let (pieces, rest) = mpsc::channel(4);
    let piece = Bytes::new();
    let parser = spawn_blocking(|| serde_json::from_reader(BufReader::new(Pieces { piece, rest })));
    while let Some(frame) = body.frame().await {
        // A parser that has stopped has its reason.
        if (pieces.send(frame?.into_data().unwrap_or_default()).await).is_err() {
            break;
        }
    }
    drop(pieces);
    let parsed = (parser.await).map_err(|error| Failure::new(FailureKind::Malformed, error))?;
    Ok(parsed.map_err(kube::Error::SerdeError)?)
}

/// Ends when the sender is dropped.
struct Pieces {
    piece: Bytes,
    rest: mpsc::Receiver<Bytes>,
}

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty()
            && let Some(next) = self.rest.blocking_recv()
        {
            self.piece = next;
        }
        (&mut self.piece).reader().read(buffer)
    }
}
