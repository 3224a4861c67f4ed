{{- define "reaper.name" -}}
{{ ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "reaper.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "reaper.metadata" -}}
name: {{ include "reaper.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "reaper.selector" . | nindent 2 }}
{{- end }}

{{- define "reaper.rules" -}}
{{- range $key, $value := omit . "nodepools" }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{- define "reaper.config" -}}
cluster_name = {{ toJson .Values.clusterName }}
mode = {{ toJson .Values.mode }}
account_id = {{ toJson .Values.aws.accountId }}
queue = {{ toJson .Values.queue }}
events = {{ toJson .Values.events }}
ec2_share = {{ toJson .Values.ec2.sharePerReplica }}
lease_name = {{ include "reaper.name" . | toJson }}
lease_namespace = {{ toJson .Release.Namespace }}
{{- include "reaper.rules" .Values.settings }}
[interruptions]
{{- include "reaper.rules" .Values.interruptions }}
{{- range $pool, $rules := .Values.interruptions.nodepools }}
[interruptions.nodepools.{{ toJson $pool }}]
{{- include "reaper.rules" $rules }}
{{- end }}
{{- range $pool, $rules := (.Values.force).nodepools }}
[force.nodepools.{{ toJson $pool }}]
{{- include "reaper.rules" $rules }}
{{- end }}
{{- end }}

{{- define "reaper.validate" -}}
{{- $most := ternary .Values.autoscaling.maxReplicas .Values.replicas .Values.autoscaling.enabled | int }}
{{- $fit := divf .Values.ec2.budget .Values.ec2.sharePerReplica | addf 0.001 | floor | int }}
{{- if and .Values.queue .Values.rabbitmq.secretName }}
{{- fail "set queue or rabbitmq.secretName, not both. Beside RabbitMQ, EventBridge's SQS queue goes in events" }}
{{- end }}
{{- if and (or (gt $most 1) .Values.autoscaling.enabled) (not .Values.queue) (not .Values.rabbitmq.secretName) }}
{{- fail "several replicas cannot share the in-memory queue. Set queue or rabbitmq.secretName" }}
{{- end }}
{{- if gt $most $fit }}
{{- fail (printf "%d replicas exceed the EC2 budget, which allows %d. Lower ec2.sharePerReplica or raise ec2.budget" $most $fit) }}
{{- end }}
{{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above maxReplicas" }}
{{- end }}
{{- end }}
