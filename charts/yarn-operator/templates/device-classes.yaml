{{- if .Capabilities.APIVersions.Has "resource.k8s.io/v1/DeviceClass" }}
{{- range $name, $resource := .Values.deviceClasses }}
{{- if $resource }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ quote $name }}
  labels: {{- include "yarn-operator.labels" $ | nindent 4 }}
  annotations:
    yarn-operator.dev/resource: {{ quote $resource }}
spec:
  selectors:
    - cel: {expression: 'device.driver == "yarn-operator.dev"'}
{{- end }}
{{- end }}
{{- end }}
