locals {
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
    lifecycle = jsonencode({ source = ["aws.autoscaling"], detail-type = ["EC2 Instance-terminate Lifecycle Action"] })
    # Only AWS can use these sources, and EventBridge keeps an event's account. So a spoke can forge no event, and no task.
    spoke = jsonencode({ source = ["aws.ec2", "aws.health"] })
  }
}

resource "aws_cloudwatch_event_rule" "this" {
  for_each       = { for name, pattern in local.patterns : name => pattern if name != "spoke" || local.is_hub }
  name_prefix    = "nodeclaim-reaper-${each.key}-"
  event_bus_name = each.key == "spoke" ? aws_cloudwatch_event_bus.spokes[0].name : "default"
  event_pattern  = each.value
  tags           = var.tags
}

resource "aws_cloudwatch_event_target" "this" {
  for_each       = aws_cloudwatch_event_rule.this
  rule           = each.value.name
  event_bus_name = each.value.event_bus_name
  target_id      = "queue"
  arn            = aws_sqs_queue.work.arn
}

resource "aws_cloudwatch_event_bus" "spokes" {
  count = local.is_hub ? 1 : 0
  name  = local.name
  tags  = var.tags
}

resource "aws_cloudwatch_event_bus_policy" "spokes" {
  count          = local.is_hub ? 1 : 0
  event_bus_name = aws_cloudwatch_event_bus.spokes[0].name
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Sid       = "SpokesForward"
      Effect    = "Allow"
      Principal = { AWS = [for account in var.spoke_accounts : "arn:${local.partition}:iam::${account}:root"] }
      Action    = "events:PutEvents"
      Resource  = aws_cloudwatch_event_bus.spokes[0].arn
    }]
  })
}
