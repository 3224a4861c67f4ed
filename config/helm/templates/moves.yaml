{{- /* What moving pods needs, and the policy that keeps the right to patch them from being used for anything else. */}}
{{- $name := printf "%s-moves" (include "reaper.name" .) }}
{{- $labels := include "reaper.labels" (list .) | fromYaml | toJson }}
{{- $modes := include "reaper.grantedModes" . }}
{{- if and $modes (or (include "reaper.movesPods" .) (include "reaper.hasMovesToUndo" $name)) }}
{{- $writes := regexMatch "assist|own" $modes }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}, labels: {{ $labels }}}
rules:
  - {apiGroups: [""], resources: [services, namespaces], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
  {{- if $writes }}
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}, labels: {{ $labels }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: {{ include "reaper.subjects" . }}
{{- if $writes }}
{{- $tests := list }}
{{- range include "reaper.subjects" . | fromJsonArray }}
{{- $user := ternary (printf "system:serviceaccount:%s:%s" .namespace .name) .name (eq .kind "ServiceAccount") | toJson }}
{{- $tests = append $tests (printf (ternary "%s in request.userInfo.groups" "%s == request.userInfo.username" (eq .kind "Group")) $user) }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ $name }}, labels: {{ $labels }}}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - {name: by-the-fleet, expression: {{ join " || " $tests | toJson }}}
  variables:
    - {name: hash, expression: "'pod-template-hash'"}
    - {name: moving, expression: "'nodeclaim-reaper/moving'"}
    - {name: before, expression: "oldObject.metadata.?labels.orValue({})"}
    - {name: after, expression: "object.metadata.?labels.orValue({})"}
    - {name: from, expression: "variables.hash in variables.before ? variables.hash : variables.moving"}
    - {name: to, expression: "variables.hash in variables.before ? variables.moving : variables.hash"}
  validations:
    - message: nodeclaim-reaper may change only a pod's labels
      expression: >-
        object.spec == oldObject.spec
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
    - message: nodeclaim-reaper may only move the hash between pod-template-hash and nodeclaim-reaper/moving
      expression: >-
        variables.from in variables.before
        && !(variables.from in variables.after)
        && variables.after[?variables.to] == variables.before[?variables.from]
        && variables.before.all(key, key in [variables.from, variables.to] || variables.after[?key] == variables.before[?key])
        && variables.after.all(key, key == variables.to || key in variables.before)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ $name }}, labels: {{ $labels }}}
spec: {policyName: {{ $name }}, validationActions: [Deny]}
{{- end }}
{{- end }}
