{{/* Takes the chart's map and the user's, whose keys replace those. */}}
{{- define "reaper.over" -}}
{{- $all := first . }}
{{- range $key, $value := last . }}{{ $_ := set $all $key $value }}{{ end }}
{{- toJson $all }}
{{- end }}

{{- define "reaper.podSecurityContext" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
fsGroup: 65532
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "reaper.securityContext" -}}
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{/* It must not run on the nodes that it terminates. Terms are alternatives, so each one has to say that. */}}
{{- define "reaper.affinity" -}}
{{- $affinity := .Values.affinity | default dict | deepCopy }}
{{- $ofNodes := $affinity.nodeAffinity | default dict }}
{{- $terms := ($ofNodes.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) }}
{{- range $terms }}
{{- if not (toJson . | contains "\"karpenter.sh/nodepool\"") }}
{{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) (dict "key" "karpenter.sh/nodepool" "operator" "DoesNotExist")) }}
{{- end }}
{{- end }}
{{- $_ := set $ofNodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) }}
{{- set $affinity "nodeAffinity" $ofNodes | toJson }}
{{- end }}

{{- define "reaper.spread" -}}
{{- $byZone := dict "maxSkew" 1 "topologyKey" "topology.kubernetes.io/zone" "whenUnsatisfiable" "ScheduleAnyway" }}
{{- $constraints := .Values.topologySpreadConstraints | default (list $byZone) | deepCopy }}
{{- range $constraints }}
{{- $_ := set . "labelSelector" (.labelSelector | default (dict "matchLabels" (include "reaper.selector" $ | fromYaml))) }}
{{- end }}
{{- toJson $constraints }}
{{- end }}

{{- define "reaper.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}
