# The queue, EventBridge rules and IAM role for one cluster, or with spoke_accounts for a hub. It equals ../aws/stack.yaml.

terraform {
  required_version = ">= 1.5"
  required_providers {
    aws = { source = "hashicorp/aws", version = ">= 6.0" }
  }
}

data "aws_partition" "this" {}
data "aws_region" "this" {}
data "aws_caller_identity" "this" {}

locals {
  name      = "nodeclaim-reaper-${var.cluster_name}"
  partition = data.aws_partition.this.partition
  region    = data.aws_region.this.region
  account   = data.aws_caller_identity.this.account_id
  is_hub    = length(var.spoke_accounts) > 0
}
