//! What the scripted EC2 answers. It follows EC2's API reference and throttling guide.

use super::{Ec2, Machine, Script};
use std::{collections::HashMap, fmt::Write};

pub type Form = HashMap<String, String>;
/// Status, code and message.
pub type Refusal = (u16, &'static str, String);

pub fn numbered(form: &Form, prefix: &str) -> Vec<String> {
    (1..).map_while(|index| form.get(&format!("{prefix}.{index}")).cloned()).collect()
}

fn state_xml(state: &str) -> String {
    let code = ["pending", "running", "shutting-down", "terminated", "stopping", "stopped"]
        .iter()
        .position(|name| *name == state);
    // The high byte is internal to EC2, and may be anything.
    format!("<code>{}</code><name>{state}</name>", 256 + 16 * code.unwrap())
}

impl Machine {
    /// The attribute that makes EC2 refuse to terminate it.
    pub fn protection(&self) -> Option<&'static str> {
        self.protected.then_some("disableApiTermination").or(self.stop_protected.then_some("disableApiStop"))
    }

    fn matches(&self, (name, values): &(String, Vec<String>)) -> Result<bool, Refusal> {
        let is_wanted = |value: &str| values.iter().any(|wanted| wanted == value);
        Ok(match (name.as_str(), name.strip_prefix("tag:")) {
            ("instance-state-name", _) => is_wanted(self.state),
            ("tag-key", _) => self.tags.iter().any(|(key, _)| is_wanted(key)),
            (_, Some(wanted)) => self.tags.iter().any(|(key, value)| key == wanted && is_wanted(value)),
            _ => return Err((400, "InvalidParameterValue", format!("unknown filter {name}"))),
        })
    }
}

impl Script {
    fn throttle(&mut self, bucket: usize, count: usize) -> Result<(), Refusal> {
        let allowed = self.buckets.as_mut().is_none_or(|buckets| buckets[bucket].take(count));
        if allowed { Ok(()) } else { Err((503, "RequestLimitExceeded", "Request limit exceeded.".into())) }
    }

    pub fn is_dark(&self, machine: &Machine) -> bool {
        self.disrupted_zone == Some(machine.zone)
    }

    fn exist(&self, ids: &[String], by_karpenter: bool) -> Result<(), Refusal> {
        if ids.iter().filter_map(|id| self.machines.get(id)).any(|machine| self.is_dark(machine)) {
            return Err((503, "Unavailable", "The zone is impaired.".into()));
        }
        let is_missing =
            |id: &&String| self.machines.get(*id).is_none_or(|machine| by_karpenter && machine.stale_for_karpenter);
        match ids.iter().filter(is_missing).cloned().collect::<Vec<_>>().join(", ") {
            missing if missing.is_empty() => Ok(()),
            missing => Err((400, "InvalidInstanceID.NotFound", format!("The instance IDs '{missing}' do not exist"))),
        }
    }

    pub(super) fn attribute(&mut self, form: &Form) -> Result<String, Refusal> {
        self.throttle(0, 1)?;
        let (id, name) = (&form["InstanceId"], form["Attribute"].as_str());
        self.exist(std::slice::from_ref(id), false)?;
        let value =
            if name == "disableApiStop" { self.machines[id].stop_protected } else { self.machines[id].protected };
        Ok(format!("<{name}><value>{value}</value></{name}>"))
    }

    pub(super) fn authorize(&mut self, ids: &[String], by_karpenter: bool) -> Result<(), Refusal> {
        self.exist(ids, by_karpenter)?;
        // A policy that is scoped by tags cannot match an instance that no longer has any.
        let is_denied = |machine: &Machine| machine.denied || machine.vanishes || machine.aged_out;
        let Some(denied) = ids.iter().find(|id| is_denied(&self.machines[*id])) else { return Ok(()) };
        self.machines.retain(|id, machine| id != denied || !machine.vanishes);
        Err((403, "UnauthorizedOperation", format!("Encoded authorization failure message: {}", fastrand::u64(..))))
    }

