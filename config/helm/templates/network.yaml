{{- if and (.Values.networkPolicy).enabled (not .Values.rbacFor) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "reaper.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "reaper.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 8080}]
      from: {{ .Values.networkPolicy.ingressFrom | default list | toJson }}
  egress:
    # DNS, and then AWS, the API servers and the webhook.
    - ports: [{port: 53, protocol: UDP}, {port: 53}, {port: 443}, {port: 6443}]
    # Pod Identity's agent.
    - to: [{ipBlock: {cidr: 169.254.170.23/32}}, {ipBlock: {cidr: "fd00:ec2::23/128"}}]
      ports: [{port: 80}]
    {{- if .Values.rabbitmq.secretName }}
    - ports: [{port: 5671}, {port: 5672}]
    {{- end }}
    {{- range .Values.networkPolicy.extraEgress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
