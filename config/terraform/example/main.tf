# The module and the chart for one cluster: terraform apply -var cluster_name=prod -var image=REPOSITORY

terraform {
  required_providers {
    aws  = { source = "hashicorp/aws", version = ">= 6.0" }
    helm = { source = "hashicorp/helm", version = ">= 3.0" }
  }
}

variable "cluster_name" {
  type = string
}

variable "image" {
  description = "The image's repository"
  type        = string
}

variable "kubeconfig" {
  description = "Its current context must be that cluster"
  type        = string
  default     = "~/.kube/config"
}

variable "irsa" {
  description = "As in the module"
  type        = object({ oidc_provider = string })
  default     = null
}

variable "wait" {
  description = "Until the pod is ready"
  type        = bool
  default     = true
}

provider "helm" {
  kubernetes = { config_path = pathexpand(var.kubeconfig) }
}

module "reaper" {
  source       = "./.."
  cluster_name = var.cluster_name
  irsa         = var.irsa
  tags         = { app = "nodeclaim-reaper" }
}

resource "helm_release" "reaper" {
  name             = "nodeclaim-reaper"
  chart            = "${path.module}/../../helm"
  namespace        = "nodeclaim-reaper"
  create_namespace = true
  wait             = var.wait
  values = [
    yamlencode(module.reaper.chart_values),
    # Once doctor passes, move to assist with 2 replicas.
    yamlencode({ mode = "observe", image = { repository = var.image } }),
  ]
}
