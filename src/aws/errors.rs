//! Sorts the errors of AWS into retryable, blocked and permanent.

use crate::model::{
    Class, Code, DENIED, Fault, InstanceId, OUTAGE, PERMANENT, Protection, Reason, THROTTLED, error_chain, printable,
};
use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};

/// `action` is the IAM name of the call, such as `ec2:DescribeInstances`.
pub fn classify<E: ProvideErrorMetadata + std::error::Error + 'static>(action: &str, error: &SdkError<E>) -> Fault {
    let Some(response) = error.raw_response() else {
        return Fault::unavailable(format!("{action} failed: {}", error_chain(error)));
    };
    let fault = classify_answer(action, response.status().as_u16(), error.code(), error.message());
    fault.retrying_after(response.headers().get("retry-after"))
}

pub fn classify_answer(action: &str, status: u16, code: Option<&str>, message: Option<&str>) -> Fault {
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
        "NoSuchEntity" | "ResourceNotFoundException" => (Class::Permanent, Code::NotFound),
        _ if name.starts_with("Invalid") && name.ends_with(".NotFound") => (Class::Permanent, Code::NotFound),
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

#[cfg(test)]
mod tests {
    use super::*;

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
            assert_eq!(classify_answer("ec2:X", status, Some(code), Some("text")).class, class, "{code}");
        }
    }

    #[test]
    fn a_denial_reads_the_same_each_time() {
        let denial = |text| classify_answer("ec2:TerminateInstances", 403, Some("UnauthorizedOperation"), Some(text));
        assert_eq!(denial("Encoded message: abc"), denial("Encoded message: xyz"));
    }
}
