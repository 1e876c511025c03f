{{- define "yarn-operator.labels" -}}
app.kubernetes.io/name: yarn-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the component's name. */}}
{{- define "yarn-operator.selector" -}}
app.kubernetes.io/name: yarn-operator
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes the root and the component's overrides of `image`. */}}
{{- define "yarn-operator.image" -}}
{{- $root := first . }}
{{- $image := merge (dict) (last .) $root.Values.image -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* Takes the root and the component's values, and gives the fields of a Pod that pass through unchanged. */}}
{{- define "yarn-operator.podSettings" -}}
{{- $settings := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- set $settings "imagePullSecrets" (first .).Values.imagePullSecrets | toYaml }}
{{- end }}

{{- define "yarn-operator.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 90
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}
