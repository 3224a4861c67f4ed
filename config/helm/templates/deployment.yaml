{{- include "reaper.validate" . }}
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
        {{- include "reaper.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "reaper.config" . | sha256sum }}
    spec:
      serviceAccountName: {{ include "reaper.name" . }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      # It must not run on the nodes that it terminates.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: karpenter.sh/nodepool, operator: DoesNotExist}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: topology.kubernetes.io/zone
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "reaper.selector" . | nindent 14 }}
      containers:
        - name: reaper
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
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
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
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
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/nodeclaim-reaper, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ include "reaper.name" . }}}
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
