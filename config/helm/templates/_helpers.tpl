{{/* `helm upgrade --reuse-values` gives a template no default for a value that the earlier chart lacked. So each of those may be missing. */}}

{{- define "reaper.app" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "reaper.name" -}}
{{- $app := include "reaper.app" . }}
{{- $usual := ternary .Release.Name (printf "%s-%s" .Release.Name $app) (contains $app .Release.Name) }}
{{- .Values.fullnameOverride | default $usual | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "reaper.serviceAccount" -}}
{{ (.Values.serviceAccount).name | default (include "reaper.name" .) }}
{{- end }}

{{- define "reaper.selector" -}}
app.kubernetes.io/name: {{ include "reaper.app" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Merges a list of maps, of which the later win. Each value becomes text, as a label's or an annotation's must be. */}}
{{- define "reaper.texts" -}}
{{- $all := dict }}
{{- range . }}{{ range $key, $value := . }}
{{- $_ := set $all $key (ternary $value (toJson $value) (kindIs "string" $value)) }}
{{- end }}{{ end }}
{{- toYaml $all }}
{{- end }}

{{/* Takes the root and, if there are any, the object's own labels, which win. */}}
{{- define "reaper.labels" -}}
{{- $root := first . }}
{{- include "reaper.texts" (concat (list $root.Values.commonLabels (include "reaper.selector" $root | fromYaml)) (rest .)) }}
{{- end }}

{{- define "reaper.metadata" -}}
name: {{ include "reaper.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "reaper.labels" (list .) | nindent 2 }}
{{- end }}

{{- define "reaper.rules" -}}
{{- range $key, $value := omit . "nodepools" "interruptions" "force" "move" "roll" }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{/* The tables [interruptions], [force], [move] and [roll] of .of, with .prefix before their names. */}}
{{- define "reaper.tables" -}}
{{- with .of.interruptions }}
[{{ $.prefix }}interruptions]
{{- include "reaper.rules" . }}
{{- end }}
{{- range $table := list "interruptions" "force" "move" "roll" }}
{{- range $pool, $rules := (index $.of $table).nodepools }}
[{{ $.prefix }}{{ $table }}.nodepools.{{ toJson $pool }}]
{{- include "reaper.rules" $rules }}
{{- end }}
{{- end }}
{{- end }}

{{/* The modes that the cluster that this is installed in needs RBAC for. Empty for a hub that serves only others. */}}
{{- define "reaper.grantedModes" -}}
{{- if ne (toString (.Values.rbac).create) "false" }}
{{- range .Values.clusters }}
{{- if not (or .eks .kubeconfig .context) }}{{ .mode | default $.Values.mode }}{{ end }}
{{- else }}{{ .Values.mode }}
{{- end }}
{{- end }}
{{- end }}

{{- define "reaper.subjects" -}}
{{- $account := dict "kind" "ServiceAccount" "name" (include "reaper.serviceAccount" .) "namespace" .Release.Namespace }}
{{- .Values.rbacFor | default (list $account) | toJson }}
{{- end }}

{{/* Not empty if pods are moved in the cluster that this is installed in, or in one of its NodePools. */}}
{{- define "reaper.movesPods" -}}
{{- $top := dict "move_pods" .Values.settings.move_pods "move" (.Values.move | default dict) }}
{{- range .Values.clusters | default (dict "only" dict) }}
{{- if not (or .eks .kubeconfig .context) }}
{{- $entry := mergeOverwrite (deepCopy $top) . }}
{{- if $entry.move_pods }}on{{ end }}
{{- range $entry.move.nodepools }}{{ if .move_pods }}on{{ end }}{{ end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the name of the ClusterRole for moves. An upgrade that turns them off keeps it while a pod may be detached. */}}
{{- define "reaper.hasMovesToUndo" -}}
{{- if lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" . }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- range dig "annotations" "nodeclaim-reaper/moves" "[]" .metadata | fromJsonArray }}
{{- if and (kindIs "map" .) (not .calledOff) }}open{{ end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "reaper.config" -}}
{{- if not .Values.clusters -}}
cluster_name = {{ toJson .Values.clusterName }}
account_id = {{ toJson .Values.aws.accountId }}
{{ end -}}
mode = {{ toJson .Values.mode }}
queue = {{ toJson .Values.queue }}
events = {{ toJson .Values.events }}
ec2_share = {{ .Values.ec2.sharePerReplica | default "" | toJson }}
lease_name = {{ include "reaper.name" . | toJson }}
lease_namespace = {{ toJson .Release.Namespace }}
{{- include "reaper.rules" .Values.settings }}
{{- include "reaper.tables" (dict "prefix" "" "of" .Values) }}
{{- range $key, $entry := .Values.clusters }}
[clusters.{{ toJson $key }}]
{{- include "reaper.rules" $entry }}
{{- include "reaper.tables" (dict "prefix" (printf "clusters.%s." (toJson $key)) "of" $entry) }}
{{- end }}
{{- end }}

{{- define "reaper.validate" -}}
{{- if ne (len (compact (list .Values.clusterName .Values.clusters .Values.rbacFor))) 1 }}
{{- fail "set exactly one of clusterName, clusters and rbacFor" }}
{{- end }}
{{- $most := ternary .Values.autoscaling.maxReplicas .Values.replicas .Values.autoscaling.enabled | int }}
{{- $fit := .Values.ec2.sharePerReplica | default 0.2 | divf .Values.ec2.budget | addf 0.001 | floor | int }}
{{- if and .Values.aws.roleArn (eq (toString (.Values.serviceAccount).create) "false") }}
{{- fail "aws.roleArn goes on the ServiceAccount, which serviceAccount.create=false leaves to you. Annotate yours, and unset it" }}
{{- end }}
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
