apiVersion: v2
name: daemonset-scale
description: Makes PodDisruptionBudgets with maxUnavailable or a percentage work on DaemonSets
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [daemonset, pdb, karpenter]
