//! An AWS account of one test's own on the shared moto, behind a gateway that adds what moto lacks: the actions of an
//! IAM policy, the Price List, and EC2's refusal to delete a subnet that has a network interface.

pub mod price_list;
pub mod seed;

use super::{aws::Moto, http_client, repository, serve, world::World};
use aws_config::{Region, SdkConfig};
use aws_sdk_ec2::config::{Credentials, SharedCredentialsProvider};
use axum::{
    Router,
    body::{Body, to_bytes},
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use http::{StatusCode, request::Parts};
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

/// An access key of this form may do anything in the account whose id follows.
const ADMINISTRATOR: &str = "admin";

#[derive(Clone)]
pub struct Account {
    pub id: String,
    pub url: String,
    moto: kube::Client,
    rules: Arc<Mutex<Rules>>,
}

#[derive(Default)]
pub struct Rules {
    /// `None` allows every action.
    pub allowed: Option<BTreeSet<String>>,
    /// Actions, regions and role ARNs for which every call is denied.
    pub denied: Vec<String>,
    /// An action that is never answered.
    pub hangs: Option<&'static str>,
    /// What the product has asked for.
    pub asked: BTreeSet<String>,
    pub price_list: price_list::Quota,
}

pub fn new_account_id() -> String {
    fastrand::u64(100_000_000_000..1_000_000_000_000).to_string()
}

/// The actions that one of the shipped policies allows.
pub fn actions_of(policy: &str) -> BTreeSet<String> {
    let policy: Value =
        serde_json::from_slice(&std::fs::read(repository(&format!("config/aws/{policy}"))).unwrap()).unwrap();
    let actions = policy["Statement"].as_array().unwrap().iter().flat_map(|one| one["Action"].as_array().unwrap());
    actions.map(|action| action.as_str().unwrap().into()).collect()
}

impl Account {
    /// The product is aimed at it, with the actions of that policy.
    pub async fn open(world: &mut World, policy: &str) -> Self {
        let rules = Arc::new(Mutex::new(Rules { allowed: Some(actions_of(policy)), ..Rules::default() }));
        let moto = http_client(&Moto::shared().await.url, None);
        let mut account = Self { id: new_account_id(), url: String::new(), moto, rules };
        account.url = serve(Router::new().fallback(Self::answer).with_state(account.clone())).await;
        world.env.insert("AWS_ENDPOINT_URL", account.url.clone());
        account
    }

    pub fn rules(&self) -> MutexGuard<'_, Rules> {
        self.rules.lock()
    }

    /// The access key of that account's administrator.
    pub fn administrator(id: &str) -> String {
        format!("{ADMINISTRATOR}{id}")
    }

    async fn config(&self, id: &str, region: &str) -> SdkConfig {
        let credentials = Credentials::new(Self::administrator(id), "test", None, None, "test");
        (super::aws::config(&self.url).await.into_builder().region(Region::new(region.to_owned())))
            .credentials_provider(SharedCredentialsProvider::new(credentials))
            .build()
    }

    async fn answer(State(account): State<Self>, request: Request) -> Response {
        let (mut head, body) = request.into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap();
        let form: HashMap<_, _> = url::form_urlencoded::parse(&body).into_owned().collect();
        let signed = head.headers["authorization"].to_str().unwrap().to_owned();
        let scope: Vec<_> = signed.split_once("Credential=").unwrap().1.split('/').collect();
        let (key, region, service) = (scope[0], scope[2], scope[3]);
        let action = format!("{service}:{}", action_name(&head, &form));
        let id = key.strip_prefix(ADMINISTRATOR);
        if id.is_none() {
            let (is_denied, hangs) = account.note(&action, [Some(region), form.get("RoleArn").map(String::as_str)]);
            if hangs {
                return std::future::pending().await;
            }
            if is_denied {
                return refusal(service, StatusCode::FORBIDDEN, "AccessDenied");
            }
        }
        if service == "pricing" {
            if !account.rules().price_list.allows_another() {
                return refusal(service, StatusCode::BAD_REQUEST, "Throttling");
            }
            return price_list::answer(&serde_json::from_slice(&body).unwrap()).to_string().into_response();
        }
        // moto knows the account of an assumed role's key by itself.
        if let Some(id) = id.or((key == "test").then_some(&account.id)) {
            head.headers.insert("x-moto-account-id", id.parse().unwrap());
        }
        head.headers.remove("host");
        if action == "ec2:DeleteSubnet" && account.has_interfaces(&head, &form["SubnetId"]).await {
            return refusal(service, StatusCode::BAD_REQUEST, "DependencyViolation");
        }
        account.forward(head, body.to_vec()).await.map(Body::new)
    }

    /// Whether the call is denied, and whether it hangs. STS needs no permission to say who is calling.
    fn note(&self, action: &str, about: [Option<&str>; 2]) -> (bool, bool) {
        let mut rules = self.rules();
        let is_allowed = action.starts_with("sts:") || rules.allowed.as_ref().is_none_or(|all| all.contains(action));
        let is_denied = rules.denied.iter().any(|denied| denied == action || about.contains(&Some(denied)));
        rules.asked.insert(action.into());
        (is_denied || !is_allowed, rules.hangs == Some(action))
    }

    async fn forward(&self, head: Parts, body: Vec<u8>) -> http::Response<kube::client::Body> {
        self.moto.send(http::Request::from_parts(head, body.into())).await.unwrap()
    }

    async fn has_interfaces(&self, head: &Parts, subnet: &str) -> bool {
        let mut head = head.clone();
        head.headers.remove("content-length");
        let query = format!(
            "Action=DescribeNetworkInterfaces&Version=2016-11-15&Filter.1.Name=subnet-id&Filter.1.Value.1={subnet}"
        );
        let answer = self.forward(head, query.into()).await.into_body().collect_bytes().await.unwrap();
        String::from_utf8_lossy(&answer).contains("eni-")
    }
}

fn action_name(head: &Parts, form: &HashMap<String, String>) -> String {
    let target = head.headers.get("x-amz-target").and_then(|target| target.to_str().ok()?.rsplit('.').next());
    let of_eks = (head.method == "GET" && head.uri.path().starts_with("/clusters/")).then_some("DescribeCluster");
    target.or(of_eks).or(form.get("Action").map(String::as_str)).unwrap_or("Other").into()
}

/// In the shape of that service's protocol.
fn refusal(service: &str, status: StatusCode, code: &str) -> Response {
    let error = format!("<Error><Code>{code}</Code><Message>refused</Message></Error>");
    let body = match service {
        "ec2" => {
            format!("<Response><Errors>{}</Errors></Response>", error.replace("AccessDenied", "UnauthorizedOperation"))
        }
        "iam" | "sts" => format!("<ErrorResponse>{error}</ErrorResponse>"),
        _ => json!({"__type": format!("{code}Exception"), "message": "refused"}).to_string(),
    };
    (status, body).into_response()
}
