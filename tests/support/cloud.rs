//! Several AWS accounts and regions behind one endpoint: STS, EKS, and a scripted EC2 for each.
//! As in AWS, the credentials and the region that a call is signed with decide where it lands.

use super::{
    ACCOUNT, REGION, ago, cluster::Cluster, ec2::Ec2, objects::merged, process::tool, repository, secs, serve,
};
use aws_smithy_types::base64;
use axum::{
    Router,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

pub const EXTERNAL_ID: &str = "shared-word";
const SECRET: &str = "of-a-session";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub account: &'static str,
    pub region: &'static str,
    pub zone: &'static str,
}

/// Where the product's own credentials are.
pub const HOME: Place = Place { account: ACCOUNT, region: REGION, zone: "us-west-2a" };
pub const OTHER_ACCOUNT: Place = Place { account: "210987654321", ..HOME };
pub const OTHER_REGION: Place = Place { region: "eu-west-1", zone: "eu-west-1a", ..HOME };
/// Only that account has the region enabled.
pub const OPT_IN: Place = Place { region: "af-south-1", zone: "af-south-1a", ..OTHER_ACCOUNT };

impl Place {
    pub fn stamp(&self, event: Value) -> Value {
        merged(event, &json!({"account": self.account, "region": self.region}))
    }

    pub fn role(&self) -> String {
        format!("arn:aws:iam::{}:role/reaper", self.account)
    }
}

pub struct Accounts {
    ec2: BTreeMap<Place, Ec2>,
    /// What DescribeCluster answers.
    pub eks: BTreeMap<(Place, String), Value>,
    /// The account of each access key that STS has issued, and when it expires.
    pub sessions: BTreeMap<String, (String, Instant)>,
    pub session_lasts: Duration,
}

#[derive(Clone)]
pub struct Cloud {
    pub url: String,
    accounts: Arc<Mutex<Accounts>>,
}

fn refusal(status: StatusCode, code: &'static str) -> Response {
    let error = format!("<ErrorResponse><Error><Code>{code}</Code><Message>refused</Message></Error></ErrorResponse>");
    (status, error).into_response()
}

impl Cloud {
    pub async fn start() -> Self {
        let accounts = Accounts { ec2: [].into(), eks: [].into(), sessions: [].into(), session_lasts: secs(3600) };
        let mut cloud = Self { url: String::new(), accounts: Arc::new(accounts.into()) };
        let router = Router::new()
            .route("/", post(Self::answer))
            .route("/clusters/{name}", get(Self::describe_cluster))
            .route("/authenticate/{name}", post(Self::review_token));
        cloud.url = serve(router.with_state(cloud.clone())).await;
        cloud
    }

