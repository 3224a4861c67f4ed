//! Sorts the errors of the API server into retryable, blocked and permanent.
//!
//! It marks a webhook's refusal and RBAC's only in its sentences, so they are read here, once, into a class.

use super::login;
use crate::model::{Class, Code, DENIED, Fault, OUTAGE, PERMANENT, Reason, THROTTLED, error_chain, printable};
use kube::core::Status;

pub fn classify(error: &kube::Error) -> Fault {
    match error {
        kube::Error::Api(status) => classify_status(status, Asked::Other),
        other => Fault::unavailable(format!(
            "the API server call failed: {}",
            login::failure(other).unwrap_or_else(|| error_chain(other))
        )),
    }
}

/// What the API server was asked to do.
#[derive(Clone, Copy, PartialEq)]
pub enum Asked {
    /// To evict or delete a pod.
    RemovePod,
    Other,
}

/// Priority and fairness, and proxies, answer in plain text.
pub fn classify_answer(code: u16, header: Option<&str>, body: &[u8], asked: Asked) -> Fault {
    let fault = match serde_json::from_slice::<Status>(body) {
        Ok(status) if !status.message.is_empty() => classify_status(&status.with_code(code), asked),
        // Only the API server's own Status proves an object absent. A proxy's 404 does not.
        _ if code == 404 => not_served(),
        _ => classify_status(&Status::failure(&String::from_utf8_lossy(body), "").with_code(code), Asked::Other),
    };
    fault.retrying_after(header)
}

pub fn no_answer() -> Fault {
    Fault::unavailable("the API server did not answer in time")
}

fn not_served() -> Fault {
    let message =
        "the API server does not serve this resource. Check the kubeconfig, and that Karpenter's v1 CRDs are installed";
    Fault { http_status: Some(404), ..Fault::new(Class::Permanent, Code::Unavailable, message) }
}

/// Whether the kind of object is unknown there, as opposed to one object being absent.
pub fn is_not_served(fault: &Fault) -> bool {
    fault.http_status == Some(404) && fault.code == Code::Unavailable
}

/// Whether an API server that has the resource was there to give this fault.
pub fn is_answer(fault: &Fault) -> bool {
    fault.http_status.is_some() && !is_not_served(fault)
}

pub fn is_by_admission_policy(fault: &Fault) -> bool {
    fault.message.contains("ValidatingAdmissionPolicy '")
}

/// RBAC's refusal is an answer where the right is optional. Any other fault stays one.
pub fn apart_from_denial<T>(answer: Result<T, Fault>) -> Result<Result<T, Fault>, Fault> {
    match answer {
        Err(fault) if fault.code != Code::Denied => Err(fault),
        answer => Ok(answer),
    }
}

fn classify_status(status: &Status, asked: Asked) -> Fault {
    let text = &status.message;
    let causes = status.details.iter().flat_map(|details| &details.causes);
    if let Some(cause) = causes.into_iter().find(|cause| cause.reason == "DisruptionBudget") {
        // The message is the budget's name alone: the rest of the sentence holds counters.
        let name = cause.message.strip_prefix("The disruption budget ").and_then(|rest| rest.split(' ').next());
        return Fault::new(
            Class::Blocked(Reason::PodDisruptionBudget),
            Code::Refused,
            printable(name.unwrap_or("(unnamed)")),
        );
    }
    // Nothing can be created in a namespace that is going, and nobody is left there to read an Event.
    if status.details.iter().flat_map(|details| &details.causes).any(|cause| cause.reason == "NamespaceTerminating") {
        return Fault::new(Class::Permanent, Code::NotFound, "the namespace is being deleted");
    }
    let rbac = text.contains("cannot") && text.contains("resource \"");
    // Whole phrases, since the text also holds the object's name.
    let admission =
        ["admission webhook \"", "calling webhook \"", "AdmissionPolicy '"].iter().any(|words| text.contains(words));
    // Webhooks that outlast the whole request are not named in its 504.
    let refusal = admission || text.contains("PodDisruptionBudget") || matches!(status.code, 400 | 403 | 422 | 504);
    let (class, code) = match status.code {
        403 if rbac => DENIED,
        _ if asked == Asked::RemovePod && refusal => (Class::Blocked(Reason::EvictionRefused), Code::Refused),
        // One object's webhook is not an outage of the API server, whatever its status code.
        _ if admission => PERMANENT,
        403 => DENIED,
        404 if status.is_not_found() => (Class::Retryable, Code::NotFound),
        404 => return not_served(),
        409 => (Class::Retryable, Code::Conflict),
        429 => THROTTLED,
        401 | 408 | 410 | 500.. => OUTAGE,
        _ => PERMANENT,
    };
    let message = printable(&format!("the API server answered {}: {text}", status.code));
    Fault { http_status: Some(status.code), ..Fault::new(class, code, message) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::secs;
    use serde_json::json;

    #[test]
    fn an_object_that_is_called_webhook_is_like_any_other() {
        for (status, reason, text, code) in [
            (404, "NotFound", "pods \"cert-manager-webhook-1\" not found", Code::NotFound),
            (
                409,
                "Conflict",
                "Operation cannot be fulfilled on pods \"webhook\": the object has been modified",
                Code::Conflict,
            ),
        ] {
            let body = json!({"code": status, "reason": reason, "message": text}).to_string();
            for asked in [Asked::Other, Asked::RemovePod] {
                assert_eq!(classify_answer(status, None, body.as_bytes(), asked).code, code, "{text}");
            }
        }
    }

    #[test]
    fn a_429_on_an_eviction_is_a_budget_only_when_it_says_so() {
        let cause = json!({"reason": "DisruptionBudget", "message": "The disruption budget web needs 2 healthy pods and has 1 currently"});
        let budget = json!({"message": "Cannot evict pod", "details": {"causes": [cause]}}).to_string();
        let fault = classify_answer(429, None, budget.as_bytes(), Asked::RemovePod);
        assert_eq!((fault.class, fault.message.as_str()), (Class::Blocked(Reason::PodDisruptionBudget), "web"));

        let fault = classify_answer(429, Some("7"), b"Too many requests, please try again later.", Asked::RemovePod);
        assert_eq!((fault.class, fault.code, fault.retry_after), (Class::Retryable, Code::Throttled, Some(secs(7))));

        let webhook = json!({"message": "admission webhook \"db\" denied the request"}).to_string();
        assert_eq!(
            classify_answer(429, None, webhook.as_bytes(), Asked::RemovePod).class,
            Class::Blocked(Reason::EvictionRefused)
        );
    }

    #[test]
    fn a_plain_404_does_not_prove_an_object_absent() {
        assert_ne!(classify_answer(404, None, b"404 page not found", Asked::Other).code, Code::NotFound);
    }
}
