locals {
  issuer = var.irsa == null ? "" : trimprefix(var.irsa.oidc_provider, "https://")
  trusts_pod_identity = {
    Effect    = "Allow"
    Principal = { Service = "pods.eks.amazonaws.com" }
    Action    = ["sts:AssumeRole", "sts:TagSession"]
    Condition = { StringEquals = {
      "aws:RequestTag/eks-cluster-name"           = var.cluster_name
      "aws:RequestTag/kubernetes-namespace"       = var.namespace
      "aws:RequestTag/kubernetes-service-account" = var.service_account
    } }
  }
  trusts_issuer = {
    Effect    = "Allow"
    Principal = { Federated = "arn:${local.partition}:iam::${local.account}:oidc-provider/${local.issuer}" }
    Action    = "sts:AssumeRoleWithWebIdentity"
    Condition = { StringEquals = {
      "${local.issuer}:aud" = "sts.amazonaws.com"
      "${local.issuer}:sub" = "system:serviceaccount:${var.namespace}:${var.service_account}"
    } }
  }
}

resource "aws_iam_role" "this" {
  name_prefix          = "nodeclaim-reaper-"
  permissions_boundary = var.permissions_boundary
  tags                 = var.tags
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [[local.trusts_pod_identity, local.trusts_issuer][var.irsa == null ? 0 : 1]]
  })
}

resource "aws_eks_pod_identity_association" "this" {
  count           = var.irsa == null ? 1 : 0
  cluster_name    = var.cluster_name
  namespace       = var.namespace
  service_account = var.service_account
  role_arn        = aws_iam_role.this.arn
  tags            = var.tags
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
        Sid      = "TerminateKarpenterInstancesOfThisCluster"
        Effect   = "Allow"
        Action   = "ec2:TerminateInstances"
        Resource = "arn:${local.partition}:ec2:${local.region}:${local.account}:instance/*"
        Condition = {
          StringEquals = { "aws:ResourceTag/kubernetes.io/cluster/${var.cluster_name}" = "owned" }
          StringLike   = { "aws:ResourceTag/karpenter.sh/nodepool" = "*" }
        }
      },
      {
        Sid    = "Queues"
        Effect = "Allow"
        Action = [
          "sqs:GetQueueUrl", "sqs:GetQueueAttributes", "sqs:SendMessage",
          "sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:ChangeMessageVisibility",
        ]
        Resource = [aws_sqs_queue.work.arn, aws_sqs_queue.dead_letters.arn]
      },
    ]
  })
}

resource "aws_iam_role_policy" "use_key" {
  count = var.kms == null ? 0 : 1
  name  = "use-key"
  role  = aws_iam_role.this.name
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Action    = ["kms:GenerateDataKey", "kms:Decrypt"]
      Resource  = var.kms.key_arn
      Condition = { StringLike = { "kms:ViaService" = "sqs.*" } }
    }]
  })
}

resource "aws_iam_role_policy" "assume_spokes" {
  count = local.is_hub ? 1 : 0
  name  = "assume-spokes"
  role  = aws_iam_role.this.name
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Action    = ["sts:AssumeRole", "sts:TagSession"]
      Resource  = "arn:${local.partition}:iam::*:role/nodeclaim-reaper-spoke-*"
      Condition = { StringEquals = { "aws:ResourceAccount" = var.spoke_accounts } }
    }]
  })
}
