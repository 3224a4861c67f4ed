{{- if and .Values.autoscaling.enabled (not .Values.rbacFor) }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "reaper.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ include "reaper.name" . }}}
  # Never zero: the leader, which fills the queue, is one of these replicas.
  minReplicaCount: {{ .Values.autoscaling.minReplicas }}
  maxReplicaCount: {{ .Values.autoscaling.maxReplicas }}
  triggers:
    {{- if .Values.rabbitmq.secretName }}
    - type: rabbitmq
      metadata:
        protocol: amqp
        hostFromEnv: REAPER_QUEUE
        queueName: {{ .Values.rabbitmq.queueName | default (list "nodeclaim-reaper" .Values.clusterName | compact | join ".") | quote }}
        mode: QueueLength
        value: {{ .Values.autoscaling.messagesPerReplica | int | quote }}
    {{- else }}
    - type: aws-sqs-queue
      authenticationRef: {name: {{ include "reaper.name" . }}}
      metadata:
        queueURL: {{ quote .Values.queue }}
        awsRegion: {{ required "autoscaling on SQS needs aws.region" .Values.aws.region | quote }}
        queueLength: {{ .Values.autoscaling.messagesPerReplica | int | quote }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "reaper.metadata" . | nindent 2 }}
spec:
  podIdentity: {provider: aws}
    {{- end }}
{{- end }}
