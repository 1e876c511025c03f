{{- with .Values.viewers -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: yarn-viewer
  labels: {{- include "yarn-operator.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: yarn-viewer}
subjects: {{- toYaml . | nindent 2 }}
{{- end }}
