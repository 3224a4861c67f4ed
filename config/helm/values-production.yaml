# Copy this file, and fill it in from the stack's outputs and with your image.
clusterName: "" # ClusterName
queue: "" # QueueUrl
aws:
  region: "" # Region
  accountId: "" # AccountId
  roleArn: "" # RoleArn, for IRSA only
# The one that the stack's role trusts, in the namespace nodeclaim-reaper, whatever the release is called.
serviceAccount:
  name: nodeclaim-reaper
image:
  repository: nodeclaim-reaper

# Once doctor passes, move to assist with 2 replicas. In observe a second one would count everything again.
mode: observe
replicas: 1

# These two need the Prometheus Operator. kube-prometheus-stack sees only those labelled with its release's name.
serviceMonitor:
  enabled: true
  labels: {release: kube-prometheus-stack}
prometheusRule:
  enabled: true
  labels: {release: kube-prometheus-stack}
dashboard:
  enabled: true
