# Generated from manifests/chart/templates/webhooks.yaml by scripts/generate.
# These webhooks fail open. A configuration stays even without one, so that kubectl apply removes the earlier ones.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: daemonset-scale
  labels:
    app.kubernetes.io/name: daemonset-scale
webhooks:
  # Completes the status that the disruption controller writes when it fails on a DaemonSet's scale.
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
        expression: request.userInfo.username != 'system:serviceaccount:daemonset-scale:daemonset-scale'
      - name: needs-a-scale
        expression: >-
          has(oldObject.spec.maxUnavailable) ||
          has(oldObject.spec.minAvailable) && type(oldObject.spec.minAvailable) == string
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
  # Keeps the garbage collector from orphaning a linked pod whose DaemonSet is deleted.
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
