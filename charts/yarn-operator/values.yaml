# No image is published: build it from the Dockerfile, then load it onto the nodes or push it.
image:
  repository: yarn-operator
  tag: ""  # empty: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

crds:
  # Install and upgrade the CRDs with the release. Uninstalling keeps them.
  install: true

# RBAC subjects that may read nodes, queues, attributes and usage, as `kubectl yarn` does.
viewers: []
# - {kind: Group, name: researchers}

# DeviceClass name -> resource, where the cluster serves resource.k8s.io/v1. null removes one.
deviceClasses:
  gpu.yarn-operator.dev: nvidia.com/gpu
  ve.yarn-operator.dev: nec.com/ve

# For the Prometheus Operator, whose CRDs must be installed.
podMonitor:
  enabled: false
  labels: {}

# Metrics name people and jobs, and need no credential. podMonitor.enabled also turns them on.
metrics:
  enabled: false

operator:
  replicas: 2
  leaderSeconds: 12  # a leader this long silent is replaced
  silentSeconds: 40  # a node this long silent gets no new work
  lostSeconds: 600  # a node this long silent is Lost
  metricsPort: 9780
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}

agent:
  # Overrides keys of `image` for the agent alone, as for an image that adds a plugin.
  image: {}
  # The agent's config file.
  config: {}
  # File name -> Python source, on the agent's PYTHONPATH.
  pluginFiles: {}
  # A profile of made-up devices, such as dgx-h100, for nodes without any.
  simulate: ""
  # These two are as the host sees them.
  dockerHost: unix:///var/run/docker.sock
  stateDir: /var/lib/yarn-operator
  # Both are on the host's network. `port` serves `kubectl yarn logs`, `exec` and `port-forward`.
  metricsPort: 9781
  port: 9782
  # Agents replaced at once; their jobs go on. Each dead node uses up one, so keep this above their number.
  maxUnavailable: 10
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
