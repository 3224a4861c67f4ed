//! Sorts the errors of RabbitMQ into retryable, blocked and permanent.

use crate::model::{DENIED, Fault, OUTAGE, PERMANENT, error_chain};
use lapin::protocol::{AMQPErrorKind, AMQPHardError, AMQPSoftError};

impl From<lapin::Error> for Fault {
    fn from(error: lapin::Error) -> Self {
        let (class, code) = match error.kind() {
            lapin::ErrorKind::ProtocolError(error) => match error.kind() {
                AMQPErrorKind::Soft(AMQPSoftError::ACCESSREFUSED) => DENIED,
                AMQPErrorKind::Hard(AMQPHardError::NOTALLOWED) => DENIED,
                AMQPErrorKind::Soft(AMQPSoftError::PRECONDITIONFAILED) => PERMANENT,
                _ => OUTAGE,
            },
            _ => OUTAGE,
        };
        Fault::new(class, code, format!("RabbitMQ: {}", error_chain(&error)))
    }
}
