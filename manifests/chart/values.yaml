image:
  # No image is published yet. Build one, push it, and name it here.
  repository: daemonset-scale
  # Defaults to the chart's appVersion.
  tag: ""
  # Wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# all, opt-in or "off": whose pods get the owner reference through which the disruption controller reads the scale.
# "off" is the hands-off install. PDBs work all the same, and we have no permission to change a pod.
link: all
# Makes drains and node removal wait for the PDBs and DaemonSets annotated daemonset-scale.io/guard-drains: "true".
guardDrains: true
namespaces:
  # Empty means all. Outside these the server does nothing, and has no right to write.
  include: []
  exclude: []
# Grants delete on pods, which this admission plugin (on in OpenShift) demands for any change of owners.
ownerReferencesPermissionEnforcement: false

apiService:
  # false is the webhook-only install. It serves no API, and links nothing.
  enabled: true

hooks:
  # The Jobs that remove links after an upgrade and before an uninstall. Turn them off under Argo CD.
  enabled: true

fence:
  # ValidatingAdmissionPolicies that narrow what our ServiceAccount and our webhook can write.
  enabled: true

tls:
  # self-managed, cert-manager or secret.
  type: self-managed
  # For self-managed and cert-manager.
  lifetime: 8760h
  certManager:
    # An issuer of yours that fills in ca.crt, as {name, kind}. Empty makes a self-signed CA.
    issuerRef: {}
  secret:
    # A Secret with tls.crt and tls.key, valid for daemonset-scale.NAMESPACE.svc.
    name: ""
    # The CA that signed it, in PEM.
    caBundle: ""

# For clusters whose control plane cannot reach pod addresses. Change ports.api too: the kubelet has 10250.
hostNetwork: false
# "[::]" on an IPv6 cluster.
listenAddress: 0.0.0.0
ports:
  api: 10250
  health: 8080

log:
  format: text
  level: info
extraArgs: []
extraEnv: []

replicas: 2
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1
resources:
  requests:
    cpu: 10m
    memory: 32Mi
  limits:
    memory: 128Mi
priorityClassName: system-cluster-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
affinity: {}
# Empty gives each replica a node of its own unless there is only one, and prefers different zones.
topologySpreadConstraints: []
commonLabels: {}
commonAnnotations: {}
serviceAccount:
  annotations: {}
podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  # Set these two to null on OpenShift, which assigns its own.
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# Under one Prometheus for many clusters: the label that tells them apart. Alerts and the dashboard then keep it.
clusterLabel: ""
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  # Where docs/runbook.md is published. Each alert then links to its section.
  runbookUrl: ""
  labels: {}
dashboard:
  # A ConfigMap for Grafana's sidecar.
  enabled: false
  labels:
    grafana_dashboard: "1"
networkPolicy:
  enabled: false
  # Peers that may reach each port. Empty admits all.
  apiFrom: []
  metricsFrom: []
