# Set one of these three. docs/clusters.md explains the last two.
# The cluster that it runs in and serves, as in the instances' tag kubernetes.io/cluster/<name>=owned.
clusterName: ""
# A hub: the [clusters] table, such as {prod: {region: us-west-2, role_arn: "arn:...", eks: true}}.
clusters: {}
# In a cluster that a hub serves: only the RBAC, for these subjects, such as [{kind: Group, name: nodeclaim-reaper}].
rbacFor: []
# For a hub: a Secret of kubeconfigs, each of which becomes /etc/kubeconfigs/<its key>.
kubeconfigSecret: ""

# observe, assist or own. observe gets read-only RBAC.
mode: assist
# More than one needs `queue` or `rabbitmq.secretName`.
replicas: 1

# Both go into the name of the Lease. Neither can change in an upgrade: uninstall first.
nameOverride: ""
fullnameOverride: ""
commonLabels: {}
podLabels: {}
podAnnotations: {}

serviceAccount:
  create: true
  # Empty means the full name. The IAM role trusts one name.
  name: ""
  annotations: {}
rbac:
  create: true

image:
  repository: nodeclaim-reaper
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:..., which then decides.
  digest: ""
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
  # null is 0.2 as well, but lets `own` and a takeover terminate as fast as EC2 allows.
  sharePerReplica: 0.2
  budget: 0.6

# Any other key of docs/settings.md, such as {terminate_orphans: true}. No secrets: this becomes a ConfigMap.
settings: {}
# The [interruptions] table, such as {rebalance: delete, nodepools: {batch: {spot: delete-with-deadline}}}.
interruptions: {}
# A NodePool's own force_after, warn_before, force_grace, force_limit, max_delay or window,
# such as {nodepools: {db: {force_after: "off"}}}.
force: {}
# A NodePool's own move_pods or move_timeout, such as {nodepools: {db: {move_pods: false}}}.
# Where move_pods is on, here or in `settings`, the chart grants the right to patch pods and limits it by a policy.
move: {}
# A NodePool's own roll_after, roll_limit, roll_timeout or window, such as {nodepools: {web: {roll_after: 1h}}}.
roll: {}
# A Secret with the URL to post to.
webhook:
  secretName: ""
  secretKey: url

extraEnv: []
envFrom: []
extraVolumes: []
extraVolumeMounts: []

resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 256Mi}
priorityClassName: system-cluster-critical
nodeSelector: {}
tolerations:
  - {key: CriticalAddonsOnly, operator: Exists}
# Each required node term also gets "karpenter.sh/nodepool does not exist", unless it names that label itself.
affinity: {}
# Empty spreads over zones where it can. One with no labelSelector gets the pods' own.
topologySpreadConstraints: []
# Each key replaces the chart's, which meet the restricted Pod Security Standard.
podSecurityContext: {}
securityContext: {}

# Lets in only port 8080, and out only DNS, 443, 6443, Pod Identity and RabbitMQ's usual ports.
networkPolicy:
  enabled: false
  # Who may scrape, as NetworkPolicy peers. Empty means anyone.
  ingressFrom: []
  extraEgress: []

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

prometheusRule:
  enabled: false
  labels: {}
  # Where your copy of docs/runbook.md can be read.
  runbookUrl: docs/runbook.md

# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  namespace: ""
  # Empty means {grafana_dashboard: "1"}.
  labels: {}
  annotations: {}

# KEDA, on the depth of the work queue. For SQS, KEDA's own role needs sqs:GetQueueAttributes on it.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 3
  messagesPerReplica: 500
