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
  {{- include "reaper.metadata" . | nindent 2 }}
    {{- range $key, $value := .Values.serviceMonitor.labels }}
    {{ $key }}: {{ quote $value }}
    {{- end }}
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
  {{- include "reaper.metadata" . | nindent 2 }}
    {{- range $key, $value := .Values.prometheusRule.labels }}
    {{ $key }}: {{ quote $value }}
    {{- end }}
spec:
  {{- .Files.Get "files/rules.yaml" | replace "docs/runbook.md" .Values.prometheusRule.runbookUrl | nindent 2 }}
{{- end }}
