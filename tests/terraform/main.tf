# Each form of the modules, with the settings that in_step.py gives the stacks.

terraform {
  required_providers {
    aws = { source = "hashicorp/aws" }
  }
}

provider "aws" {
  alias  = "spoke"
  region = "eu-west-1"
}

variable "with_pod_identity" {
  default = false
}

locals {
  boundary = "arn:aws:iam::123456789012:policy/boundary"
  tags     = { team = "platform" }
}

module "single" {
  source       = "../../config/terraform"
  cluster_name = "green"
  irsa         = { oidc_provider = "https://oidc.example.com/id/1" }
}

module "pod_identity" {
  count        = var.with_pod_identity ? 1 : 0
  source       = "../../config/terraform"
  cluster_name = "red"
}

module "hub" {
  source               = "../../config/terraform"
  cluster_name         = "blue"
  irsa                 = { oidc_provider = "oidc.example.com/id/1" }
  spoke_accounts       = ["123456789012", "210987654321"]
  kms                  = { key_arn = "arn:aws:kms:us-west-2:123456789012:key/1" }
  permissions_boundary = local.boundary
  tags                 = local.tags
}

module "spoke" {
  source               = "../../config/terraform/spoke"
  providers            = { aws = aws.spoke }
  cluster_names        = ["red", "green"]
  hub                  = module.hub.hub
  external_id          = "shared"
  permissions_boundary = local.boundary
  tags                 = local.tags
}

module "spoke_at_home" {
  source         = "../../config/terraform/spoke"
  cluster_names  = ["yellow"]
  hub            = module.hub.hub
  forward_events = false
}

output "hub_queue" {
  value = module.hub.queue_url
}
