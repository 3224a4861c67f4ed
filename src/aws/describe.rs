//! Describes single instances, in batches: by a filter, and by id where the filter is silent or fails.

use super::{Query, distinct, limited::Limited};
use crate::{
    model::{Code, Description, Fault, InstanceId},
    runtime::{
        Bucket,
        batch::{Call, Caller},
    },
};
use async_trait::async_trait;
use futures::future::join_all;
use std::{collections::BTreeMap, sync::Arc};
use tokio::time::Instant;

/// How often a failing lookup of ids whose zones are unknown is halved, to get the well ones through.
const SPLITS: usize = 3;

pub struct Wanted {
    pub id: InstanceId,
    pub zone: Option<String>,
}

/// With the time at which the call was sent.
pub type Described = (Description, Instant);

type Request = (InstanceId, Caller<Described>);

/// With a further limit, for those that can wait.
pub struct Describes(pub Arc<Limited>, pub Option<Bucket>);

#[async_trait]
impl Call for Describes {
    type Item = Wanted;
    type Reply = Described;

    async fn ready(&self) {
        if let Some(further_limit) = &self.1 {
            further_limit.take(|| None).await;
        }
        self.0.buckets.reads.take().await;
    }

    async fn call(&self, wanted: Vec<Wanted>, callers: Vec<Caller<Described>>) {
        let (asked_at, skips_filter) = (Instant::now(), self.0.only_ids_work());
        let ids = distinct(wanted.iter().map(|wanted| &wanted.id));
        let mut found = BTreeMap::new();
        if !skips_filter {
            match self.0.filter(Query::Filter(&ids)).await {
                Ok(filtered) => found = filtered,
                Err(_) if self.0.only_ids_work() => {}
                Err(fault) => return callers.into_iter().for_each(|caller| caller.reply(Err(fault.clone()))),
            }
        }
        // A filter is silent about an instance in a disrupted zone; only a lookup by id tells that from "not found".
        // One such id fails the whole lookup, so each zone gets its own.
        let mut zones: BTreeMap<_, Vec<Request>> = BTreeMap::new();
        for (Wanted { id, zone }, caller) in wanted.into_iter().zip(callers) {
            match found.get(&id) {
                Some(instance) => caller.reply(Ok((Description::Found(instance.clone()), asked_at))),
                None => zones.entry(zone).or_default().push((id, caller)),
            }
        }
        let lookups = zones.into_iter().enumerate().map(|(index, (zone, requests))| async move {
            let is_paid_for = skips_filter && index == 0;
            if !is_paid_for {
                self.0.buckets.reads.take().await;
            }
            self.look_up(requests, if zone.is_some() { 0 } else { SPLITS }).await;
        });
        join_all(lookups).await;
    }
}

impl Describes {
    /// The caller has paid for the first call.
    async fn look_up(&self, requests: Vec<Request>, mut splits: usize) {
        let mut groups = vec![requests];
        while let Some(group) = groups.pop() {
            let (ids, asked_at) = (distinct(group.iter().map(|(id, _)| id)), Instant::now());
            match self.0.describe(Query::Ids(&ids)).await {
                Ok(found) => {
                    for (id, caller) in group {
                        let description = found.get(&id).cloned().map_or(Description::NotFound, Description::Found);
                        caller.reply(Ok((description, asked_at)));
                    }
                }
                Err(fault) => {
                    let (named, mut rest): (Vec<_>, Vec<_>) =
                        group.into_iter().partition(|(id, _)| ids.len() == 1 || fault.about.contains(id));
                    let may_split = match fault.code {
                        Code::NotFound | Code::Refused | Code::Conflict => true,
                        Code::Unavailable => splits > 0,
                        Code::Throttled | Code::Denied => false,
                    };
                    if !named.is_empty() {
                        groups.push(rest);
                        fail(named, &fault, asked_at);
                    } else if may_split {
                        splits = splits.saturating_sub(1);
                        groups.extend([rest.split_off(rest.len() / 2), rest]);
                    } else {
                        fail(rest, &fault, asked_at);
                    }
                }
            }
            groups.retain(|group| group.iter().any(|(_, caller)| !caller.has_gone()));
            if !groups.is_empty() {
                self.0.buckets.reads.take_spare().await;
            }
        }
    }
}

fn fail(requests: Vec<Request>, fault: &Fault, asked_at: Instant) {
    for (id, caller) in requests {
        caller.reply(match fault.code {
            Code::NotFound => Ok((Description::NotFound, asked_at)),
            // EC2 has just answered about other ids.
            Code::Unavailable => {
                let message = format!("{fault}. The zone of {id} may be disrupted");
                Err(Fault { message, about: vec![id], ..fault.clone() })
            }
            Code::Throttled | Code::Conflict | Code::Denied | Code::Refused => Err(fault.clone()),
        });
    }
}
