# Turns on every optional part of the chart.
image: {repository: registry.example.com/daemonset-scale, tag: test}
imagePullSecrets: [{name: pull}]
replicas: 3
link: opt-in
ownerReferencesPermissionEnforcement: true
tls: {type: cert-manager}
hostNetwork: true
listenAddress: "[::]"
ports: {api: 10260, health: 10261}
resources: {limits: {memory: 1Gi}}
tolerations: [{key: CriticalAddonsOnly, operator: Exists}]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: karpenter.sh/nodepool, operator: DoesNotExist}]}]
topologySpreadConstraints: [{topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}]
podDisruptionBudget: {maxUnavailable: 50%}
commonLabels: {team: platform}
podAnnotations: {note: "a: b"}
serviceMonitor: {enabled: true, labels: {release: monitoring}}
prometheusRule: {enabled: true}
dashboard: {enabled: true}
networkPolicy: {enabled: true, apiFrom: [{ipBlock: {cidr: 10.0.0.0/8}}]}
commonAnnotations: {owner: platform}
serviceAccount: {annotations: {role: scaler}}
extraEnv: [{name: NO_PROXY, value: .svc}]
namespaces: {include: [storage, ingress], exclude: [kube-system]}
