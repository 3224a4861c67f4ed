//! EC2, with stale and absent answers and terminates that have no effect.

use super::{
    checks,
    replica::Line,
    world::{Shared, World, chance, up_to},
};
use crate::{
    cloud::{Ec2, Query},
    termination::{Class, Code, Fault, Instance, InstanceId, Reason, State, TimeExt, secs},
};
use async_trait::async_trait;
use serde_json::json;

fn not_found(id: &InstanceId) -> Fault {
    Fault::new(Class::Retryable, Code::NotFound, format!("The instance ID '{id}' does not exist"))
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

    pub fn send_event(&mut self, kind: &str, detail: serde_json::Value) {
        if self.policy.event_source {
            let event = json!({"source": "aws.ec2", "detail-type": kind, "time": self.now().whole(), "detail": detail});
            self.enqueue(event.to_string().into_bytes(), secs(0));
        }
    }

    pub fn report_state(&mut self, id: &InstanceId, state: State) {
        self.send_event("EC2 Instance State-change Notification", json!({"instance-id": id, "state": state}));
    }

    pub fn set_state(&mut self, id: &InstanceId, state: State) {
        let now = self.now();
        let machine = self.machines.get_mut(id).unwrap();
        machine.before = Some((std::mem::replace(&mut machine.instance.state, state), now));
        machine.cause_given = true;
        self.note(format_args!("{id} is {state}"));
        self.report_state(id, state);
        if let Some(mut node) = self.node_of(id).filter(|node| node.unready_since.is_none()).cloned() {
            node.unready_since = Some(now.whole());
            self.put_node(node);
        }
    }

    pub fn shut_down(&mut self, shared: &Shared, id: &InstanceId) {
        if self.machines[id].instance.state.is_alive() && !chance(self.faults.terminate_lost) {
            self.set_state(id, State::ShuttingDown);
            let (id, slow) = (id.clone(), !self.idyll && chance(0.03));
            let shutdown = self.shutdown.unwrap_or(up_to(if slow { 400 } else { 30 }));
            shared.after(shutdown, move |world, shared| {
                world.set_state(&id, State::Terminated);
                // EC2 forgets a terminated instance, and sometimes at once.
                if !world.idyll && world.shutdown.is_none() && chance(0.1) {
                    world.machines.get_mut(&id).unwrap().absent = world.now()..jiff::Timestamp::MAX;
                }
                super::scenario::reuse_names(shared, &id);
            });
        }
    }
}

#[async_trait]
impl Ec2 for Line {
    async fn describe(&self, query: Query<'_>, _: Option<String>) -> Result<(Vec<Instance>, Option<String>), Fault> {
        self.call(|world| {
            world.describes += usize::from(!matches!(query, Query::Cluster(_)));
            let found = match query {
                Query::Filter(ids) => ids.iter().filter_map(|id| world.shown(id)).collect(),
                Query::Cluster(_) => world.machines.keys().filter_map(|id| world.shown(id)).collect(),
                Query::Ids(ids)
                    if ids.iter().any(|id| {
                        world.machines.get(id).is_some_and(|machine| machine.zone_down_until > world.now())
                    }) =>
                {
                    return Err(Fault::unavailable("the zone is impaired"));
                }
                Query::Ids(ids) => {
                    ids.iter().map(|id| world.shown(id).ok_or_else(|| not_found(id))).collect::<Result<_, _>>()?
                }
            };
            Ok((found, None))
        })
        .await
    }

    async fn terminate(&self, ids: &[InstanceId], _: bool) -> Result<(), Fault> {
        self.call(|world| {
            world.note(format_args!("terminate {ids:?}"));
            world.terminates += 1;
            ids.iter().for_each(|id| checks::terminating(world, id));
            if let Some(id) = ids.iter().find(|id| world.machines[*id].absent.contains(&world.now())) {
                return Err(not_found(id));
            }
            if ids.iter().any(|id| world.machines[id].protected) {
                return Err(Fault::new(Class::Blocked(Reason::TerminationProtection), Code::Refused, "protected"));
            }
            ids.iter().for_each(|id| world.shut_down(&self.world, id));
            Ok(())
        })
        .await
    }

    async fn is_protected(&self, id: &InstanceId) -> Result<bool, Fault> {
        self.call(|world| Ok(world.machines[id].protected)).await
    }
}