    pub(super) fn terminate(
        &mut self,
        ec2: &Ec2,
        ids: &[String],
        skip_os_shutdown: bool,
        by_karpenter: bool,
    ) -> Result<String, Refusal> {
        assert!((1..=1000).contains(&ids.len()), "TerminateInstances takes 1 to 1,000 ids");
        if let Some(left) = self.throttles.checked_sub(1) {
            self.throttles = left;
            return Err((503, "RequestLimitExceeded", "Request limit exceeded.".into()));
        }
        self.throttle(1, 1)?;
        self.throttle(2, ids.len())?;
        self.authorize(ids, by_karpenter)?;
        if skip_os_shutdown && ids.iter().any(|id| self.machines[id].cannot_skip_shutdown) {
            return Err((400, "OperationNotPermitted", "This instance type cannot skip its shutdown.".into()));
        }
        // Protection fails the call and spares the protected instance's zone. Instances in other zones go all the same.
        let protected: Vec<_> =
            ids.iter().filter_map(|id| Some((id, self.machines[id].zone, self.machines[id].protection()?))).collect();
        let mut xml = String::new();
        for id in ids {
            let Machine { zone, state: before, .. } = self.machines[id];
            if protected.iter().all(|(_, spared, _)| *spared != zone) {
                ec2.shut_down(self, id);
            }
            let (current, before) = (state_xml("shutting-down"), state_xml(before));
            let _ = write!(
                xml,
                "<item><instanceId>{id}</instanceId><currentState>{current}</currentState><previousState>{before}</previousState></item>"
            );
        }
        match protected.first() {
            None => Ok(format!("<instancesSet>{xml}</instancesSet>")),
            Some((id, _, attribute)) => Err((
                400,
                "OperationNotPermitted",
                format!("The instance '{id}' may not be terminated, as '{attribute}' is set."),
            )),
        }
    }

    /// Leaves in `ids` those that were asked about, by id or by filter.
    pub(super) fn describe(
        &mut self,
        form: &Form,
        ids: &mut Vec<String>,
        by_karpenter: bool,
    ) -> Result<String, Refusal> {
        self.throttle(0, 1)?;
        let filter = |index| {
            Some((form.get(&format!("Filter.{index}.Name"))?.clone(), numbered(form, &format!("Filter.{index}.Value"))))
        };
        let mut filters: Vec<_> = (1..).map_while(filter).collect();
        assert!(!ids.is_empty() || !filters.is_empty(), "a Describe with no filter lists every instance");
        assert!(ids.is_empty() || !form.contains_key("MaxResults"), "MaxResults cannot accompany ids");
        if filters.iter().any(|(_, values)| values.len() > 200) {
            return Err((400, "FilterLimitExceeded", "too many values".into()));
        }
        if ids.is_empty() && self.disrupted_zone.is_some() && self.disruption_fails_filters {
            return Err((503, "Unavailable", "A zone is impaired.".into()));
        }
        self.exist(ids, by_karpenter)?;
        ids.extend(filters.extract_if(.., |(name, _)| name == "instance-id").flat_map(|(_, values)| values));
        let candidates: Vec<_> = match ids.is_empty() {
            true => self.machines.iter().collect(),
            false => ids.iter().filter_map(|id| self.machines.get_key_value(id)).collect(),
        };
        let mut found = vec![];
        for (id, machine) in candidates {
            let is_hidden = self.is_dark(machine) || machine.aged_out || by_karpenter && machine.stale_for_karpenter;
            let verdicts: Result<Vec<bool>, _> = filters.iter().map(|filter| machine.matches(filter)).collect();
            found.extend((!is_hidden && !verdicts?.contains(&false)).then_some((id, machine)));
        }
        let start = form.get("NextToken").map_or(0, |token| token.parse().unwrap());
        let size = form.get("MaxResults").map_or(usize::MAX, |size| self.page_size.unwrap_or(size.parse().unwrap()));
        let mut xml = String::from("<reservationSet>");
        for (id, Machine { state, launched, tags, zone, image, .. }) in found.iter().skip(start).take(size) {
            let tags: String = tags
                .iter()
                .map(|(key, value)| format!("<item><key>{key}</key><value>{value}</value></item>"))
                .collect();
            let _ = write!(
                xml,
                "<item><instancesSet><item><instanceId>{id}</instanceId><instanceState>{}</instanceState><instanceType>m5.large</instanceType>\
                 <imageId>{image}</imageId><placement><availabilityZone>{zone}</availabilityZone></placement>\
                 <launchTime>{launched}</launchTime><tagSet>{tags}</tagSet>{}</item></instancesSet></item>",
                state_xml(state),
                self.details
            );
        }
        let next = Some(start.saturating_add(size)).filter(|next| *next < found.len());
        Ok(xml + "</reservationSet>" + &next.map_or(String::new(), |next| format!("<nextToken>{next}</nextToken>")))
    }

    pub(super) fn create_tags(&mut self, form: &Form) -> Result<String, Refusal> {
        let ids = numbered(form, "ResourceId");
        self.exist(&ids, false)?;
        let tags = (1..)
            .map_while(|index| Some((form.get(&format!("Tag.{index}.Key"))?, &form[&format!("Tag.{index}.Value")])));
        for (key, value) in tags {
            ids.iter().for_each(|id| self.machines.get_mut(id).unwrap().tag(key, value));
        }
        Ok("<return>true</return>".into())
    }
}
