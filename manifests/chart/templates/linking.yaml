{{- if include "daemonset-scale.links" . -}}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: daemonset-scale
  {{- include "daemonset-scale.labels" . | nindent 2 }}
  {{- include "daemonset-scale.injectCA" . }}
webhooks:
  - name: link.daemonset-scale.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # A pod never waits long for us, and is never refused. The server links it later if it must.
    failurePolicy: Ignore
    timeoutSeconds: 2
    # Another webhook may add the label that a budget selects.
    reinvocationPolicy: IfNeeded
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
        scope: Namespaced
    matchConditions:
      - name: daemonset-pods-only
        expression: >-
          has(object.metadata.ownerReferences) &&
          object.metadata.ownerReferences.exists(owner, owner.apiVersion == 'apps/v1' && owner.kind == 'DaemonSet')
    clientConfig:
      service:
        name: daemonset-scale
        namespace: {{ .Release.Namespace | quote }}
        port: 10250
        path: /link
      {{- with include "daemonset-scale.caBundle" . }}
      {{ . }}
      {{- end }}
---
# The server fills this in. It is listed so that an uninstall removes it.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: daemonset-scale
  {{- include "daemonset-scale.here" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: daemonset-scale:link
  {{- include "daemonset-scale.labels" . | nindent 2 }}
rules:
  # To find the pods that a budget selects, and to link and unlink them. The fence narrows the patch.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  # To wake the disruption controller with an annotation. The fence narrows the patch.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [patch]
  # To report on budgets and pods what was linked, and what could not be.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- if include "daemonset-scale.keepsCertificate" . }}
  # To set the caBundle. The fence narrows the patch.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [daemonset-scale]
    verbs: [get, list, watch, patch]
  {{- end }}
  {{- if .Values.ownerReferencesPermissionEnforcement }}
  # The admission plugin demands this for any change of owners. The fence refuses a real delete.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: daemonset-scale:link
  {{- include "daemonset-scale.labels" . | nindent 2 }}
{{ include "daemonset-scale.grant" (list . "ClusterRole" "daemonset-scale:link") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: daemonset-scale:lease
  {{- include "daemonset-scale.here" . | nindent 2 }}
rules:
  # To elect the one replica that writes. With a name, create works only through an apply of that name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [daemonset-scale]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: daemonset-scale:lease
  {{- include "daemonset-scale.here" . | nindent 2 }}
{{ include "daemonset-scale.grant" (list . "Role" "daemonset-scale:lease") }}
{{- end }}
