variable "cluster_name" {
  description = "As in the instances' tag kubernetes.io/cluster/<name>=owned. For a hub, the cluster that it runs in"
  type        = string

  validation {
    condition     = can(regex("^[A-Za-z0-9][A-Za-z0-9_-]{0,57}$", var.cluster_name))
    error_message = "It becomes part of a queue's name, so it has up to 58 letters, digits, - and _."
  }
}

variable "irsa" {
  description = "For IRSA, the cluster's OIDC issuer. Without it, Pod Identity"
  # An object, so that the choice is known in the plan that also creates the cluster.
  type    = object({ oidc_provider = string })
  default = null
}

variable "namespace" {
  description = "Of the chart's release"
  type        = string
  default     = "nodeclaim-reaper"
}

variable "service_account" {
  description = "The one that the role trusts"
  type        = string
  default     = "nodeclaim-reaper"
}

variable "spoke_accounts" {
  description = "For a hub, the ids of the accounts that have a spoke"
  type        = list(string)
  default     = []
}

variable "kms" {
  description = "A key for the queues, whose policy lets events.amazonaws.com use it. Without it, SQS's own encryption"
  type        = object({ key_arn = string })
  default     = null
}

variable "permissions_boundary" {
  description = "The ARN of a policy that bounds the role"
  type        = string
  default     = null
}

variable "tags" {
  description = "For everything that can have them"
  type        = map(string)
  default     = {}
}
