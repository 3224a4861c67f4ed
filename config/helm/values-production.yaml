# Copy this file, and fill it in from the stack's outputs and with your image.
clusterName: "" # ClusterName
queue: "" # QueueUrl
aws:
  region: "" # Region
  accountId: "" # AccountId
  roleArn: "" # RoleArn, for IRSA only
image:
  repository: nodeclaim-reaper

# Move to assist once doctor passes.
mode: observe
replicas: 2

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: true
prometheusRule:
  enabled: true
