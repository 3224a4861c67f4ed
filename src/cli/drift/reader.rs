//! Reads one cluster's drift, once or for `--watch`.

use super::{Args, text};
use crate::{
    cli::{
        aim,
        clusters::Keyed,
        output::say,
        selection::Name,
        watch::{View, Watch},
    },
    cluster::{Api, Cache, Kube, watch_claims_and_nodes},
    fleet::{Connector, Depth, DriftSurvey},
    model::Claim,
    report::Drift,
};
use anyhow::Context;
use jiff::Timestamp;
use std::{cell::RefCell, sync::Arc};

#[derive(Default)]
pub struct Found {
    pub drifts: Vec<Drift>,
    /// How many of the selected claims there are, and how many of those have not drifted.
    pub claims: usize,
    pub current: usize,
    pub warnings: Vec<String>,
}

pub struct Reader<'a> {
    connector: &'a Connector,
    args: &'a Args,
    kube: Kube,
    cache: Cache,
    /// Of the last read for `--watch`, without its drifts.
    last: RefCell<Found>,
}

impl<'a> Reader<'a> {
    pub async fn open(connector: &'a Connector, args: &'a Args) -> anyhow::Result<Self> {
        let (kube, cache) = (connector.kube().await?, Cache::new(connector.telemetry.metrics.clone()));
        let (claims, nodes) = tokio::try_join!(kube.claims(), kube.nodes()).with_context(|| unreadable(&kube))?;
        cache.load(claims);
        cache.load(nodes);
        Ok(Self { connector, args, kube, cache, last: RefCell::default() })
    }

    pub async fn once(&self) -> anyhow::Result<Found> {
        let mut claims = self.cache.claims.all();
        Name::narrow(self.args.name.as_slice(), &mut claims)?;
        self.survey(claims).await
    }

    pub async fn follow(&self) -> anyhow::Result<()> {
        let Self { kube, cache, args, .. } = self;
        let watch = Watch { kube, cache, name: &args.name, format: args.output.output };
        tokio::select! {
            shown = watch.run(self) => shown,
            () = watch_claims_and_nodes(kube, cache, &self.connector.telemetry.health) => Ok(()),
        }
    }

    async fn survey(&self, mut claims: Vec<Arc<Claim>>) -> anyhow::Result<Found> {
        let Self { kube, cache, args: Args { selection, .. }, .. } = self;
        let (policy, now) = (self.connector.settings.policy_without_aws(), Timestamp::now());
        claims.retain(|claim| claim.is_ec2);
        selection.narrow(kube, &mut claims).await?;
        let all = claims.len();
        let survey = DriftSurvey::take(kube, cache, claims, &policy, Depth::Fixes, now)
            .await
            .with_context(|| unreadable(kube))?;
        let mut warnings =
            Vec::from_iter(survey.nodepools.err().map(|fault| format!("the NodePools' budgets are unknown: {fault}")));
        warnings.extend(survey.owners_fault.map(|fault| format!("the namespaces' owners are unknown: {fault}")));
        if let Ok(Some(lease)) = kube.freshest_lease(&policy.karpenter_lease).await
            && !lease.is_fresh(now)
        {
            warnings.push("Karpenter's Lease has expired, so nothing replaces a drifted Node".into());
        }
        let (aim, current, mut drifts) =
            (aim::of(self.connector, Some(kube)), all - survey.drifts.len(), survey.drifts);
        drifts.retain(|drift| selection.matches_any(&drift.blockers));
        for drift in &mut drifts {
            drift.blockers =
                std::mem::take(&mut drift.blockers).into_iter().map(|blocker| blocker.aimed(&aim)).collect();
        }
        Ok(Found { drifts, claims: all, current, warnings })
    }
}

fn unreadable(kube: &Kube) -> String {
    format!("cannot read the cluster at {}", kube.server)
}

impl View for Reader<'_> {
    type Row = Drift;
    const READS_NODEPOOLS: bool = true;

    fn is_about(claim: &Claim) -> bool {
        claim.drifted_at().is_some()
    }

    async fn read(&self, claims: Vec<Arc<Claim>>) -> anyhow::Result<Vec<Keyed<Drift>>> {
        let mut found = self.survey(claims).await?;
        let drifts = std::mem::take(&mut found.drifts);
        let news = found.warnings.iter().filter(|warning| !self.last.borrow().warnings.contains(warning));
        news.for_each(|warning| say(format_args!("warning: {warning}")));
        self.last.replace(found);
        Ok(drifts.into_iter().map(|item| Keyed { cluster: None, item }).collect())
    }

    fn line(drift: &Drift) -> (String, String) {
        (drift.name.clone(), text::standing(drift))
    }

    fn screen(&self, drifts: &[Keyed<Drift>], now: Timestamp) -> String {
        let Found { claims, current, warnings, .. } = &*self.last.borrow();
        let warnings: String = warnings.iter().map(|warning| format!("warning: {warning}\n")).collect();
        format!("{warnings}{}\n\n{}", text::summary(drifts, *claims, *current, now), text::list(drifts, now))
    }
}
