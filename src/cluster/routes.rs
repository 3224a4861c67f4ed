//! Where each write is sent, and what the API server answers it with.

use super::{
    Write, Written,
    client::{CLAIMS, NODE_CLASSES, NODE_POOLS, NODES, decode, escaped},
};
use crate::{
    model::{Fault, Pod},
    telemetry::ApiCall,
};
use http::Method;

impl Write<'_> {
    /// The name under which it is counted, its method and its path.
    pub(super) fn route(self) -> (ApiCall, Method, String) {
        match self {
            Self::PatchClaim(name) => (ApiCall::Patch, Method::PATCH, format!("{CLAIMS}/{}", escaped(name))),
            Self::PatchClaimStatus(name) => {
                (ApiCall::Patch, Method::PATCH, format!("{CLAIMS}/{}/status", escaped(name)))
            }
            Self::DeleteClaim(name) => (ApiCall::Delete, Method::DELETE, format!("{CLAIMS}/{}", escaped(name))),
            Self::PatchNode(name) => (ApiCall::Patch, Method::PATCH, format!("{NODES}/{}", escaped(name))),
            Self::DeleteNode(name) => (ApiCall::Delete, Method::DELETE, format!("{NODES}/{}", escaped(name))),
            Self::DeleteNodePool(name) => (ApiCall::Delete, Method::DELETE, format!("{NODE_POOLS}/{}", escaped(name))),
            Self::PatchNodeClass(name) => (ApiCall::Patch, Method::PATCH, format!("{NODE_CLASSES}/{}", escaped(name))),
            Self::DeleteNodeClass(name) => {
                (ApiCall::Delete, Method::DELETE, format!("{NODE_CLASSES}/{}", escaped(name)))
            }
            Self::Evict(pod) => (ApiCall::Evict, Method::POST, format!("{}/eviction", pod_path(pod))),
            // Only in the URL do webhooks see that it is one.
            Self::TryEvict(pod) => (ApiCall::Evict, Method::POST, format!("{}/eviction?dryRun=All", pod_path(pod))),
            Self::PatchPod(pod) => (ApiCall::Patch, Method::PATCH, pod_path(pod)),
            Self::DeletePod(pod) => (ApiCall::Delete, Method::DELETE, pod_path(pod)),
            Self::CreateEvent(namespace) => {
                (ApiCall::Event, Method::POST, format!("/api/v1/namespaces/{}/events", escaped(namespace)))
            }
        }
    }

    pub(super) fn written(self, answer: &[u8]) -> Result<Written, Fault> {
        // A deletion that is complete answers with a Status in place of the object.
        Ok(match self {
            Self::PatchClaim(_) | Self::PatchClaimStatus(_) => Written::Claim(decode(answer)?),
            Self::PatchNode(_) => Written::Node(decode(answer)?),
            Self::PatchPod(_) => Written::Pod(decode(answer)?),
            Self::DeleteClaim(_) => decode(answer).map_or(Written::Nothing, Written::Claim),
            Self::DeleteNode(_) => decode(answer).map_or(Written::Nothing, Written::Node),
            Self::DeleteNodePool(_)
            | Self::PatchNodeClass(_)
            | Self::DeleteNodeClass(_)
            | Self::Evict(_)
            | Self::TryEvict(_)
            | Self::DeletePod(_)
            | Self::CreateEvent(_) => Written::Nothing,
        })
    }
}

pub(super) fn pod_path(pod: &Pod) -> String {
    format!("/api/v1/namespaces/{}/pods/{}", escaped(&pod.namespace), escaped(&pod.name))
}
