//! Karpenter's other objects, and its Events.

use super::{Object, Reference, Time};
use crate::model::{KarpenterObject, Kind, NODEPOOL, Shift, is_object_name};
use serde::Deserialize;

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

/// An Event on a NodePool.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ShiftEvent {
    reason: String,
    message: String,
    last_timestamp: Time,
    event_time: Time,
}

impl ShiftEvent {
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
