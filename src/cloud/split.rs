//! One bad id fails a whole call. This finds it, so that the others go through.

use crate::termination::{Fault, InstanceId};
use std::collections::BTreeMap;

/// Calls with all `ids`, and after a fault that `about_ids` accepts, with ever smaller groups.
/// Any other fault, a throttle above all, ends the calls: splitting would only add load.
pub async fn isolate<T: Clone, F: Future<Output = Result<Vec<T>, Fault>>>(
    ids: &[InstanceId],
    call: impl Fn(Vec<InstanceId>) -> F,
    about_ids: impl Fn(&Fault) -> bool,
) -> Vec<Result<T, Fault>> {
    let mut results = BTreeMap::new();
    let mut groups = vec![super::distinct(ids)];
    let mut ended_by = Fault::unavailable("EC2 did not answer for this instance");
    while let Some(group) = groups.pop() {
        match call(group.clone()).await {
            Ok(replies) => results.extend(group.into_iter().zip(replies.into_iter().map(Ok))),
            Err(fault) if !about_ids(&fault) => {
                ended_by = fault;
                break;
            }
            Err(fault) => {
                let named: Vec<_> = InstanceId::named_in(&fault.message).collect();
                let alone = group.len() == 1;
                let (bad, mut rest): (Vec<_>, Vec<_>) = group.into_iter().partition(|id| alone || named.contains(id));
                if bad.is_empty() {
                    groups.push(rest.split_off(rest.len() / 2));
                }
                groups.extend((!rest.is_empty()).then_some(rest));
                results.extend(bad.into_iter().map(|id| (id, Err(fault.clone()))));
            }
        }
    }
    ids.iter().map(|id| results.get(id).cloned().unwrap_or_else(|| Err(ended_by.clone()))).collect()
}
