{{- $operator := .Values.operator -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: yarn-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "yarn-operator.labels" . | nindent 4 }}
spec:
  replicas: {{ $operator.replicas }}
  selector:
    matchLabels: {{- include "yarn-operator.selector" "operator" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "yarn-operator.selector" "operator" | nindent 8 }}
      annotations:
        # The operator looks for this API only as it starts.
        yarn-operator.dev/serves-pods: {{ .Capabilities.APIVersions.Has "resource.k8s.io/v1" | quote }}
        {{- with $operator.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: yarn-operator
      {{- include "yarn-operator.podSettings" (list . $operator) | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "yarn-operator.selector" "operator" | nindent 14 }}
          matchLabelKeys: [pod-template-hash]
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          {{- include "yarn-operator.image" (list . dict) | nindent 10 }}
          args:
            - operator
            - --namespace={{ .Release.Namespace }}
            - --address=$(POD_IP)
            - --metrics-port={{ $operator.metricsPort }}
            {{- if not (or (.Values.metrics).enabled .Values.podMonitor.enabled) }}
            - --probes-only
            {{- end }}
            - --leader-seconds={{ $operator.leaderSeconds }}
            - --silent-seconds={{ $operator.silentSeconds }}
            - --lost-seconds={{ $operator.lostSeconds }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: metrics, containerPort: {{ $operator.metricsPort }}}
          {{- include "yarn-operator.probes" . | nindent 10 }}
          resources: {{- toYaml $operator.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
