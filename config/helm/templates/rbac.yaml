{{- $name := include "reaper.name" . }}
{{- $labels := include "reaper.labels" (list .) | fromYaml | toJson }}
{{- $modes := include "reaper.grantedModes" . }}
{{- $writes := regexMatch "assist|own" $modes }}
{{- $subjects := include "reaper.subjects" . }}
{{- if and (not .Values.rbacFor) (ne (toString (.Values.serviceAccount).create) "false") }}
{{- $role := .Values.aws.roleArn | empty | ternary dict (dict "eks.amazonaws.com/role-arn" .Values.aws.roleArn) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "reaper.serviceAccount" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{ $labels }}
  annotations:
    {{- include "reaper.texts" (list $role (.Values.serviceAccount).annotations) | nindent 4 }}
{{- end }}
{{- if $modes }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}, labels: {{ $labels }}}
rules:
  - {apiGroups: [karpenter.sh], resources: [nodeclaims], verbs: [get, list, watch]}
  - {apiGroups: [karpenter.sh], resources: [nodepools], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [deployments, statefulsets, replicasets], verbs: [get]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
  {{- if $writes }}
  - {apiGroups: [karpenter.sh], resources: [nodeclaims], verbs: [patch, delete]}
  - {apiGroups: [karpenter.sh], resources: [nodeclaims/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}, labels: {{ $labels }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: {{ $subjects }}
{{- end }}
{{- if $writes }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "reaper.metadata" . | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "reaper.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ $subjects }}
---
# Events about cluster-scoped objects live in the default namespace. Karpenter announces a zonal shift in one.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}-events, namespace: default, labels: {{ $labels }}}
rules:
  - {apiGroups: [""], resources: [events], verbs: [create, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}-events, namespace: default, labels: {{ $labels }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-events}
subjects: {{ $subjects }}
{{- end }}
