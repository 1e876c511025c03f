{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: yarn-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "yarn-operator.labels" . | fromYaml | merge (dict) (default dict .Values.podMonitor.labels) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: yarn-operator
  podMetricsEndpoints:
    # Or Prometheus would replace a series' own `namespace` with the Pod's.
    - {port: metrics, honorLabels: true}
{{- end }}
