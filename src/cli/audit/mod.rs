//! `audit`: every cluster's Karpenter instances and leftovers, across regions and accounts.

mod gather;
mod orphans;
mod report;

use super::{
    cost,
    output::{count, say},
    rows::{RowFormat, RowOutput},
};
use crate::{fleet::Connector, settings::values};
use anyhow::bail;
use gather::gather;

pub const EXAMPLES: &str = "Examples:
  # Every enabled region of this account
  nodeclaim-reaper audit

  # Two regions of this account and of another, for a spreadsheet
  nodeclaim-reaper audit --regions us-east-1,eu-west-1 --role-arn arn:aws:iam::210987654321:role/audit -o csv";

#[derive(clap::Args)]
pub struct Args {
    /// Regions separated by commas, or all that are enabled
    #[arg(long, value_name = "all|REGION,...", default_value = "all", value_parser = regions)]
    regions: Regions,
    /// A role to assume, whose account is read too. Repeat it for more
    #[arg(long = "role-arn", value_name = "ARN", value_parser = values::role_arn)]
    roles: Vec<String>,
    #[command(flatten)]
    output: RowOutput,
}

#[derive(Clone)]
enum Regions {
    All,
    Named(Vec<String>),
}

fn regions(text: &str) -> Result<Regions, String> {
    let text = text.to_lowercase();
    let mut names: Vec<_> = text.split([',', ' ']).filter(|name| !name.is_empty()).map(String::from).collect();
    names.sort();
    names.dedup();
    match &names[..] {
        [] => Err("name a region, or all".into()),
        [only] if only == "all" => Ok(Regions::All),
        _ => names.iter().map(|name| values::region(name)).collect::<Result<_, _>>().map(Regions::Named),
    }
}

pub async fn run(connector: &Connector, args: Args) -> anyhow::Result<()> {
    connector.check_account().await?;
    let mut audit = gather(&connector.aws, &args.regions, &args.roles).await;
    orphans::count(&mut audit.clusters, connector).await?;
    let clusters = report::most_costly_first(audit.clusters);

    args.output.show(&report::rows(&clusters), &report::columns(), || report::as_text(&clusters))?;
    let costs = clusters.iter().flat_map(|cluster| &cluster.items).map(|item| &item.cost);
    let read = format!("{} of {}", count(audit.regions_read, "region"), count(audit.accounts_read, "account"));
    if clusters.is_empty() {
        say(format_args!("Nothing of Karpenter's was found in {read}."));
    } else {
        cost::missing_prices(costs.clone()).into_iter().for_each(say);
        let ending = format!("Total in {read}: {}.\n{}", cost::total(costs), report::advice(&clusters));
        if args.output.output == RowFormat::Table { super::output::print(&ending)? } else { say(ending.trim_end()) }
    }
    if !audit.failures.is_empty() {
        bail!("not everything could be read:\n{}", audit.failures.join("\n"));
    }
    Ok(())
}
