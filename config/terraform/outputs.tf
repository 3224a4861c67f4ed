output "queue_url" {
  value = aws_sqs_queue.work.url
}

output "role_arn" {
  value = aws_iam_role.this.arn
}

output "hub" {
  description = "For the spoke module"
  value       = local.is_hub ? { role_arn = aws_iam_role.this.arn, bus_arn = aws_cloudwatch_event_bus.spokes[0].arn } : null
}

output "chart_values" {
  description = "What the chart needs to know of this module. A hub sets clusters, and clusterName to an empty string"
  value = {
    clusterName    = var.cluster_name
    queue          = aws_sqs_queue.work.url
    serviceAccount = { name = var.service_account }
    aws            = { region = local.region, accountId = local.account, roleArn = var.irsa == null ? "" : aws_iam_role.this.arn }
  }
  # A pod that starts before its association never gets the role.
  depends_on = [aws_eks_pod_identity_association.this, aws_iam_role_policy.this, aws_iam_role_policy.use_key]
}
