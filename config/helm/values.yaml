# Required. As in the instances' tag kubernetes.io/cluster/<name>=owned.
clusterName: ""
# observe, assist or own. observe gets read-only RBAC.
mode: assist
# More than one needs `queue` or `rabbitmq.secretName`.
replicas: 1

image:
  repository: nodeclaim-reaper
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

aws:
  region: ""
  accountId: ""
  # For IRSA. Leave it empty for Pod Identity, which needs nothing here.
  roleArn: ""

# The SQS work queue, by name or URL. Empty means in memory.
queue: ""
# A further SQS queue that EventBridge fills.
events: ""

# RabbitMQ as the work queue. The Secret holds its amqp[s]:// URL.
rabbitmq:
  secretName: ""
  secretKey: url
  # For KEDA, if the URL has a ?queue=.
  queueName: ""

# Fractions of the account's EC2 rate limits, which Karpenter needs too.
# The chart allows no more replicas than fit in the budget.
ec2:
  sharePerReplica: 0.2
  budget: 0.6

# Any other key of docs/settings.md, such as {terminate_orphans: true}. No secrets: this becomes a ConfigMap.
settings: {}
# The [interruptions] table, such as {rebalance: delete, nodepools: {batch: {spot: delete-with-deadline}}}.
interruptions: {}
# A NodePool's own force_after, warn_before, force_grace or force_limit, such as {nodepools: {db: {force_after: "off"}}}.
force: {}
# Such as REAPER_WEBHOOK, from a Secret.
extraEnv: []

resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 256Mi}
priorityClassName: system-cluster-critical
nodeSelector: {}
tolerations:
  - {key: CriticalAddonsOnly, operator: Exists}

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

prometheusRule:
  enabled: false
  labels: {}
  # Where your copy of docs/runbook.md can be read.
  runbookUrl: docs/runbook.md

# KEDA, on the depth of the work queue. For SQS, KEDA's own role needs sqs:GetQueueAttributes on it.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 3
  messagesPerReplica: 500
