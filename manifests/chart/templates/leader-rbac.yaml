{{- define "daemonset-scale.otherScales" -}}
# For a PDB that also selects other workloads' pods: their scales, and a ReplicaSet's Deployment.
- apiGroups: ["*"]
  resources: ["*/scale"]
  verbs: [get]
- apiGroups: [apps]
  resources: [replicasets]
  verbs: [get]
{{- end }}

{{- define "daemonset-scale.leaseRule" -}}
# To elect the one replica that writes. With a name, create works only through an apply of that name.
# Where owner references need permission, giving the Lease its owner takes delete.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [daemonset-scale]
  verbs: [get, create, patch, delete]
{{- end }}

{{- if include "daemonset-scale.leads" . -}}
{{- $links := include "daemonset-scale.links" . -}}
# Hands-off keeps this name, so that applying it takes away what the default install was granted.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: daemonset-scale:link
  {{- include "daemonset-scale.metadata" . | nindent 2 }}
rules:
  {{- if $links }}
  # To link and unlink pods. The admission policy narrows the patch.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, patch]
  {{- end }}
  # To report what was done, and what was refused.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To find the pods that a PDB selects, and their health.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # To know cordoned and deleted nodes, and for --count-misscheduled.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  # To wake the disruption controller with an annotation. The admission policy narrows the patch.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [patch]
  # For the uninstall hook, which stops the server from linking again by deleting this first.
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1.daemonset-scale.io]
    verbs: [delete]
  {{- if include "daemonset-scale.hasFallback" . }}
  {{- include "daemonset-scale.otherScales" . | nindent 2 }}
  {{- end }}
  {{- if include "daemonset-scale.keepsCertificate" . }}
  # To set the caBundle. The admission policy narrows the patch.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [daemonset-scale]
    verbs: [get, list, watch, patch]
  {{- end }}
  {{- if and $links .Values.ownerReferencesPermissionEnforcement }}
  # The admission plugin demands this for any change of owners. The admission policy refuses a real delete.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: daemonset-scale:link
  {{- include "daemonset-scale.metadata" . | nindent 2 }}
{{ include "daemonset-scale.grant" (list . "ClusterRole" "daemonset-scale:link") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: daemonset-scale:lease
  {{- include "daemonset-scale.here" . | nindent 2 }}
rules:
  {{- include "daemonset-scale.leaseRule" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: daemonset-scale:lease
  {{- include "daemonset-scale.here" . | nindent 2 }}
{{ include "daemonset-scale.grant" (list . "Role" "daemonset-scale:lease") }}
{{- end }}
