# The default install, with --count-misscheduled and the drain guard.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../count-misscheduled
components:
  - ../../components/guard-drains
