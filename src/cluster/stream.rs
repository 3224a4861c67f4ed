//! One watch request, as a stream of changes.

use super::{
    Changes, Kube, Seen,
    client::{Selection, decode, escaped},
    errors::{classify, no_answer},
};
use crate::{
    model::{Fault, error_chain, secs},
    telemetry::ApiCall,
};
use futures::{AsyncBufReadExt, StreamExt, stream};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};
use std::time::Duration;
use tokio::time::timeout;

/// How long after its end a watch counts as dead.
const OVERDUE: Duration = secs(5);
const OPEN_TIMEOUT: Duration = secs(10);

#[derive(Deserialize)]
struct Event<'a> {
    r#type: Kind,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Kind {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

/// How much of each object the API server sends.
#[derive(Clone, Copy)]
pub enum Detail {
    Whole,
    Metadata,
}

impl Detail {
    fn media_type(self) -> &'static str {
        match self {
            Self::Whole => "application/json",
            Self::Metadata => "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1, application/json",
        }
    }
}

impl Kube {
    /// All that has changed since `version`. The server ends it after `lasts`.
    pub(super) async fn open_watch<T: DeserializeOwned + Send + 'static>(
        &self,
        path: &str,
        selection: Selection<'_>,
        version: &str,
        lasts: Duration,
        detail: Detail,
    ) -> Result<Changes<T>, Fault> {
        let url = format!(
            "{path}?watch=true&allowWatchBookmarks=true&timeoutSeconds={}&resourceVersion={}{}",
            lasts.as_secs(),
            escaped(version),
            selection.query().map_or(String::new(), |query| format!("&{query}"))
        );
        let request =
            self.request(http::Method::GET, &url).await?.header(http::header::ACCEPT, detail.media_type()).body(vec![]);
        let request = request.map_err(|error| Fault::permanent(error_chain(&error)))?;
        let body = timeout(OPEN_TIMEOUT, self.client.request_stream(request)).await;
        let body = body.map_or_else(|_| Err(no_answer()), |body| body.map_err(|error| classify(&error)));
        self.telemetry.metrics.count_api_call(ApiCall::Watch, &body);
        let lines = Box::pin(body?.lines());
        let next = move |mut lines: std::pin::Pin<Box<futures::io::Lines<_>>>| async move {
            let Some(line) = timeout(lasts + OVERDUE, lines.next()).await.map_err(|_| no_answer())? else {
                return Ok(None);
            };
            let line: String =
                line.map_err(|error| Fault::unavailable(format!("the watch broke: {}", error_chain(&error))))?;
            Ok(Some((read(&line)?, lines)))
        };
        Ok(stream::try_unfold(lines, next).boxed())
    }
}

fn read<T: DeserializeOwned>(line: &str) -> Result<Seen<T>, Fault> {
    let Event { r#type: kind, object } = decode(line.as_bytes())?;
    let json = object.get().as_bytes();
    match kind {
        Kind::Added | Kind::Modified => decode(json).map(Seen::Applied),
        Kind::Deleted => decode(json).map(Seen::Deleted),
        Kind::Bookmark => match decode::<Value>(json)?["metadata"]["resourceVersion"].as_str() {
            Some(version) => Ok(Seen::Bookmark(version.into())),
            None => Err(Fault::unavailable("a bookmark has no resourceVersion")),
        },
        Kind::Error => Err(classify(&kube::Error::Api(decode(json)?))),
    }
}