    pub fn accounts(&self) -> MutexGuard<'_, Accounts> {
        self.accounts.lock()
    }

    pub async fn ec2(&self, place: Place) -> Ec2 {
        let fresh = Ec2::start().await;
        fresh.script().place = Some(place);
        self.accounts().ec2.entry(place).or_insert(fresh).clone()
    }

    /// Makes it a cluster of EKS, which takes the tokens of that account's sessions.
    pub async fn manage(&self, cluster: &mut Cluster, place: Place, name: &str) {
        cluster.authenticate_by(&format!("{}/authenticate/{name}", self.url)).await;
        let authority = json!({"data": base64::encode(cluster.certificates())});
        let description =
            json!({"name": name, "status": "ACTIVE", "endpoint": cluster.url(), "certificateAuthority": authority});
        self.accounts().eks.insert((place, name.into()), description);
    }

    /// `None` once the key has expired.
    fn account_of(&self, key: &str) -> Option<String> {
        match self.accounts().sessions.get(key) {
            Some((account, expires)) => (Instant::now() < *expires).then(|| account.clone()),
            None => Some(ACCOUNT.into()),
        }
    }

    /// The account and the region.
    fn signer(&self, headers: &HeaderMap) -> Option<(String, String)> {
        let scope: Vec<_> =
            headers["authorization"].to_str().unwrap().split("Credential=").nth(1)?.split('/').collect();
        Some((self.account_of(scope[0])?, scope[2].into()))
    }

    async fn answer(State(cloud): State<Self>, headers: HeaderMap, body: String) -> Response {
        let Some((account, region)) = cloud.signer(&headers) else {
            return refusal(StatusCode::BAD_REQUEST, "ExpiredToken");
        };
        let form: HashMap<String, String> = url::form_urlencoded::parse(body.as_bytes()).into_owned().collect();
        let action = form.get("Action").map_or("", String::as_str);
        let result = match action {
            "GetCallerIdentity" => {
                format!("<Account>{account}</Account><Arn>arn:aws:iam::{account}:user/operator</Arn>")
            }
            "AssumeRole" if region == OPT_IN.region && account != OPT_IN.account => {
                return refusal(StatusCode::FORBIDDEN, "InvalidClientTokenId");
            }
            "AssumeRole" if form.get("ExternalId").is_some_and(|id| id == EXTERNAL_ID) => {
                cloud.open_session(&form["RoleArn"])
            }
            "AssumeRole" => return refusal(StatusCode::FORBIDDEN, "AccessDenied"),
            _ => {
                let is_there = |(place, _): &(Place, Ec2)| place.account == account && place.region == region;
                let found = cloud.accounts().ec2.clone().into_iter().find(is_there);
                let ec2 = if let Some((_, ec2)) = found { ec2 } else { Ec2::start().await };
                return Ec2::answer(State(ec2), headers, body).await.into_response();
            }
        };
        format!("<{action}Response><{action}Result>{result}</{action}Result></{action}Response>").into_response()
    }

    fn open_session(&self, role: &str) -> String {
        let mut accounts = self.accounts();
        let (key, lasts) = (format!("ASIA{:016}", accounts.sessions.len()), accounts.session_lasts);
        accounts.sessions.insert(key.clone(), (role.split(':').nth(4).unwrap().into(), Instant::now() + lasts));
        format!(
            "<Credentials><AccessKeyId>{key}</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>\
             <SessionToken>a/b+c=</SessionToken><Expiration>{}</Expiration></Credentials>",
            ago(-(lasts.as_secs() as i64))
        )
    }

    async fn describe_cluster(State(cloud): State<Self>, Path(name): Path<String>, headers: HeaderMap) -> Response {
        let error = |status, kind| (status, [("x-amzn-errortype", kind)], "{}").into_response();
        let Some((account, region)) = cloud.signer(&headers) else {
            return error(StatusCode::FORBIDDEN, "ExpiredTokenException");
        };
        let is_it =
            |(place, known): &(Place, String)| place.account == account && place.region == region && *known == name;
        match cloud.accounts().eks.iter().find(|(key, _)| is_it(key)) {
            Some((_, cluster)) => json!({"cluster": cluster}).to_string().into_response(),
            None => error(StatusCode::NOT_FOUND, "ResourceNotFoundException"),
        }
    }

    async fn review_token(State(cloud): State<Self>, Path(name): Path<String>, body: String) -> Response {
        let review: Value = serde_json::from_str(&body).unwrap();
        let mut python = tool("moto", "python");
        python.args([
            &repository("tests/support/check_eks_token.py"),
            review["spec"]["token"].as_str().unwrap(),
            &name,
            SECRET,
        ]);
        let checked = tokio::process::Command::from(python).output().await.unwrap();
        let account =
            cloud.account_of(String::from_utf8_lossy(&checked.stdout).trim()).filter(|_| checked.status.success());
        let status =
            json!({"authenticated": account.is_some(), "user": {"username": account, "groups": ["nodeclaim-reaper"]}});
        let answer = json!({"apiVersion": review["apiVersion"], "kind": "TokenReview", "status": status});
        ([("content-type", "application/json")], answer.to_string()).into_response()
    }
}
