//! EC2, with stale and absent answers and terminates that have no effect.

use super::{
    checks,
    line::{Line, Service},
    world::{Machine, Shared, World, chance, up_to},
};
use async_trait::async_trait;
use nodeclaim_reaper::{
    aws::{Ec2Api, OsShutdown, Query},
    model::{Class, Code, Fault, Instance, InstanceId, InstanceState, Protection, Reason, TimeExt, secs},
};
use serde_json::json;
use tokio::time::Instant;

fn all_found<'a>(missing: impl Iterator<Item = &'a InstanceId>) -> Result<(), Fault> {
    let about: Vec<_> = missing.cloned().collect();
    if about.is_empty() {
        Ok(())
    } else {
        Err(Fault { about, ..Fault::new(Class::Retryable, Code::NotFound, "they do not exist") })
    }
}

impl World {
    /// What a Describe shows, which is not always the truth.
    pub fn shown(&self, id: &InstanceId) -> Option<Instance> {
        let now = self.now();
        let machine =
            self.machines.get(id).filter(|machine| !machine.absent.contains(&now) && machine.zone_down_until <= now)?;
        let stale = machine.before.filter(|(_, until)| now.after(*until) < secs(10) && chance(self.faults.stale_read));
        Some(Instance { state: stale.map_or(machine.instance.state, |(state, _)| state), ..machine.instance.clone() })
    }

    pub fn send_event(&mut self, source: &str, kind: &str, detail: serde_json::Value) {
        if self.policy.event_source {
            let event = json!({
                "source": source,
                "detail-type": kind,
                "account": self.account,
                "region": self.policy.region,
                "time": self.now().whole(),
                "detail": detail,
            });
            self.enqueue(event.to_string().into_bytes().into(), secs(0));
        }
    }

    pub fn report_state(&mut self, id: &InstanceId, state: InstanceState) {
        self.send_event(
            "aws.ec2",
            "EC2 Instance State-change Notification",
            json!({"instance-id": id, "state": state}),
        );
    }

    pub fn set_state(&mut self, id: &InstanceId, state: InstanceState) {
        let now = self.now();
        let machine = self.machines.get_mut(id).unwrap();
        machine.before = Some((std::mem::replace(&mut machine.instance.state, state), now));
        machine.cause_given = true;
        self.note(format_args!("{id} is {state}"));
        self.report_state(id, state);
        for mut node in self.nodes_of(id).into_iter().filter(|node| node.unready_since.is_none()) {
            node.unready_since = Some(now.whole());
            self.put_node(node);
        }
    }

    pub fn shut_down(&mut self, shared: &Shared, id: &InstanceId) {
        let machine = &self.machines[id];
        if machine.instance.state.is_alive() && !machine.immortal && !chance(self.faults.terminate_lost) {
            self.set_state(id, InstanceState::ShuttingDown);
            let (id, slow) = (id.clone(), !self.idyll && chance(0.03));
            let shutdown = self.shutdown.unwrap_or(up_to(if slow { 400 } else { 30 }));
            shared.after(shutdown, move |world, shared| {
                world.set_state(&id, InstanceState::Terminated);
                // EC2 forgets a terminated instance, and sometimes at once.
                if !world.idyll && world.shutdown.is_none() && chance(0.1) {
                    let (now, machine) = (world.now(), world.machines.get_mut(&id).unwrap());
                    (machine.absent, machine.aged_out) = (now..jiff::Timestamp::MAX, chance(0.5));
                }
                super::scenario::reuse_names(shared, &id);
            });
        }
    }
}

#[async_trait]
impl Ec2Api for Line {
    async fn describe(&self, query: Query<'_>, _: Option<String>) -> Result<(Vec<Instance>, Option<String>), Fault> {
        self.call(Service::Ec2, |world| {
            world.describes += usize::from(!matches!(query, Query::Cluster(_)));
            let is_dark = |machine: &Machine| machine.zone_down_until > world.now();
            let found: Vec<Instance> = match query {
                Query::Filter(_) | Query::Cluster(_)
                    if world.zones_fail_filters && world.machines.values().any(is_dark) =>
                {
                    return Err(Fault::unavailable("a zone is impaired"));
                }
                Query::Filter(ids) => ids.iter().filter_map(|id| world.shown(id)).collect(),
                Query::Cluster(_) => world.machines.keys().filter_map(|id| world.shown(id)).collect(),
                Query::Ids(ids) if ids.iter().filter_map(|id| world.machines.get(id)).any(is_dark) => {
                    return Err(Fault::unavailable("the zone is impaired"));
                }
                Query::Ids(ids) => {
                    let is_aged_out = |id| world.machines.get(id).is_some_and(|machine| machine.aged_out);
                    all_found(ids.iter().filter(|id| world.shown(id).is_none() && !is_aged_out(*id)))?;
                    ids.iter().filter_map(|id| world.shown(id)).collect()
                }
            };
            self.life.lock().described.extend(found.iter().map(|instance| (instance.id.clone(), world.now())));
            Ok((found, None))
        })
        .await
    }

    async fn terminate(&self, ids: &[InstanceId], _: OsShutdown, send_by: Instant) -> Result<(), Fault> {
        if Instant::now() > send_by {
            return Err(Fault::stale());
        }
        checks::terminate_sent(&mut self.world.lock(), &self.life.lock(), ids);
        self.call(Service::Ec2, |world| {
            world.note(format_args!("terminate {ids:?}"));
            world.terminates += 1;
            ids.iter().for_each(|id| checks::terminating(world, id));
            all_found(ids.iter().filter(|id| world.machines[*id].absent.contains(&world.now())))?;
            if ids.iter().any(|id| world.machines[id].denied) {
                return Err(Fault::new(Class::Blocked(Reason::Unauthorized), Code::Denied, "denied"));
            }
            if let Some((id, protection)) = ids.iter().find_map(|id| Some((id, world.machines[id].protection?))) {
                return Err(Fault { about: vec![id.clone()], ..Fault::protected(protection) });
            }
            for id in ids {
                let now = world.now();
                world.machines.get_mut(id).unwrap().terminated_at.get_or_insert(now);
                world.shut_down(&self.world, id);
            }
            Ok(())
        })
        .await
    }

    async fn has(&self, id: &InstanceId, protection: Protection) -> Result<bool, Fault> {
        self.call(Service::Ec2, |world| Ok(world.machines[id].protection == Some(protection))).await
    }
}
