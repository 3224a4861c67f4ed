resource "aws_sqs_queue" "dead_letters" {
  name                      = "${local.name}-dead"
  message_retention_seconds = 1209600
  kms_master_key_id         = var.kms == null ? null : var.kms.key_arn
  sqs_managed_sse_enabled   = var.kms == null ? true : null
  tags                      = var.tags
}

resource "aws_sqs_queue" "work" {
  name                      = local.name
  message_retention_seconds = 345600
  kms_master_key_id         = var.kms == null ? null : var.kms.key_arn
  sqs_managed_sse_enabled   = var.kms == null ? true : null
  redrive_policy            = jsonencode({ deadLetterTargetArn = aws_sqs_queue.dead_letters.arn, maxReceiveCount = 10 })
  tags                      = var.tags
}

locals {
  rule_arns = [for rule in aws_cloudwatch_event_rule.this : rule.arn]
  only_tls = {
    Sid       = "OnlyTls"
    Effect    = "Deny"
    Principal = "*"
    Action    = "sqs:*"
    Condition = { Bool = { "aws:SecureTransport" = "false", "aws:PrincipalIsAWSService" = "false" } }
  }
}

# An interruption warning cannot be verified, so whoever can send to the queue can have a node drained.
resource "aws_sqs_queue_policy" "work" {
  queue_url = aws_sqs_queue.work.url
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      {
        Sid       = "OurRulesSend"
        Effect    = "Allow"
        Principal = { Service = "events.amazonaws.com" }
        Action    = "sqs:SendMessage"
        Resource  = aws_sqs_queue.work.arn
        Condition = { ArnEquals = { "aws:SourceArn" = local.rule_arns } }
      },
      {
        Sid       = "NobodyElse"
        Effect    = "Deny"
        Principal = "*"
        Action    = ["sqs:SendMessage", "sqs:ReceiveMessage", "sqs:DeleteMessage"]
        Resource  = aws_sqs_queue.work.arn
        Condition = { ArnNotEquals = { "aws:PrincipalArn" = aws_iam_role.this.arn, "aws:SourceArn" = local.rule_arns } }
      },
      merge(local.only_tls, { Resource = aws_sqs_queue.work.arn }),
    ]
  })
}

# A dead letter can be replayed, so it needs the same guard.
resource "aws_sqs_queue_policy" "dead_letters" {
  queue_url = aws_sqs_queue.dead_letters.url
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      {
        Sid       = "NobodyElseSends"
        Effect    = "Deny"
        Principal = "*"
        Action    = "sqs:SendMessage"
        Resource  = aws_sqs_queue.dead_letters.arn
        Condition = {
          ArnNotEquals = { "aws:PrincipalArn" = aws_iam_role.this.arn }
          BoolIfExists = { "aws:PrincipalIsAWSService" = "false" }
        }
      },
      merge(local.only_tls, { Resource = aws_sqs_queue.dead_letters.arn }),
    ]
  })
}
