image:
  # No image is published yet. Build one, push it, and name it here.
  repository: daemonset-scale
  # Defaults to the chart's appVersion.
  tag: ""
  # Wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# all, opt-in or "off". With "off" there is no webhook, and no right to write pods or budgets.
link: all
# Keeps pods on tainted nodes from widening a budget. Set it if you run Karpenter.
countMisscheduled: false
# Grants delete on pods, which this admission plugin (on in OpenShift) demands for any change of owners.
ownerReferencesPermissionEnforcement: false

fence:
  # A ValidatingAdmissionPolicy that narrows what our ServiceAccount can write. It needs Kubernetes 1.30.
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
# Empty spreads the replicas over nodes.
topologySpreadConstraints: []
commonLabels: {}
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

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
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
