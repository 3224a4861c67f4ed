{{- include "reaper.validate" . }}
{{- if not .Values.rbacFor }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "reaper.metadata" . | nindent 2 }}
data:
  reaper.toml: |
    {{- include "reaper.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "reaper.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "reaper.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "reaper.labels" (list . .Values.podLabels (include "reaper.selector" . | fromYaml)) | nindent 8 }}
      annotations:
        {{- include "reaper.texts" (list .Values.podAnnotations (dict "checksum/config" (include "reaper.config" . | sha256sum))) | nindent 8 }}
    spec:
      serviceAccountName: {{ include "reaper.serviceAccount" . }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext: {{ include "reaper.over" (list (include "reaper.podSecurityContext" . | fromYaml) .Values.podSecurityContext) }}
      affinity: {{ include "reaper.affinity" . }}
      topologySpreadConstraints: {{ include "reaper.spread" . }}
      containers:
        - name: reaper
          image: {{ include "reaper.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run]
          env:
            # A variable, so that `kubectl exec` of any command has the same settings.
            - {name: REAPER_CONFIG, value: /etc/nodeclaim-reaper/reaper.toml}
            {{- with .Values.aws.region }}
            - {name: AWS_REGION, value: {{ quote . }}}
            {{- end }}
            {{- with .Values.rabbitmq.secretName }}
            - name: REAPER_QUEUE
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: {{ quote $.Values.rabbitmq.secretKey }}}
            {{- end }}
            {{- with (.Values.webhook).secretName }}
            - name: REAPER_WEBHOOK
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: {{ $.Values.webhook.secretKey | default "url" | quote }}}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          {{- with .Values.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext: {{ include "reaper.over" (list (include "reaper.securityContext" . | fromYaml) .Values.securityContext) }}
          volumeMounts:
            - {name: config, mountPath: /etc/nodeclaim-reaper, readOnly: true}
            {{- if .Values.kubeconfigSecret }}
            - {name: kubeconfigs, mountPath: /etc/kubeconfigs, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "reaper.name" . }}}
        {{- with .Values.kubeconfigSecret }}
        - name: kubeconfigs
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "reaper.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # An outage of EC2 makes every replica unready, which must not block a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "reaper.selector" . | nindent 6 }}
{{- end }}
