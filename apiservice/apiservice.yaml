# Generated from manifests/chart/templates/apiservice.yaml by scripts/generate.
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1.daemonset-scale.io
  labels:
    app.kubernetes.io/name: daemonset-scale
spec:
  group: daemonset-scale.io
  version: v1
  # Far below apps, so that "daemonsets" and "ds" keep their meaning in kubectl.
  groupPriorityMinimum: 100
  versionPriority: 100
  service:
    name: daemonset-scale
    namespace: "daemonset-scale"
    port: 10250
