//! What one stage of an escalation answers.

use crate::policy::action::Action;
use jiff::Timestamp;

pub enum Next {
    Nothing,
    At(Timestamp),
    Now(Vec<Action>),
}
