//! The one place where the errors of AWS, Kubernetes and RabbitMQ become retryable, blocked or permanent.

use crate::{
    termination::{Class, Code, Fault, InstanceId, Protection, Reason, secs},
    text::{chain, printable},
};
use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};
use kube::core::Status;
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use std::time::Duration;

const DENIED: (Class, Code) = (Class::Blocked(Reason::Unauthorized), Code::Denied);
const OUTAGE: (Class, Code) = (Class::Retryable, Code::Unavailable);
const THROTTLED: (Class, Code) = (Class::Retryable, Code::Throttled);
const PERMANENT: (Class, Code) = (Class::Permanent, Code::Refused);

/// The longest that SQS can delay a message.
const LONGEST_RETRY_AFTER: u64 = 900;

fn retry_after(header: Option<&str>) -> Option<Duration> {
    header?.trim().parse().ok().map(|count: u64| secs(count.min(LONGEST_RETRY_AFTER)))
}

/// `action` is the IAM name of the call, such as `ec2:DescribeInstances`.
pub fn aws<E: ProvideErrorMetadata + std::error::Error + 'static>(action: &str, error: &SdkError<E>) -> Fault {
    let Some(response) = error.raw_response() else {
        return Fault::unavailable(format!("{action} failed: {}", chain(error)));
    };
    let fault = aws_answer(action, response.status().as_u16(), error.code(), error.message());
    Fault { retry_after: retry_after(response.headers().get("retry-after")), ..fault }
}

pub fn aws_answer(action: &str, status: u16, code: Option<&str>, message: Option<&str>) -> Fault {
    let name = code.unwrap_or_default();
    let (class, kind) = match name {
        _ if status == 429 || name.contains("Throttl") => THROTTLED,
        "RequestLimitExceeded" | "OverLimit" => THROTTLED,
        // Credentials are renewed and clocks corrected without us.
        "AuthFailure"
        | "RequestExpired"
        | "ExpiredToken"
        | "ExpiredTokenException"
        | "InvalidClientTokenId"
        | "UnrecognizedClientException"
        | "InvalidSecurity"
        | "SignatureDoesNotMatch" => OUTAGE,
        "InvalidInstanceID.NotFound" => (Class::Retryable, Code::NotFound),
        "IncorrectInstanceState" | "IncorrectState" => (Class::Retryable, Code::Conflict),
        "InvalidInstanceID.Malformed" => (Class::Blocked(Reason::InvalidProviderID), Code::Refused),
        "OperationNotPermitted" if message.is_some_and(|text| text.contains("disableApiStop")) => {
            (Class::Protected(Protection::Stop), Code::Refused)
        }
        "OperationNotPermitted" => (Class::Protected(Protection::Termination), Code::Refused),
        _ if name == "UnauthorizedOperation" || name.contains("AccessDenied") => DENIED,
        _ if name.ends_with("NonExistentQueue") || name == "QueueDoesNotExist" => (Class::Permanent, Code::NotFound),
        _ if status >= 500 || status == 408 || code.is_none() => OUTAGE,
        _ => PERMANENT,
    };
    let text = match (code, message) {
        // A denial's own text differs with each call and each replica.
        (Some(code), Some(message)) if kind != Code::Denied => format!("{action} answered {code}: {message}"),
        (Some(code), _) => format!("{action} answered {code}"),
        (None, _) => format!("{action} answered HTTP {status} with nothing readable"),
    };
    let about = InstanceId::named_in(message.unwrap_or_default()).collect();
    Fault { about, ..Fault::new(class, kind, printable(&text)) }
}

