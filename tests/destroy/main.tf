# What stands around Karpenter in a cluster's configuration, for a scenario to apply on moto and destroy.

terraform {
  required_providers {
    aws = { source = "hashicorp/aws" }
  }
}

variable "account" {}

provider "aws" {
  max_retries = 1
}

resource "aws_iam_role" "nodes" {
  name = "nodes"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

resource "aws_subnet" "nodes" {
  vpc_id     = data.aws_vpc.default.id
  cidr_block = "172.31.200.0/24"

  timeouts {
    delete = "3s"
  }
}

data "aws_vpc" "default" {
  default = true
}

# Stands for the release or manifest that holds the EC2NodeClass.
resource "terraform_data" "node_class" {
  provisioner "local-exec" {
    when    = destroy
    command = "kubectl delete ec2nodeclasses default --ignore-not-found --timeout 3s"
  }
}

resource "terraform_data" "reaper" {
  input      = { cluster = "blue", account = var.account }
  depends_on = [aws_iam_role.nodes, aws_subnet.nodes, terraform_data.node_class]

  provisioner "local-exec" {
    when    = destroy
    command = "nodeclaim-reaper teardown $TEARDOWN_FLAGS --cluster-name ${self.input.cluster} --account-id ${self.input.account} --yes"
  }
}

output "subnet" {
  value = aws_subnet.nodes.id
}
