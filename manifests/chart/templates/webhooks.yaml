{{/* Takes the root context, the webhook's name and its timeout. Its path is its name. */}}
{{- define "daemonset-scale.webhook" -}}
{{- $root := index . 0 -}}
name: {{ index . 1 }}.daemonset-scale.io
admissionReviewVersions: [v1]
failurePolicy: {{ ternary "Fail" "Ignore" (eq (index . 1) "guard") }}
timeoutSeconds: {{ index . 2 }}
clientConfig:
  service:
    name: daemonset-scale
    namespace: {{ $root.Release.Namespace | quote }}
    port: 10250
    path: /{{ index . 1 }}
  {{- with include "daemonset-scale.caBundle" $root }}
  {{ . }}
  {{- end }}
{{- end }}

{{/* A condition and not a namespaceSelector: providers add their own, and two would conflict on upgrade. */}}
{{- define "daemonset-scale.inScope" -}}
{{- with (.Values.namespaces).include }}
- name: included-namespaces
  expression: {{ printf "request.namespace in %s" (toJson .) | quote }}
{{- end }}
{{- with (.Values.namespaces).exclude }}
- name: excluded-namespaces
  expression: {{ printf "!(request.namespace in %s)" (toJson .) | quote }}
{{- end }}
{{- end }}

{{- if include "daemonset-scale.leads" . -}}
{{- $links := include "daemonset-scale.links" . -}}
{{- $hasFallback := include "daemonset-scale.hasFallback" . -}}
{{- $linksOnCreate := and $links .Values.linkOnCreate -}}
{{- $unlinksCordoned := include "daemonset-scale.unlinksCordoned" . -}}
{{- $guardsOwners := include "daemonset-scale.guardsOwners" . -}}
# These webhooks fail open. A configuration stays even without one, so that kubectl apply removes the earlier ones.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: daemonset-scale
  {{- include "daemonset-scale.metadataWithCA" . | nindent 2 }}
{{- if or $hasFallback $linksOnCreate }}
webhooks:
{{- end }}
  {{- if $hasFallback }}
  # Completes the status that the disruption controller writes when it fails on a DaemonSet's scale.
  - {{ include "daemonset-scale.webhook" (list . "fallback" 2) | indent 4 | trim }}
    sideEffects: None
    rules:
      - {apiGroups: [policy], apiVersions: [v1], resources: [poddisruptionbudgets/status], operations: [UPDATE], scope: Namespaced}
    matchConditions:
      - name: sync-failed
        expression: >-
          has(object.status.conditions) &&
          object.status.conditions.exists(it, it.type == 'DisruptionAllowed' && it.reason == 'SyncFailed')
      # Other workloads' PDBs never wait for us. A failure that names nobody gets here once we have nudged its PDB.
      - name: known-to-be-ours
        expression: >-
          object.status.?conditions.orValue([]).exists(it,
          ['daemonsets.apps', 'daemonset-scale.io'].exists(name, it.?message.orValue('').contains(name))) ||
          object.metadata.?annotations[?'daemonset-scale.io/nudged-at'].hasValue()
      - name: not-our-own-nudge
        expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:daemonset-scale'
      - name: needs-a-scale
        expression: >-
          has(oldObject.spec.maxUnavailable) ||
          has(oldObject.spec.minAvailable) && type(oldObject.spec.minAvailable) == string
      - name: will-not-conflict
        expression: object.metadata.resourceVersion == oldObject.metadata.resourceVersion
      {{- include "daemonset-scale.inScope" . | trim | nindent 6 }}
  {{- end }}
  {{- if $linksOnCreate }}
  - {{ include "daemonset-scale.webhook" (list . "link" 2) | indent 4 | trim }}
    sideEffects: None
    # Another webhook may add the label that a PDB selects.
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    matchConditions:
      - name: daemonset-pods-only
        expression: >-
          has(object.metadata.ownerReferences) &&
          object.metadata.ownerReferences.exists(owner, owner.apiVersion == 'apps/v1' && owner.kind == 'DaemonSet')
      {{- include "daemonset-scale.inScope" . | trim | nindent 6 }}
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: daemonset-scale
  {{- include "daemonset-scale.metadataWithCA" . | nindent 2 }}
{{- if or $unlinksCordoned $guardsOwners }}
webhooks:
{{- end }}
  {{- if $unlinksCordoned }}
  # Unlinks a node's pods before its cordon is stored, so that the drain skips them. It never refuses.
  - {{ include "daemonset-scale.webhook" (list . "cordon" 10) | indent 4 | trim }}
    sideEffects: NoneOnDryRun
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE], scope: Cluster}
    matchConditions:
      - name: cordons-only
        expression: object.?spec.?unschedulable.orValue(false) && !oldObject.?spec.?unschedulable.orValue(false)
  {{- end }}
  {{- if $guardsOwners }}
  # Keeps the garbage collector from orphaning a linked pod whose DaemonSet is deleted.
  - {{ include "daemonset-scale.webhook" (list . "owners" 10) | indent 4 | trim }}
    sideEffects: None
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE], scope: Namespaced}
    matchConditions:
      - name: linked-pod-loses-every-owner
        expression: >-
          size(object.metadata.?ownerReferences.orValue([])) == 0 && !has(object.metadata.deletionTimestamp) &&
          oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.apiVersion == 'daemonset-scale.io/v1')
      {{- include "daemonset-scale.inScope" . | trim | nindent 6 }}
  {{- end }}
{{- end }}
