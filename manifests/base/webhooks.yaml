# Generated from manifests/chart/templates/webhooks.yaml by scripts/generate.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: daemonset-scale
  labels:
    app.kubernetes.io/name: daemonset-scale
webhooks:
  # Puts the true count into the status that the disruption controller writes. It fails open.
  - name: fallback.daemonset-scale.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    timeoutSeconds: 2
    clientConfig:
      service:
        name: daemonset-scale
        namespace: "daemonset-scale"
        port: 10250
        path: /fallback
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
          ['system:apiserver', 'system:serviceaccount:daemonset-scale:daemonset-scale'])
      - name: needs-a-scale
        expression: has(oldObject.spec.maxUnavailable) || has(oldObject.spec.minAvailable) && type(oldObject.spec.minAvailable) == string
      - name: will-not-conflict
        expression: object.metadata.resourceVersion == oldObject.metadata.resourceVersion
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: daemonset-scale
  labels:
    app.kubernetes.io/name: daemonset-scale
webhooks:
  # Checks an eviction as the Eviction API takes its place in the status. It fails closed.
  - name: eviction.daemonset-scale.io
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    timeoutSeconds: 5
    clientConfig:
      service:
        name: daemonset-scale
        namespace: "daemonset-scale"
        port: 10250
        path: /eviction
    sideEffects: NoneOnDryRun
    rules:
      - {apiGroups: [policy], apiVersions: [v1], resources: [poddisruptionbudgets/status], operations: [UPDATE], scope: Namespaced}
    matchConditions:
      # An unguarded PDB with an integer minAvailable never needs us, even while it still has the mark.
      - name: an-eviction-under-our-mark-or-the-guard-or-a-probe
        expression: >-
          request.userInfo.username == 'system:apiserver' &&
          (object.metadata.?annotations[?'daemonset-scale.io/nudged-at'].hasValue() &&
          (has(oldObject.spec.maxUnavailable) || has(oldObject.spec.minAvailable) && type(oldObject.spec.minAvailable) == string ||
          'daemonset-scale.io/guarded-by' in object.metadata.annotations) ||
          object.metadata.?annotations[?'daemonset-scale.io/guard-drains'].orValue('') == 'true' ||
          ['one-at-a-time', 'limit-per'].exists(name, object.metadata.?annotations[?('daemonset-scale.io/' + name)].hasValue())) ||
          request.?dryRun.orValue(false) && object.metadata.?annotations[?'daemonset-scale.io/probe'].hasValue()
  # Unlinks a node's pods before its cordon is stored, so that the drain skips them. It never refuses.
  - name: cordon.daemonset-scale.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    timeoutSeconds: 10
    clientConfig:
      service:
        name: daemonset-scale
        namespace: "daemonset-scale"
        port: 10250
        path: /cordon
    sideEffects: NoneOnDryRun
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE], scope: Cluster}
    matchConditions:
      - name: cordons-only
        expression: object.?spec.?unschedulable.orValue(false) && !oldObject.?spec.?unschedulable.orValue(false)
  # Keeps the garbage collector from orphaning a linked pod whose DaemonSet is deleted. It fails open.
  - name: owners.daemonset-scale.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    timeoutSeconds: 10
    clientConfig:
      service:
        name: daemonset-scale
        namespace: "daemonset-scale"
        port: 10250
        path: /owners
    sideEffects: None
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE], scope: Namespaced}
    matchConditions:
      - name: linked-pod-loses-every-owner
        expression: >-
          size(object.metadata.?ownerReferences.orValue([])) == 0 && !has(object.metadata.deletionTimestamp) &&
          oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.apiVersion == 'daemonset-scale.io/v1')