pub fn kubernetes(error: &kube::Error) -> Fault {
    match error {
        kube::Error::Api(status) => kubernetes_status(status, Asked::Other),
        other => Fault::unavailable(format!("the API server call failed: {}", chain(other))),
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
pub fn kubernetes_answer(code: u16, header: Option<&str>, body: &[u8], asked: Asked) -> Fault {
    let fault = match serde_json::from_slice::<Status>(body) {
        Ok(status) if !status.message.is_empty() => kubernetes_status(&status.with_code(code), asked),
        // Only the API server's own Status proves an object absent. A proxy's 404 does not.
        _ if code == 404 => Fault::new(Class::Permanent, Code::Unavailable, NOT_SERVED),
        _ => kubernetes_status(&Status::failure(&String::from_utf8_lossy(body), "").with_code(code), Asked::Other),
    };
    Fault { retry_after: retry_after(header), ..fault }
}

pub const NOT_SERVED: &str =
    "the API server does not serve this resource. Check the kubeconfig, and that Karpenter's v1 CRDs are installed";

const ANSWERED: &str = "the API server answered";

/// Whether an API server was there to give this fault.
pub fn is_answer(fault: &Fault) -> bool {
    fault.message.contains(ANSWERED)
}

fn kubernetes_status(status: &Status, asked: Asked) -> Fault {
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
        404 => return Fault::new(Class::Permanent, Code::Unavailable, NOT_SERVED),
        409 => (Class::Retryable, Code::Conflict),
        429 => THROTTLED,
        401 | 408 | 410 | 500.. => OUTAGE,
        _ => PERMANENT,
    };
    Fault::new(class, code, printable(&format!("{ANSWERED} {}: {text}", status.code)))
}

pub fn rabbitmq(error: &lapin::Error) -> Fault {
    let (class, code) = match error.kind() {
        lapin::ErrorKind::ProtocolError(error) => match error.kind() {
            AMQPErrorKind::Soft(AMQPSoftError::ACCESSREFUSED) => DENIED,
            AMQPErrorKind::Hard(lapin::protocol::AMQPHardError::NOTALLOWED) => DENIED,
            AMQPErrorKind::Soft(AMQPSoftError::PRECONDITIONFAILED) => PERMANENT,
            _ => OUTAGE,
        },
        _ => OUTAGE,
    };
    Fault::new(class, code, format!("RabbitMQ: {}", chain(error)))
}

#[cfg(test)]
mod tests {
    use super::*;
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
                assert_eq!(kubernetes_answer(status, None, body.as_bytes(), asked).code, code, "{text}");
            }
        }
    }

    #[test]
    fn aws_codes_have_their_class() {
        for (status, code, class) in [
            (503, "RequestLimitExceeded", Class::Retryable),
            (400, "ThrottlingException", Class::Retryable),
            (400, "RequestExpired", Class::Retryable),
            (400, "InvalidInstanceID.NotFound", Class::Retryable),
            (500, "InternalError", Class::Retryable),
            (403, "UnauthorizedOperation", Class::Blocked(Reason::Unauthorized)),
            (400, "OperationNotPermitted", Class::Protected(Protection::Termination)),
            (400, "InvalidParameterValue", Class::Permanent),
        ] {
            assert_eq!(aws_answer("ec2:X", status, Some(code), Some("text")).class, class, "{code}");
        }
    }

    #[test]
    fn a_denial_reads_the_same_each_time() {
        let denial = |text| aws_answer("ec2:TerminateInstances", 403, Some("UnauthorizedOperation"), Some(text));
        assert_eq!(denial("Encoded message: abc"), denial("Encoded message: xyz"));
    }

    #[test]
    fn a_429_on_an_eviction_is_a_budget_only_when_it_says_so() {
        let cause = json!({"reason": "DisruptionBudget", "message": "The disruption budget web needs 2 healthy pods and has 1 currently"});
        let budget = json!({"message": "Cannot evict pod", "details": {"causes": [cause]}}).to_string();
        let fault = kubernetes_answer(429, None, budget.as_bytes(), Asked::RemovePod);
        assert_eq!((fault.class, fault.message.as_str()), (Class::Blocked(Reason::PodDisruptionBudget), "web"));

        let fault = kubernetes_answer(429, Some("7"), b"Too many requests, please try again later.", Asked::RemovePod);
        assert_eq!((fault.class, fault.code, fault.retry_after), (Class::Retryable, Code::Throttled, Some(secs(7))));

        let webhook = json!({"message": "admission webhook \"db\" denied the request"}).to_string();
        assert_eq!(
            kubernetes_answer(429, None, webhook.as_bytes(), Asked::RemovePod).class,
            Class::Blocked(Reason::EvictionRefused)
        );
    }

    #[test]
    fn a_plain_404_does_not_prove_an_object_absent() {
        assert_ne!(kubernetes_answer(404, None, b"404 page not found", Asked::Other).code, Code::NotFound);
    }
}
