# Autopilot restricts webhooks on nodes, so a cordon could not unlink pods. Hands-off needs no such webhook.
link: "off"
namespaces:
  # Autopilot keeps webhooks out of the namespaces that it manages. Add any others that your cluster has.
  exclude: [kube-system, gke-gmp-system, gke-managed-system, gke-managed-cim]
