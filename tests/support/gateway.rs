//! An HTTP proxy in front of the API server. It logs what the product asks, and can answer in the server's place.

use super::{cluster::Api, serve};
use axum::{
    Router,
    body::{Body, to_bytes},
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

#[derive(Clone, Debug)]
pub struct Asked {
    pub method: String,
    pub path: String,
    pub body: Value,
    pub status: u16,
    pub at: Instant,
}

/// Picks the requests to fail, by method and path, and says with which status.
type Interception = Box<dyn FnMut(&str, &str) -> Option<u16> + Send>;

#[derive(Clone)]
pub struct Gateway {
    pub url: String,
    api: Api,
    log: Arc<Mutex<Vec<Asked>>>,
    interception: Arc<Mutex<Option<Interception>>>,
    lags: Arc<AtomicBool>,
}

impl Gateway {
    pub async fn to(api: &Api) -> Self {
        let mut gateway = Self {
            url: String::new(),
            api: api.clone(),
            log: Arc::default(),
            interception: Arc::default(),
            lags: Arc::default(),
        };
        gateway.url = serve(Router::new().fallback(Self::forward).with_state(gateway.clone())).await;
        gateway
    }

    pub fn intercept(&self, pick: impl FnMut(&str, &str) -> Option<u16> + Send + 'static) {
        *self.interception.lock() = Some(Box::new(pick));
    }

    /// From now on a watch shows nothing and ends on time, as on an API server whose watch cache has fallen behind.
    pub fn let_watches_lag(&self) {
        self.lags.store(true, Relaxed);
    }

    pub fn stop_intercepting(&self) {
        *self.interception.lock() = None;
    }

    /// Everything but Lease traffic, which goes on whatever happens.
    pub fn requests(&self) -> Vec<Asked> {
        self.log.lock().iter().filter(|asked| !asked.path.contains("/leases")).cloned().collect()
    }

    pub fn writes(&self) -> Vec<Asked> {
        self.requests().into_iter().filter(|asked| asked.method != "GET").collect()
    }

    pub fn wrote_anything(&self) -> bool {
        self.log.lock().iter().any(|asked| asked.method != "GET")
    }

    async fn forward(State(gateway): State<Self>, request: Request) -> Response {
        let (mut head, body) = request.into_parts();
        let (method, path, at) = (head.method.to_string(), head.uri.to_string(), Instant::now());
        let body = to_bytes(body, usize::MAX).await.unwrap_or_default();
        if let Some((_, rest)) = path.split_once("timeoutSeconds=").filter(|_| gateway.lags.load(Relaxed)) {
            let lasts = super::secs(rest.split('&').next().unwrap().parse().unwrap());
            let end = futures::FutureExt::map(tokio::time::sleep(lasts), |()| Ok::<_, Infallible>(""));
            return Body::from_stream(futures::stream::once(end)).into_response();
        }
        let intercepted = gateway.interception.lock().as_mut().and_then(|pick| pick(&method, &path));
        head.headers.remove("host");
        head.headers.remove("authorization");
        let response = match intercepted.map(|status| http::StatusCode::from_u16(status).unwrap()) {
            Some(status) if status == 429 => {
                (status, [("retry-after", "2")], "Too many requests, please try again later.").into_response()
            }
            Some(status) => {
                (status, json!({"kind": "Status", "code": status.as_u16(), "message": "staged failure"}).to_string())
                    .into_response()
            }
            None => match gateway.api.0.send(http::Request::from_parts(head, body.to_vec().into())).await {
                Ok(response) => response.map(Body::new),
                Err(_) => http::StatusCode::BAD_GATEWAY.into_response(),
            },
        };
        let body = serde_json::from_slice(&body).unwrap_or_default();
        gateway.log.lock().push(Asked { method, path, body, status: response.status().as_u16(), at });
        response
    }
}
