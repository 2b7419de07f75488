# The webhook-only install, with --count-misscheduled and the drain guard.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../webhook-only
components:
  - ../../components/count-misscheduled
  - ../../components/guard-drains
