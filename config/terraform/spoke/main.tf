# Lets a hub serve clusters of this account and region. It equals ../../aws/spoke.yaml.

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
  region = data.aws_region.this.region
  patterns = {
    instance = jsonencode({
      source = ["aws.ec2"]
      detail-type = [
        "EC2 Instance State-change Notification",
        "EC2 Spot Instance Interruption Warning",
        "EC2 Capacity Reservation Instance Interruption Warning",
        "EC2 Instance Rebalance Recommendation",
      ]
    })
    health = jsonencode({
      source      = ["aws.health"]
      detail-type = ["AWS Health Event"]
      detail      = { service = ["EC2"], eventTypeCategory = ["scheduledChange"] }
    })
  }
}

resource "aws_iam_role" "this" {
  name                 = "nodeclaim-reaper-spoke-${local.region}"
  permissions_boundary = var.permissions_boundary
  tags                 = var.tags
  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      merge(
        { Effect = "Allow", Principal = { AWS = var.hub.role_arn }, Action = "sts:AssumeRole" },
        var.external_id == null ? {} : { Condition = { StringEquals = { "sts:ExternalId" = var.external_id } } },
      ),
      # Pod Identity's tags pass on to this session.
      { Effect = "Allow", Principal = { AWS = var.hub.role_arn }, Action = "sts:TagSession" },
    ]
  })
}

resource "aws_iam_role_policy" "this" {
  name = "nodeclaim-reaper"
  role = aws_iam_role.this.name
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      {
        Sid       = "Describe"
        Effect    = "Allow"
        Action    = ["ec2:DescribeInstances", "eks:DescribeCluster"]
        Resource  = "*"
        Condition = { StringEquals = { "aws:RequestedRegion" = local.region } }
      },
      {
        Sid      = "TerminateKarpenterInstancesOfTheseClusters"
        Effect   = "Allow"
        Action   = "ec2:TerminateInstances"
        Resource = "arn:${data.aws_partition.this.partition}:ec2:${local.region}:${data.aws_caller_identity.this.account_id}:instance/*"
        Condition = {
          StringEquals = { "aws:ResourceTag/eks:eks-cluster-name" = var.cluster_names }
          StringLike   = { "aws:ResourceTag/karpenter.sh/nodepool" = "*" }
        }
      },
    ]
  })
}

resource "aws_iam_role" "forwarder" {
  count                = var.forward_events ? 1 : 0
  name_prefix          = "nodeclaim-reaper-forwarder-"
  permissions_boundary = var.permissions_boundary
  tags                 = var.tags
  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Principal = { Service = "events.amazonaws.com" }
      Action    = "sts:AssumeRole"
      Condition = { StringEquals = { "aws:SourceAccount" = data.aws_caller_identity.this.account_id } }
    }]
  })
}

resource "aws_iam_role_policy" "forwarder" {
  count = var.forward_events ? 1 : 0
  name  = "forward"
  role  = aws_iam_role.forwarder[0].name
  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "events:PutEvents", Resource = var.hub.bus_arn }]
  })
}

resource "aws_cloudwatch_event_rule" "this" {
  for_each      = var.forward_events ? local.patterns : {}
  name_prefix   = "nodeclaim-reaper-${each.key}-"
  event_pattern = each.value
  tags          = var.tags
}

resource "aws_cloudwatch_event_target" "this" {
  for_each  = aws_cloudwatch_event_rule.this
  rule      = each.value.name
  target_id = "hub"
  arn       = var.hub.bus_arn
  role_arn  = aws_iam_role.forwarder[0].arn
}

output "role_arn" {
  description = "For role_arn in the hub's entries"
  value       = aws_iam_role.this.arn
}
