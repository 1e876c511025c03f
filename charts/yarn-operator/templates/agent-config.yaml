{{- $runtimes := ternary (list "docker" "pod") (list "docker") (.Capabilities.APIVersions.Has "resource.k8s.io/v1") -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: yarn-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "yarn-operator.labels" . | nindent 4 }}
data:
  config.yaml: |
    {{- toYaml (merge (deepCopy (default dict .Values.agent.config)) (dict "allowedRuntimes" $runtimes)) | nindent 4 }}
  {{- with .Values.agent.pluginFiles }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
