{{- if not .Values.rbacFor }}
apiVersion: v1
kind: Service
metadata:
  {{- include "reaper.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  # Metrics matter most while a replica is not ready.
  publishNotReadyAddresses: true
  selector:
    {{- include "reaper.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "reaper.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "reaper.labels" (list . .Values.serviceMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "reaper.selector" . | nindent 6 }}
  endpoints:
    - {port: http, interval: {{ .Values.serviceMonitor.interval }}, honorLabels: true}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "reaper.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "reaper.labels" (list . .Values.prometheusRule.labels) | nindent 4 }}
spec:
  {{- .Files.Get "files/rules.yaml" | replace "docs/runbook.md" .Values.prometheusRule.runbookUrl | nindent 2 }}
{{- end }}
{{- with .Values.dashboard }}{{ if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "reaper.name" $ }}-dashboard
  namespace: {{ .namespace | default $.Release.Namespace }}
  labels:
    {{- include "reaper.labels" (list $ (.labels | default (dict "grafana_dashboard" "1"))) | nindent 4 }}
  annotations:
    {{- include "reaper.texts" (list .annotations) | nindent 4 }}
data:
  nodeclaim-reaper.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}{{ end }}
{{- end }}
