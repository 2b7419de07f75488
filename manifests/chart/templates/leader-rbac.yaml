{{/* Our writes to other people's objects. The admission policies narrow each patch. */}}
{{- define "daemonset-scale.writeRules" -}}
{{- if include "daemonset-scale.links" . -}}
# To link and unlink pods. OwnerReferencesPermissionEnforcement demands delete for that, and the policy refuses a real one.
- apiGroups: [""]
  resources: [pods]
  verbs: [get, patch{{ if .Values.ownerReferencesPermissionEnforcement }}, delete{{ end }}]
{{ end -}}
# To mark a PDB and wake the disruption controller with an annotation, also through the status.
- apiGroups: [policy]
  resources: [poddisruptionbudgets, poddisruptionbudgets/status]
  verbs: [patch]
{{- if .Values.guardDrains }}
# To say why a rollout waits, and to wake the DaemonSet controller.
- apiGroups: [apps]
  resources: [daemonsets/status]
  verbs: [patch]
{{- end }}
{{- end }}

# Hands-off keeps this name, so that applying it takes away what the default install was granted.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: daemonset-scale:link
  {{- include "daemonset-scale.metadata" . | nindent 2 }}
rules:
  {{- if not .Values.namespaces.include }}
  {{- include "daemonset-scale.writeRules" . | nindent 2 }}
  {{- end }}
  # To report what was done, and what was refused.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To find the pods that a PDB selects, and their health.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # To notice that the node of another replica has fallen silent, and that a drained node is back.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get]
  # To count nodes, and to know which are cordoned.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [{{ if or (include "daemonset-scale.links" .) .Values.guardDrains }}get, {{ end }}list, watch]
  {{- if .Values.hooks.enabled }}
  # For the uninstall hook, which stops the server from writing by deleting this first.
  {{- if .Values.apiService.enabled }}
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1.daemonset-scale.io]
  {{- else }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [daemonset-scale]
  {{- end }}
    verbs: [delete]
  {{- end }}
  # For a PDB that also selects other workloads' pods: their scales, and a ReplicaSet's Deployment.
  - apiGroups: ["*"]
    resources: ["*/scale"]
    verbs: [get]
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
  # The same in a few requests, for a PDB that selects many.
  - apiGroups: [apps]
    resources: [replicasets, deployments, statefulsets]
    verbs: [list]
  {{- if include "daemonset-scale.keepsCertificate" . }}
  # To set the caBundle. The admission policy narrows the patch.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [daemonset-scale]
    verbs: [get, list, watch, patch]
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
  # To elect the one replica that writes. With a name, create works only through an apply of that name.
  # Where owner references need permission, giving the Lease its owner takes delete.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [daemonset-scale]
    verbs: [get, create, patch, delete]
  # To prove a replica's cache, to take one on a silent node out of the Service, and to place guard pods.
  # The admission policy narrows the patch.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: daemonset-scale:lease
  {{- include "daemonset-scale.here" . | nindent 2 }}
{{ include "daemonset-scale.grant" (list . "Role" "daemonset-scale:lease") }}
{{- if .Values.namespaces.include }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: daemonset-scale:write
  {{- include "daemonset-scale.metadata" . | nindent 2 }}
rules:
  {{- include "daemonset-scale.writeRules" . | nindent 2 }}
{{- range include "daemonset-scale.existingNamespaces" . | splitList " " | compact }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: daemonset-scale:write
  namespace: {{ quote . }}
  {{- include "daemonset-scale.metadata" $ | nindent 2 }}
{{ include "daemonset-scale.grant" (list $ "ClusterRole" "daemonset-scale:write") }}
{{- end }}
{{- end }}
