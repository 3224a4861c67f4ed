//! Karpenter's other objects, and its Events.

use super::{Object, Reference, Time};
use crate::model::{KarpenterObject, Kind, NODEPOOL, NodePool, PoolBudget, Shift, Uid, Usage, is_object_name};
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, de::IgnoredAny};

/// A NodePool, an EC2NodeClass, a claim or a Node.
#[derive(Deserialize)]
pub struct AnyObject(Object<AnySpec, AnyStatus>);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AnySpec {
    node_class_ref: Option<Reference>,
    template: Option<Box<Template>>,
    instance_profile: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    spec: AnySpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AnyStatus {
    instance_profile: Option<String>,
}

impl AnyObject {
    pub fn read(self, kind: Kind) -> KarpenterObject {
        let Object { mut metadata, spec, status } = self.0;
        let reference = spec.node_class_ref.or(spec.template.and_then(|template| template.spec.node_class_ref));
        let class = reference.filter(Reference::is_ec2_node_class).map(|reference| reference.name);
        KarpenterObject {
            kind,
            class: if kind == Kind::NodeClass { Some(metadata.name.clone()) } else { class },
            nodepool: metadata.labels.remove(NODEPOOL),
            supplied_profile: spec.instance_profile,
            resolved_profile: status.instance_profile,
            meta: metadata.into(),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PoolSpec {
    disruption: Disruption,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Disruption {
    budgets: Option<Vec<PoolBudget>>,
}

/// Without its usage.
impl<'de> Deserialize<'de> for NodePool {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Object::<PoolSpec, IgnoredAny> { metadata, spec, .. } = Object::deserialize(deserializer)?;
        let budgets = spec.disruption.budgets.unwrap_or(vec![PoolBudget::default()]);
        Ok(Self { name: metadata.name, budgets, usage: Usage::default() })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Involved {
    uid: String,
}

/// An Event on a NodePool or a claim.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KarpenterEvent {
    involved_object: Involved,
    reason: String,
    message: String,
    last_timestamp: Time,
    event_time: Time,
}

impl KarpenterEvent {
    /// If it says that the pods of its claim fit nowhere else: the claim, when it was last said, and the message.
    pub fn lack_of_room(self) -> Option<(Uid, Timestamp, String)> {
        let at = self.last_timestamp.of_event().or(self.event_time.of_event())?;
        let is_it = self.message.to_lowercase().starts_with("not all pods would schedule");
        Some((self.involved_object.uid.parse().ok().filter(|_| is_it)?, at, self.message))
    }

    pub fn shift(self) -> Option<(String, Shift)> {
        let active = match self.reason.as_str() {
            "ZonalShiftActive" => true,
            "ZonalShiftCleared" => false,
            _ => return None,
        };
        let at = self.last_timestamp.of_event().or(self.event_time.of_event())?;
        let zone = self.message.split_once(" zone ")?.1.split(' ').next().filter(|zone| is_object_name(zone))?;
        Some((zone.into(), Shift { at, active }))
    }
}
