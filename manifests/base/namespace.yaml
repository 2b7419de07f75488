apiVersion: v1
kind: Namespace
metadata:
  name: daemonset-scale
  labels:
    app.kubernetes.io/name: daemonset-scale
    pod-security.kubernetes.io/enforce: restricted
