//! What one stage of an escalation answers.

use crate::policy::action::Action;
use jiff::Timestamp;

pub enum Due {
    Nothing,
    At(Timestamp),
    Now(Vec<Action>),
}
