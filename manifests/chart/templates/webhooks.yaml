{{/* Takes the root context, the webhook's name and its timeout. Its path is its name. */}}
{{- define "daemonset-scale.webhook" -}}
{{- $root := index . 0 -}}
name: {{ index . 1 }}.daemonset-scale.io
admissionReviewVersions: [v1]
failurePolicy: {{ ternary "Fail" "Ignore" (has (index . 1) (list "eviction" "guard" "rollout")) }}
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

{{- define "daemonset-scale.needsScale" -}}
has(oldObject.spec.maxUnavailable) || has(oldObject.spec.minAvailable) && type(oldObject.spec.minAvailable) == string
{{- end }}

{{/* A condition and not a namespaceSelector: providers add their own, and two would conflict on upgrade. */}}
{{- define "daemonset-scale.inScope" -}}
{{- with .Values.namespaces.include }}
- name: included-namespaces
  expression: {{ printf "request.namespace in %s" (toJson .) | quote }}
{{- end }}
{{- with .Values.namespaces.exclude }}
- name: excluded-namespaces
  expression: {{ printf "!(request.namespace in %s)" (toJson .) | quote }}
{{- end }}
{{- end -}}

apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: daemonset-scale
  {{- include "daemonset-scale.metadataWithCA" . | nindent 2 }}
webhooks:
  # Puts the true count into the status that the disruption controller writes. It fails open.
  - {{ include "daemonset-scale.webhook" (list . "fallback" 2) | indent 4 | trim }}
    sideEffects: None
    rules:
      - {apiGroups: [policy], apiVersions: [v1], resources: [poddisruptionbudgets/status], operations: [UPDATE], scope: Namespaced}
    matchConditions:
      # Other workloads' PDBs never wait for us. Ours have the mark, or a message that names a DaemonSet's scale or us.
      - name: known-to-be-ours
        expression: >-
          object.metadata.?annotations[?'daemonset-scale.io/nudged-at'].hasValue() ||
          (object.status.?conditions.orValue([]) + oldObject.status.?conditions.orValue([])).exists(it,
          ['daemonsets.apps', 'daemonset-scale.io'].exists(name, it.?message.orValue('').contains(name)))
      - name: neither-an-eviction-nor-our-own-nudge
        expression: >-
          !(request.userInfo.username in
          ['system:apiserver', 'system:serviceaccount:{{ .Release.Namespace }}:daemonset-scale'])
      - name: needs-a-scale
        expression: {{ include "daemonset-scale.needsScale" . }}
      - name: will-not-conflict
        expression: object.metadata.resourceVersion == oldObject.metadata.resourceVersion
      {{- include "daemonset-scale.inScope" . | trim | nindent 6 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: daemonset-scale
  {{- include "daemonset-scale.metadataWithCA" . | nindent 2 }}
webhooks:
  # Checks an eviction as the Eviction API takes its place in the status. It fails closed.
  - {{ include "daemonset-scale.webhook" (list . "eviction" 5) | indent 4 | trim }}
    sideEffects: NoneOnDryRun
    rules:
      - {apiGroups: [policy], apiVersions: [v1], resources: [poddisruptionbudgets/status], operations: [UPDATE], scope: Namespaced}
    matchConditions:
      # An unguarded PDB with an integer minAvailable never needs us, even while it still has the mark.
      - name: an-eviction-under-our-mark-or-the-guard-or-a-probe
        expression: >-
          request.userInfo.username == 'system:apiserver' &&
          (object.metadata.?annotations[?'daemonset-scale.io/nudged-at'].hasValue() &&
          ({{ include "daemonset-scale.needsScale" . }} ||
          'daemonset-scale.io/guarded-by' in object.metadata.annotations)
          {{- if .Values.guardDrains }} ||
          object.metadata.?annotations[?'daemonset-scale.io/guard-drains'].orValue('') == 'true' ||
          ['one-at-a-time', 'limit-per'].exists(name, object.metadata.?annotations[?('daemonset-scale.io/' + name)].hasValue())
          {{- end }}) ||
          request.?dryRun.orValue(false) && object.metadata.?annotations[?'daemonset-scale.io/probe'].hasValue()
      {{- include "daemonset-scale.inScope" . | trim | nindent 6 }}
  {{- if include "daemonset-scale.links" . }}
  # Unlinks a node's pods before its cordon is stored, so that the drain skips them. It never refuses.
  - {{ include "daemonset-scale.webhook" (list . "cordon" 10) | indent 4 | trim }}
    sideEffects: NoneOnDryRun
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE], scope: Cluster}
    matchConditions:
      - name: cordons-only
        expression: object.?spec.?unschedulable.orValue(false) && !oldObject.?spec.?unschedulable.orValue(false)
  # Keeps the garbage collector from orphaning a linked pod whose DaemonSet is deleted. It fails open.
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
