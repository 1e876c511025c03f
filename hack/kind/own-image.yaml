# What a cluster's config needs when its nodes run the image of build-node-image.
networking:
  # node-init sets up the Pod network.
  disableDefaultCNI: true
  podSubnet: 10.244.0.0/16
kubeadmConfigPatches:
  - |
    kind: InitConfiguration
    skipPhases: [preflight, addon/coredns]
  - |
    kind: ClusterConfiguration
    etcd:
      local:
        imageTag: 3.5.0-debian
