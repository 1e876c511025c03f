apiVersion: v2
name: yarn-operator
description: Hadoop YARN's device framework and capacity scheduler as a Kubernetes operator
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
keywords: [gpu, scheduler, docker, yarn]
