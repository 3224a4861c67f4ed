variable "cluster_names" {
  description = "The clusters whose instances the hub may terminate"
  type        = list(string)

  validation {
    condition     = length(var.cluster_names) > 0
    error_message = "Name at least one cluster."
  }
}

variable "hub" {
  description = "The hub module's output of that name"
  type        = object({ role_arn = string, bus_arn = string })
}

variable "forward_events" {
  description = "Turn it off in the hub's own account and region, whose events it has"
  type        = bool
  default     = true
}

variable "external_id" {
  description = "If set, the hub must give it as external_id"
  type        = string
  default     = null
}

variable "permissions_boundary" {
  description = "The ARN of a policy that bounds both roles"
  type        = string
  default     = null
}

variable "tags" {
  description = "For everything that can have them"
  type        = map(string)
  default     = {}
}
